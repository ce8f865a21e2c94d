"""Import of gym-trading-env without its filter that turns every warning into an error."""

import importlib
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

LIBRARY_MODULE = "gym_trading_env.environments"
_ERROR_FILTER = ("error", None, Warning, None, 0)


def import_trading_env() -> Any:
    """Return gym-trading-env's `TradingEnv` class, leaving the warning filters unchanged."""
    with restore_warning_filters():
        return importlib.import_module(LIBRARY_MODULE).TradingEnv


@contextmanager
def restore_warning_filters() -> Iterator[None]:
    """Remove the library's filter, whether it is imported before or inside this context."""
    # After an earlier import, only `python -W error` identifies the filter as the user's.
    if "error" not in sys.warnoptions:
        _restore_filters_once([entry for entry in warnings.filters if entry != _ERROR_FILTER])
    saved_filters = list(warnings.filters)
    try:
        yield
    finally:
        _restore_filters_once(saved_filters)


def _restore_filters_once(filters: list[Any]) -> None:
    """The library is imported only once, so any such filter that appears later is the user's."""
    library = sys.modules.get(LIBRARY_MODULE)
    if library and not hasattr(library, "_cptrl_filter_undone"):
        vars(library)["_cptrl_filter_undone"] = True
        warnings.resetwarnings()
        warnings.filters.extend(filters)  # type: ignore[attr-defined]
