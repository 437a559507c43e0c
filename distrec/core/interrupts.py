"""Defer SIGINT and SIGTERM until a checkpoint has been saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def defer_signals() -> Iterator[Callable[[], bool]]:
    """Defer a signal until the block ends or a second one arrives. Yields a function that reports a pending signal."""
    received: list[int] = []
    # Only the main thread may set handlers, and one that was set outside Python cannot be restored.
    handlers = {
        signal_number: signal.getsignal(signal_number)
        for signal_number in SIGNALS
        if threading.current_thread() is threading.main_thread()
    }
    previous_handlers = {
        signal_number: handler for signal_number, handler in handlers.items() if handler not in (None, signal.SIG_IGN)
    }

    def restore_handlers() -> None:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)

    def handle_signal(number: int, _frame: object) -> None:
        received.append(number)
        restore_handlers()

    for signal_number in previous_handlers:
        signal.signal(signal_number, handle_signal)
    try:
        yield lambda: bool(received)
    finally:
        restore_handlers()
        if received:
            signal.raise_signal(received[0])
