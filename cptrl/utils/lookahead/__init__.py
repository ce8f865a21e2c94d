"""Detection of features that were computed from later bars, given only their values."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cptrl.utils.lookahead import identities
from cptrl.utils.lookahead.correlation import CorrelationTest

MIN_BARS = 24
MAX_BARS = 20_000
"""The correlation test uses this many: the latest, and in a long table also every k-th."""


def find_lookahead(
    features: Mapping[str, Any], prices: Mapping[str, Any]
) -> tuple[str, str] | None:
    """Find the first feature that depends on later bars. The time is linear in the bar count.

    Args:
        features: Finite values by name, `[bars]` each, oldest first.
        prices: The positive `close`, and optionally `high`, `low` and `volume`, `[bars]` each.

    Returns:
        The feature's name and a phrase for what it reveals, or None if every feature passes.
    """
    names = [name for name in ("close", "high", "low", "volume") if name in prices]
    columns = {name: np.asarray(prices[name], dtype=float) for name in names}
    bar_count = len(columns["close"])
    if not features or bar_count < MIN_BARS:
        return None
    samples = [slice(-MAX_BARS, None)]
    if bar_count > 2 * MAX_BARS:
        samples.append(slice(None, None, bar_count // MAX_BARS))
    tests = [CorrelationTest(columns, rows) for rows in samples]
    for name, feature in features.items():
        values = np.asarray(feature, dtype=float).clip(-1e100, 1e100)  # squares must be finite
        findings = (test.find_leak(values) for test in tests)
        finding = (
            identities.match_sample_scaling(values, columns["close"])
            or identities.match_period_statistic(values, columns)
            or identities.match_period_volatility(values, columns["close"])
            or identities.match_reversed_average(values, columns["close"])
            or next(filter(None, findings), None)
        )
        if finding:
            return name, finding
    return None
