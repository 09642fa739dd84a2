"""The command line, for tests to start. With SIGNAL_AT=3:SIGTERM, it sends itself that signal after that step."""

import os
import signal
import sys
import time

from arobust import cli
from arobust.runtime import tuning


def signal_after_step(wanted, number):
    """A replacement for the trainer's `after_step`."""
    from arobust.training.loop import _Trainer

    after_step = _Trainer.after_step

    def signal_first(self, state, step, metrics):
        if step == wanted:
            metrics["loss"].block_until_ready()  # A host that dies in mid-step may go unnoticed for 100 s.
            self.checkpoints.check(wait=True)
            os.kill(os.getpid(), number)
        after_step(self, state, step, metrics)

    return signal_first


def slow_down_saving(seconds):
    """Also prints when the save ends and when the process leaves."""
    import jax

    from arobust.runs import checkpoint_files
    from arobust.runtime import hosts

    write, leave = checkpoint_files.write, hosts.leave

    def slow_write(directory, step, *arguments):
        time.sleep(seconds * bool(step))  # Step 0 only tries whether the folder can be written.
        write(directory, step, *arguments)
        print("Saved at", time.time())

    def timed_leave(status):
        print("Left at", time.time(), "Compilation cache:", jax.config.jax_enable_compilation_cache)
        leave(status)

    checkpoint_files.write, hosts.leave = slow_write, timed_leave


def let_the_second_process_lead():
    """On a TPU pod the leader is often not the process that holds JAX's coordinator."""
    from orbax.checkpoint._src.multihost import multihost
    from orbax.checkpoint.options import MultiprocessingOptions

    from arobust.runs import checkpoint_files
    from arobust.runtime import hosts

    hosts.is_leader = lambda: hosts.index() == 1

    def from_second(function):
        return hosts.gather(hosts.on_each(function if hosts.is_leader() else lambda: None))[1]

    hosts.from_leader = from_second
    # A real leader has JAX's process index 0, and Orbax writes NumPy arrays only there.
    multihost.process_index = lambda: 0
    checkpoint_files._alone = lambda: {"multiprocessing_options": MultiprocessingOptions(0, active_processes={0})}


if __name__ == "__main__":
    tuning.turn_on()
    if seconds := os.environ.get("SAVE_SECONDS"):
        slow_down_saving(float(seconds))
    if os.environ.get("SECOND_LEADS"):
        let_the_second_process_lead()
    if order := os.environ.get("SIGNAL_AT"):
        from arobust.training import loop

        step, name = order.split(":")
        loop._Trainer.after_step = signal_after_step(int(step), signal.Signals[name])
    sys.exit(cli.main())
