"""Look-ahead check of a price table's custom features."""

import pandas as pd

from cptrl.errors import InputError
from cptrl.utils.formatting import quote_value
from cptrl.utils.lookahead import find_lookahead


def check_lookahead_bias(prices: pd.DataFrame) -> None:
    """Raise `InputError` if a `feature_*` column of `prices` was computed from later bars."""
    features = prices.filter(regex="^feature_")
    if leak := find_lookahead(dict(features), dict(prices)):
        raise InputError(
            f"{quote_value(leak[0])} gives away {leak[1]}. Compute it from earlier bars only,"
            " or train with --no-check-leaks."
        )
