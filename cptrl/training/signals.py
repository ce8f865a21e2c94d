"""Deferral of SIGINT and SIGTERM until training reaches a point where it can save."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

# A repeat within this many seconds is ignored, because `timeout` and launchers signal twice.
SIGNAL_DEBOUNCE_SECONDS = 1.0


@contextmanager
def install_signal_handler(
    signal_number: int, handler: Callable[[int, object], None]
) -> Iterator[None]:
    """Install `handler` temporarily, unless the signal is ignored or this is a worker thread."""
    previous_handler = signal.getsignal(signal_number)
    is_main_thread = threading.current_thread() == threading.main_thread()
    if previous_handler in (None, signal.SIG_IGN) or not is_main_thread:
        yield
        return
    signal.signal(signal_number, handler)
    try:
        yield
    finally:
        signal.signal(signal_number, previous_handler)


class DeferredSignals:
    """Context manager that defers the first signal until `release`, but not a second one."""

    def __init__(self) -> None:
        self.pending_signal: int | None = None
        self._handlers = ExitStack()

    def __enter__(self) -> Self:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            self._handlers.enter_context(install_signal_handler(signal_number, self._record_signal))
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        if exception_type is not None:
            self.pending_signal = None
        self.release()

    def release(self) -> None:
        """Restore the previous handlers, and re-raise the deferred signal if there is one."""
        self._handlers.close()
        signal_number, self.pending_signal = self.pending_signal, None
        if signal_number is not None:
            signal.raise_signal(signal_number)

    def _record_signal(self, signal_number: int, frame: object) -> None:
        if self.pending_signal is None:
            self.pending_signal, self._signal_time = signal_number, time.monotonic()
        elif time.monotonic() > self._signal_time + SIGNAL_DEBOUNCE_SECONDS:
            self.release()
