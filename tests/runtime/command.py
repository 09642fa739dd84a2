"""The command line, for tests to start. With SIGNAL_AT=3:SIGTERM, it sends itself that signal after that step."""

import os
import signal
import sys

from arobust import cli
from arobust.runtime import tuning


def signal_after_step(wanted, number):
    """A replacement for the trainer's `after_step`."""
    from arobust.training.loop import _Trainer

    after_step = _Trainer.after_step

    def signal_first(self, state, step, metrics):
        if step == wanted:
            self.checkpoints.check(wait=True)
            os.kill(os.getpid(), number)
        after_step(self, state, step, metrics)

    return signal_first


if __name__ == "__main__":
    tuning.turn_on()
    if order := os.environ.get("SIGNAL_AT"):
        from arobust.training import loop

        step, name = order.split(":")
        loop._Trainer.after_step = signal_after_step(int(step), signal.Signals[name])
    sys.exit(cli.main())
