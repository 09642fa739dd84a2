"""Trains on the clean images, with no attack."""

import dataclasses
from types import MappingProxyType

from arobust.config.schema import AttackSettings
from arobust.training.objectives.pgd import PgdTraining


class Vanilla(PgdTraining):
    """Minimises the cross-entropy of the images as they are."""

    radii = MappingProxyType({})

    def _unused_keys(self, attack: AttackSettings) -> dict[str, str]:
        return {f"attack.{field.name}": "train.method is vanilla" for field in dataclasses.fields(attack)}
