"""Handles SIGTERM and Ctrl-C, so that training and evaluation can save before they stop."""

import contextlib
import dataclasses
import os
import signal
import threading
import time
from collections.abc import Iterator

MESSAGE = "Stopped. The same command carries on from what was last saved."

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_GRACE_SECONDS = 2


class Stopped(KeyboardInterrupt):
    """Raised when the signal with this `number` has asked the process to stop."""

    def __init__(self, number: int) -> None:
        super().__init__(MESSAGE)
        self.number = number


@dataclasses.dataclass
class _State:
    received: int = 0
    deferring: int = 0  # the number of nested `deferred` blocks


_state = _State()


def exit_status(error: KeyboardInterrupt) -> int:
    """Returns 128 plus the signal's number, which is how shells report a process that a signal has ended."""
    return 128 + (error.number if isinstance(error, Stopped) else signal.SIGINT)


def received() -> int:
    """Returns the number of the signal that has arrived within `deferred`, or 0 if none has."""
    return _state.received


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Holds signals back until the block ends, and then raises `Stopped`. A second Ctrl-C is raised at once.

    The block can poll `received` to save and stop early. In a user's program, only Python's default handlers are
    replaced, and only until the block ends.
    """
    is_main = threading.current_thread() is threading.main_thread()
    plain = [n for n in _SIGNALS if is_main and signal.getsignal(n) in (signal.SIG_DFL, signal.default_int_handler)]
    earlier = {number: signal.signal(number, _handle) for number in plain}
    _state.deferring += 1
    try:
        yield
        if _state.received and _state.deferring == 1:
            raise Stopped(_state.received)
    finally:
        _state.deferring -= 1
        for number, handler in earlier.items():
            signal.signal(number, handler)
            _state.received = 0


def install_handlers() -> None:
    """Makes both signals stop the process promptly, whatever it is doing. Only `tuning.turn_on` calls it."""
    for number in _SIGNALS:
        signal.signal(number, _handle)
    if os.name == "posix":
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        signal.set_wakeup_fd(writing)
        threading.Thread(target=_watch, args=(reading,), daemon=True).start()


def _handle(number: int, frame: object) -> None:
    earlier, _state.received = _state.received, _state.received or number
    # SIGTERM may well come twice, from a scheduler and from a wrapper that passes it on.
    if (not earlier and not _state.deferring) or earlier == number == signal.SIGINT:
        raise Stopped(number)
    if not earlier:
        _announce("Saving, and then stopping.")


def _watch(pipe: int) -> None:
    """Ends the process if Python has not handled a signal in time, as it cannot while XLA compiles.

    That is safe outside `deferred`, where nothing is unsaved.
    """
    while True:
        number = os.read(pipe, 1)[0]
        time.sleep(_GRACE_SECONDS)
        if number in _SIGNALS and not _state.received and not _state.deferring:
            _announce(MESSAGE)
            os._exit(128 + number)


def _announce(message: str) -> None:
    # Ctrl-C also ends the reader of a piped log, such as `tee`, and the save must still happen.
    with contextlib.suppress(OSError):
        os.write(2, f"\n{message}\n".encode())
