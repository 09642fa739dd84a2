"""SIGTERM and Ctrl-C. Work that has something to save puts them off until it has saved."""

import contextlib
import dataclasses
import os
import signal
import threading
import time
from collections.abc import Iterator

MESSAGE = "Stopped. The same command carries on from what was last saved."

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_PATIENCE_SECONDS = 2


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(MESSAGE)
        self.number = number


@dataclasses.dataclass
class _State:
    received: int = 0
    deferring: int = 0  # how many levels deep


_state = _State()


def exit_status(error: KeyboardInterrupt) -> int:
    """As shells report a death by that signal."""
    return 128 + (error.number if isinstance(error, Stopped) else signal.SIGINT)


def received() -> int:
    """The signal that is being put off in this process, or 0."""
    return _state.received


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Within it, a signal only sets `received`, and is raised at the end. A second Ctrl-C is raised at once.

    A program's own handlers are left as they are.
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


def take_over() -> None:
    """For a process that is arobust's own: both signals stop it promptly, whatever it is doing."""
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
        os.write(2, b"\nSaving, and then stopping.\n")


def _watch(pipe: int) -> None:
    """Python handles no signal while XLA compiles, which can take minutes. Outside `deferred`, nothing is unsaved."""
    while True:
        number = os.read(pipe, 1)[0]
        time.sleep(_PATIENCE_SECONDS)
        if number in _SIGNALS and not _state.received and not _state.deferring:
            os.write(2, f"\n{MESSAGE}\n".encode())
            os._exit(128 + number)
