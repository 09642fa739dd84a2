"""Reasons to doubt an evaluation. A broken attack looks like a robust model, so each one is reported."""

from arobust.evaluation.ledger import Ledger

_FAULTS = {
    "zero_gradient": (
        "the gradient was exactly zero for {count} images, so gradient attacks could not move them and the accuracy "
        "may be too high. Look for gradient masking: rounding, a saturated activation or a stop_gradient."
    ),
    "nonfinite_gradient": (
        "the gradient was non-finite (NaN or infinite) for {count} images, so the accuracy may be too high. "
        "Look for a sqrt, log or division at zero; jax_debug_nans finds the place."
    ),
    "nonfinite_logits": (
        "the logits were non-finite (NaN or infinite) for {count} images. An allowed input with such logits counts "
        "as misclassified. Check the weights, and look for an overflow in the model."
    ),
}


def describe_fault(column: str, fault: str, count: int) -> list[str]:
    return [f"{column}: {_FAULTS[fault].format(count=count)}"] if count else []


def of_column(name: str, ledger: Ledger) -> list[str]:
    return [text for fault, seen in ledger.faults.items() for text in describe_fault(name, fault, seen.sum())]
