"""The outcome that a preference values: returns relative to the reference, in logs or money."""

import math

import torch

from cptrl.trading.settings import MarketSettings


def compute_reference_return(
    settings: MarketSettings, price_return: torch.Tensor, horizon: int
) -> torch.Tensor:
    """Return the reference's log return over each bar, given the asset's simple return."""
    if settings.reference == "holding":
        return price_return.log1p()
    return torch.full_like(price_return, math.log1p(settings.reference) / horizon)


def compute_outcome(
    settings: MarketSettings, log_return: torch.Tensor, reference_return: torch.Tensor
) -> torch.Tensor:
    """Return R - B, or capital · (e^R - e^B), for cumulative log returns R and B."""
    if settings.capital:
        return settings.capital * (log_return.expm1() - reference_return.expm1())
    return log_return - reference_return
