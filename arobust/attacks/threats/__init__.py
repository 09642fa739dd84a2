"""The table of threats, each of which says what an attacker may do to an image.

To add one, write a file here with a subclass of `ParametricThreat`, and give it a line in `THREATS`. Configs, the suite
`fast`, storage, reports and `verify` all follow from that.
"""

import math
import pkgutil
from collections.abc import Collection
from fractions import Fraction
from typing import Any

import jax

from arobust.attacks.threats.base import Image, NormBall, ParametricThreat, Threat, displace
from arobust.attacks.threats.l0 import L0
from arobust.attacks.threats.l1 import L1
from arobust.attacks.threats.l2 import L2
from arobust.attacks.threats.linf import Linf
from arobust.errors import UserError, unknown

__all__ = ["L0", "L1", "L2", "Image", "Linf", "NormBall", "ParametricThreat", "Threat", "displace"]


def _load(*paths: str) -> dict[str, Any]:
    return {kind.name: kind for kind in (pkgutil.resolve_name(f"{__name__}.{path}") for path in paths)}


THREATS = _load(
    "linf:Linf",
    "l2:L2",
    "l1:L1",
    "l0:L0",
    "rotation:Rotation",
    "stadv:StAdv",
    "recolor:Recolor",
)
BALLS = tuple(name for name, kind in THREATS.items() if issubclass(kind, NormBall))
CONVEX_BALLS = tuple(name for name in BALLS if THREATS[name].order >= 1)  # those of PGD, AutoAttack and training


class NoRuleError(UserError):
    """An attack or a suite was given a threat that it cannot attack."""


def require_norm(threat: Threat, norms: Collection[str], subject: str) -> None:
    """Raises unless the threat is among `norms`, those for which `subject` (an attack or suite) has a rule."""
    if threat.name not in norms:
        raise NoRuleError(
            f"{subject} has no rule for the norm {threat.name!r}, only for: {', '.join(norms)}.\n"
            "Choose one of those, or add the suite 'fast', which takes every threat."
        )


def threat_model(norm: str, eps: Any, *, called: str = "eps", among: Collection[str] = CONVEX_BALLS) -> Any:
    """Returns the threat of a user's name and radius, or raises if either is not valid.

    The radius may be traced, or text such as "8/255". `called` is its name in error messages.
    """
    if norm not in among:
        raise unknown("norm", norm, among)
    if isinstance(eps, jax.core.Tracer):
        return THREATS[norm](eps)
    try:
        radius = float(Fraction(eps) if isinstance(eps, str) else eps)
    except (TypeError, ValueError, ZeroDivisionError):
        radius = math.nan
    if not 0 <= radius < math.inf:
        raise UserError(f"{called} is {eps!r}, but a radius is a number of at least 0, such as 0.5 or 8/255.")
    if why := THREATS[norm].refusal(radius):
        raise UserError(f"{called} is {radius:g}, but {why}")
    return THREATS[norm](radius)


def format_radius(norm: str, eps: float) -> str:
    """Writes a radius for a table. Stored results may name a threat that only their maker had."""
    return THREATS.get(norm, Threat).format(eps)


def norm_title(norm: str) -> str:
    """Returns a threat's name as text spells it, such as "Linf"."""
    return THREATS[norm].title if norm in THREATS else norm
