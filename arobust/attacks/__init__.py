"""Threat models and attacks, which see a classifier only as a function from pixels to logits.

To add an attack, write a file here with a subclass of `base.Attack` (`projected_gradient.py` has the simplest
examples), and put it in a stage of a suite in `arobust/evaluation/suites/`. Threats are in `threats/`, and the losses
that attacks maximise are in `losses.py`.
"""

from arobust.attacks.api import pgd
from arobust.attacks.base import Attack

__all__ = ["Attack", "pgd"]
