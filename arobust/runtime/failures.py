"""Failures of the machine, which are no bug: each gets a message with the next step, and no traceback."""

import errno
import re

from arobust.errors import UserError

_STORAGE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EIO)
# XLA raises several types, so its errors are told by their words.
_OUT_OF_MEMORY = re.compile(r"out of memory|RESOURCE_EXHAUSTED.*(allocat|memory)", re.IGNORECASE)
_LOST_HOST = re.compile(r"Gloo|NCCL operation|coordination service", re.IGNORECASE)


def explain(error: BaseException) -> str | None:
    """None for anything unforeseen, which deserves its traceback."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.errno in _STORAGE:
        place = f" ({error.filename})" if error.filename else ""
        return f"{error.strerror}{place}.\nPut that right, and run the same command again."
    from_xla = isinstance(error, RuntimeError | ValueError)
    if isinstance(error, MemoryError) or (from_xla and _OUT_OF_MEMORY.search(str(error))):
        return (
            f"Memory ran out ({first_line(error)}). What was saved is kept.\n"
            "In evaluation, lower eval.batch_size. In training, set model.rematerialize or use more devices;\n"
            "or in a new --workdir, raise train.accumulation_steps or set model.dtype=bfloat16."
        )
    if from_xla and _LOST_HOST.search(str(error)):
        return (
            "Another host has stopped or cannot be reached; its log may say why. What was saved is kept.\n"
            "Run the same command again on every host, or on any other number of them."
        )
    return None


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
