"""Performance and risk metrics of a ledger."""

import math
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from cptrl.preference import Preference
from cptrl.trading.evaluation.annualization import estimate_bars_per_year
from cptrl.trading.evaluation.ledger import compute_episode_outcomes, find_bankruptcy
from cptrl.trading.simulator.market import Market

_SHORTFALL_LEVEL = 0.05


def compute_equity(ledger: pd.DataFrame) -> NDArray[np.float64]:
    """Return the wealth at each bar, `[rows + 1]`, starting at 1. It is negative in debt."""
    return _apply_debt(ledger, np.exp(np.minimum(_compute_log_equity(ledger), 700)))


def compute_drawdown(ledger: pd.DataFrame) -> NDArray[np.float64]:
    """Return wealth / running maximum - 1 at each bar, `[rows + 1]`. It is below -1 in debt."""
    log_equity = _compute_log_equity(ledger)
    return _apply_debt(ledger, np.exp(log_equity - np.maximum.accumulate(log_equity))) - 1


def replace_non_finite(values: dict[str, Any]) -> dict[str, Any]:
    """Replace infinite and NaN floats, which JSON lacks, with None."""
    return {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()
    }


def compute_metrics(
    market: Market, ledger: pd.DataFrame, preference: Preference
) -> dict[str, float | None]:
    """Return the metrics of a ledger on `market`, by their keys in metrics.json.

    Volatility, Sharpe, Sortino and turnover are annualised, with a risk-free rate of 0. A ratio
    is None if its denominator is 0. After a bankruptcy the log return is None, and so are the CPT
    metrics unless outcomes are in money.
    """
    returns = ledger["return"].to_numpy()
    bars_per_year = estimate_bars_per_year(market.prices, market.assets[0].history)
    volatility = float(returns.std(ddof=min(len(returns) - 1, 1))) * math.sqrt(bars_per_year)
    downside_deviation = math.sqrt(np.square(returns.clip(max=0)).mean() * bars_per_year)
    tail_index = int((len(returns) - 1) * _SHORTFALL_LEVEL)
    mean_return = float(returns.mean()) * bars_per_year
    metrics = {
        "log_return": float(ledger["log_return"].sum()),
        "return": float(compute_equity(ledger)[-1] - 1),
        "volatility": volatility,
        "sharpe": mean_return / volatility if volatility else None,
        "sortino": mean_return / downside_deviation if downside_deviation else None,
        "max_drawdown": float(compute_drawdown(ledger).min()),
        "expected_shortfall": float(np.partition(returns, tail_index)[: tail_index + 1].mean()),
        "turnover": float(ledger["traded"].mean()) * bars_per_year,
        "fees": float(ledger["cost"].sum()),
        "exposure": float(ledger["position"].mean()),
        "gross_exposure": float(ledger["position"].abs().mean()),
    }
    return _compute_cpt_metrics(
        compute_episode_outcomes(market, ledger), preference
    ) | replace_non_finite(metrics)


def _compute_cpt_metrics(outcomes: Tensor, preference: Preference) -> dict[str, float | None]:
    keys = ("cpt_value", "cpt_gains", "cpt_losses", "certainty_equivalent")
    if not outcomes.isfinite().all():
        return dict.fromkeys(keys)
    value, ranking = preference.value(outcomes), preference.rank(outcomes)
    values = (
        value,
        ranking.gains.value(),
        ranking.losses.value(),
        preference.certainty_equivalent(outcomes),
    )
    return {key: x.item() for key, x in zip(keys, values, strict=True)}


def _apply_debt(ledger: pd.DataFrame, wealth: NDArray[np.float64]) -> NDArray[np.float64]:
    """Replace the zeros that log returns give after a bankruptcy with the true wealth."""
    if (index := find_bankruptcy(ledger)) is not None:
        wealth[index + 1 :] = wealth[index] * (1 + ledger["return"].iloc[index])
    return wealth


def _compute_log_equity(ledger: pd.DataFrame) -> NDArray[np.float64]:
    return np.append(0.0, ledger["log_return"].to_numpy().cumsum())
