import errno

import pytest

from arobust.runtime import failures

NCCL = "INTERNAL: NCCL operation ncclGroupEnd() failed: /dev/shm: No space left on device"


@pytest.mark.parametrize(
    "error",
    [RuntimeError(NCCL), ValueError("gloo is no backend"), ValueError("my list ran out of memory"), KeyError(1)],
)
def test_an_unforeseen_error_is_not_translated(error):
    assert failures.explain(error) is None


def test_only_a_failure_of_the_runtime_is_blamed_on_other_hosts():
    assert NCCL in failures.explain(RuntimeError(NCCL), several_hosts=True)
    assert failures.explain(ValueError("gloo is no backend"), several_hosts=True) is None


@pytest.mark.parametrize(
    ("error", "original"),
    [
        (
            RuntimeError("RESOURCE_EXHAUSTED: Out of memory\nwhile allocating 5 GiB"),
            "Out of memory while allocating 5 GiB",
        ),
        (OSError(errno.ENOSPC, "No space left on device", "/there"), "No space left on device (/there)"),
    ],
)
def test_a_translated_error_keeps_its_text(error, original):
    assert original in failures.explain(error)
