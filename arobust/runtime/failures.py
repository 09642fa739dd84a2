"""Turns failures of the machine, such as a full disk, into a message with the next step.

The original text is always kept. Any other error may be a bug, and keeps its traceback.
"""

import errno
import re

from arobust.errors import UserError

_ADVICE_BY_ERRNO = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Free some disk space or raise the limit"),
    **dict.fromkeys((errno.EROFS, errno.EACCES, errno.EPERM), "Allow access to it or choose another path"),
    **dict.fromkeys((errno.ENOTDIR, errno.ENAMETOOLONG, errno.EILSEQ, errno.ELOOP), "Choose another path"),
    errno.EIO: "Check the disk or the network mount",
}
# XLA and PyTorch raise several exception types, so their errors are recognised by their text.
_OUT_OF_MEMORY = re.compile(
    r"^(RESOURCE_EXHAUSTED|INTERNAL|UNKNOWN)\b.*(out of memory|allocat)|(CUDA|MPS).* out of memory|DefaultCPUAllocator",
    re.IGNORECASE,
)
_COMMUNICATION = re.compile(r"^[A-Z_]+: .*(?i:Gloo|NCCL operation|coordination service)", re.DOTALL)
_MOST_QUOTED_CHARACTERS = 1000


def explain(error: BaseException, *, several_hosts: bool = False) -> str | None:
    """Returns a message for the user, or None if the error is unforeseen."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.errno in _ADVICE_BY_ERRNO:
        place = f" ({error.filename})" if error.filename else ""
        return f"{error.strerror}{place}.\n{_ADVICE_BY_ERRNO[error.errno]}, then run the command again."
    if is_out_of_memory(error):
        return (
            f"Memory ran out: {quote(error)}\n"
            "What was saved is kept. In evaluation, lower eval.batch_size. In training, set model.rematerialize or use "
            "more devices;\nor in a new --workdir, raise train.accumulation_steps or set model.dtype=bfloat16."
        )
    if several_hosts and isinstance(error, RuntimeError | ValueError) and _COMMUNICATION.search(str(error)):
        return (
            f"Communication between the hosts failed: {quote(error)}\n"
            "Another host may have stopped; its log would say why. What was saved is kept.\n"
            "Run the same command again on every host, or on any other number of them."
        )
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether Python, XLA or PyTorch could not allocate something."""
    by_text = isinstance(error, RuntimeError | ValueError) and bool(_OUT_OF_MEMORY.search(str(error)))
    return by_text or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def quote(error: BaseException) -> str:
    """Returns the error's text on one line. A very long one is cut; --verbosity=1 shows it whole."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= _MOST_QUOTED_CHARACTERS else f"{text[:_MOST_QUOTED_CHARACTERS]}..."


def first_line(error: BaseException) -> str:
    """Returns the start of the error's text, for use in the middle of a sentence."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
