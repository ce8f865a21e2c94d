"""Trading costs, interest and liquidation, as pure elementwise functions.

Tensors may have any shape, such as `[episodes]` or `[episodes, assets]`. Positions, values and
returns are fractions of wealth. These run on every training step, so each operation counts.
"""

import torch
from torch import Tensor

MIN_RETURN = -1 + 2**-23
"""The lowest float32 return with a finite logarithm. It is below every `ruin_floor`."""
# Adding a Python scalar takes twice as long as adding a tensor, since it is converted each time.
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def compute_trade_return(before: Tensor, after: Tensor, cost_rate: float) -> Tensor:
    """Return the non-positive return of a trade that ends at position `after`, net of its cost.

    This is gym-trading-env's formula: at rate f, trading Δ to reach position p costs
    f Δ / (1 - f + f p) when buying, and f Δ / (1 - f p) when selling.
    """
    if not cost_rate:
        return torch.zeros_like(after)
    sold = before - after
    selling = sold / after.sub(_ONE, alpha=1 / cost_rate)
    buying = sold / after.add(_ONE, alpha=1 / cost_rate - 1)
    return torch.minimum(selling, buying).clamp_(min=MIN_RETURN)


def apply_price_return(
    position: Tensor, price_return: Tensor, interest_rate: float
) -> tuple[Tensor, Tensor]:
    """Hold `position` for one bar, paying `interest_rate` on a borrowed asset or borrowed cash.

    Returns:
        The return before trading costs and the position's new value, both as fractions of the
        wealth before the bar.
    """
    profit = position * price_return
    position_value = position + profit
    if not interest_rate:
        return profit, position_value
    asset_interest = interest_rate * position_value.clamp(max=0)
    cash_interest = interest_rate * (1 - position).clamp(max=0)
    return profit + asset_interest + cash_interest, position_value + asset_interest


def subtract_closing_cost(
    gross_return: Tensor, position_value: Tensor, is_closing: Tensor, cost_rate: float
) -> Tensor:
    """Return `gross_return`, less the cost of closing the position where `is_closing` is true."""
    # `compute_trade_return` to position 0: f |value| if long, and f |value| / (1 - f) if short.
    notional = torch.nn.functional.leaky_relu(position_value, -1 / (1 - cost_rate))
    return torch.addcmul(gross_return, notional, is_closing, value=-cost_rate)


def compute_exposure(position_value: Tensor, gross_return: Tensor, is_liquidated: Tensor) -> Tensor:
    """Return `position_value` as a fraction of the wealth after the bar, or 0 if liquidated."""
    return (position_value / (gross_return + _ONE)).masked_fill_(is_liquidated, 0)


def apply_liquidation(log_return: Tensor, min_log_return: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Truncate a loss at the liquidation threshold.

    Args:
        log_return: The log return of one bar.
        min_log_return: ln(liquidation threshold / wealth before the bar), which is at most 0.

    Returns:
        The truncated log return, the next `min_log_return`, and whether that is 0 (liquidation).
    """
    log_return = torch.maximum(log_return, min_log_return)
    min_log_return = min_log_return - log_return
    return log_return, min_log_return, min_log_return.logical_not()
