"""What the objectives for several norms share: their options, their usual radii and their attack."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from arobust.attacks.threats import CONVEX_BALLS, threat_model
from arobust.attacks.training_apgd import Strongest
from arobust.config.recipes import usual_radii
from arobust.config.schema import AttackSettings
from arobust.errors import UserError
from arobust.training.attacker import Attacker
from arobust.training.objectives.base import Objective


@dataclass(eq=False)
class SeveralNorms(Objective):
    """Attacks with APGD, of `attack.steps` steps, in each of `norms`.

    `linf`, `l2` and `l1` are the radii. One that is not given is the usual one at the size nearest to `image_size`.
    """

    image_size: int
    norms: str | Sequence[str] | None = None  # a list, or text such as "linf,l1"
    linf: Any = None
    l2: Any = None
    l1: Any = None
    l1_steps: int | None = None  # in place of `attack.steps`, since L1 needs more steps on large images
    radii: dict[str, float] = field(init=False)
    is_for_a_pair: ClassVar[bool] = True

    def __post_init__(self) -> None:
        usual = usual_radii(self.image_size)
        radii = usual | {norm: eps for norm in usual if (eps := getattr(self, norm)) is not None}
        self.radii = {
            norm: threat_model(norm, radii[norm], called=f"train.options.{norm}").eps
            for norm in self._read_norms(self.norms)
        }
        if self.l1_steps is not None and not (type(self.l1_steps) is int and self.l1_steps > 0):
            raise UserError(f"train.options.l1_steps must be a whole number above 0. It is {self.l1_steps!r}.")

    def _read_norms(self, norms: Any) -> list[str]:
        if norms is None:
            return ["linf", "l1"] if self.is_for_a_pair else list(CONVEX_BALLS)
        items = norms if isinstance(norms, list | tuple) else str(norms).split(",")
        names = list(dict.fromkeys(str(item).strip().lower() for item in items))
        if not set(names) <= set(CONVEX_BALLS) or len(names) < 2 or (self.is_for_a_pair and len(names) > 2):
            count = "two" if self.is_for_a_pair else "two or three"
            raise UserError(f"train.options.norms must name {count} of linf, l2 and l1. It is {norms!r}.")
        return names

    def attack_in(self, norm: str, attacker: Attacker) -> Strongest:
        return attacker.apgd(norm, self.radii[norm], steps=self.l1_steps if norm == "l1" else None)

    def _unused_keys(self, attack: AttackSettings) -> dict[str, str]:
        reasons = dict.fromkeys(("attack.norm", "attack.eps"), "this train.method takes its radii from train.options")
        reasons["attack.relative_step_size"] = "this train.method attacks with APGD, which sets its own step size"
        for norm in set(CONVEX_BALLS) - self.radii.keys():
            reason = f"{norm} is not in train.options.norms, which are {','.join(self.radii)}"
            reasons |= dict.fromkeys((f"train.options.{norm}", f"train.options.{norm}_steps"), reason)
        return reasons
