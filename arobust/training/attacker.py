"""Runs attacks on a training batch, for an objective."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from arobust.adapters import modules
from arobust.adapters.microbatches import in_microbatches
from arobust.attacks import training_apgd
from arobust.attacks.base import Attack, Trial, run_steps
from arobust.attacks.projected_gradient import Pgd, SoftPgd
from arobust.attacks.threats import NormBall, threat_model
from arobust.config.schema import AttackSettings
from arobust.errors import UserError


@dataclass(frozen=True)
class WarmUp:
    """The attack's warm-up: `elapsed` of its `total` training steps have passed. `elapsed` is a traced array.

    The radius and the number of steps rise together and the step size stays, so that the steps always cover the same
    share of the radius.
    """

    elapsed: jax.Array
    total: int

    def radius(self, eps: Any) -> jax.Array:
        return eps * (self.elapsed / self.total)

    def steps(self, steps: int) -> jax.Array | int:
        if self.total == 1:  # A GPU waits for the host at every turn of a loop whose length is traced.
            return steps
        return -(-steps * self.elapsed // self.total)


@dataclass(frozen=True)
class Attacker:
    """Attacks one batch, as the config's `attack` section says unless it is told otherwise."""

    classifier: modules.LogitsFunction  # the network in `attack.mode`; calling it never moves the running statistics
    trials: Trial  # one for each image; `target` is the label, or after CutMix the class probabilities
    settings: AttackSettings
    warm_up: WarmUp
    microbatches: int  # The batch is attacked in this many parts, one after another, so that each fits a CPU's cache.
    _runs: Iterator[int] = field(default_factory=itertools.count, init=False)

    @property
    def threat(self) -> NormBall:
        """The config's threat model, at this step's radius."""
        return self._threat(None, None)

    @property
    def is_mixed(self) -> bool:
        return self.trials.target.ndim > 1

    def logits(self, images: jax.Array) -> jax.Array:
        """Returns the float32 logits, as the attacks see them."""
        return self.classifier(images).astype(jnp.float32)

    def pgd(self, norm: str | None = None, eps: Any = None) -> jax.Array:
        """Returns the last points of PGD on the cross-entropy, from a random start."""
        return self.run(self.configured(SoftPgd, norm, eps))

    def apgd(self, norm: str | None = None, eps: Any = None, *, steps: int | None = None) -> training_apgd.Strongest:
        """Returns APGD's points of highest loss as `images`, with that `loss`, and whether each image `survived`."""
        attack = training_apgd.for_threat(self._threat(norm, eps), self.warm_up.steps(steps or self.settings.steps))
        attack_microbatch = partial(training_apgd.strongest, self.classifier, attack)
        return in_microbatches(attack_microbatch, self.trials, self.microbatches)

    def run(self, attack: Attack, *, target: jax.Array | modules.LogitsFunction | None = None) -> jax.Array:
        """Takes all of an attack's steps, and returns the last points.

        `target` is what the attack reads as `trial.target`: an array, or a function of the clean images. By default it
        is the label, or after CutMix the class probabilities. Nothing checks that the points are within the radius.
        """

        def attack_microbatch(trials: Trial) -> jax.Array:
            aimed = trials._replace(target=target(trials.image)) if callable(target) else trials
            return run_steps(self.classifier, attack, aimed)

        trials = self.trials if target is None or callable(target) else self.trials._replace(target=target)
        if earlier_runs := next(self._runs):  # so that a second call is a restart
            trials = trials._replace(key=jax.vmap(jax.random.fold_in, (0, None))(trials.key, earlier_runs))
        return in_microbatches(attack_microbatch, trials, self.microbatches)

    def configured(self, kind: type[Pgd], norm: str | None = None, eps: Any = None) -> Pgd:
        """Returns a PGD of this kind, with the config's steps and relative step size."""
        step_size = self._after_warm_up(norm, eps).eps * self.settings.relative_step_size
        return kind(self._threat(norm, eps), self.warm_up.steps(self.settings.steps), step_size)

    def _threat(self, norm: str | None, eps: Any) -> NormBall:
        full = self._after_warm_up(norm, eps)
        return type(full)(self.warm_up.radius(full.eps))

    def _after_warm_up(self, norm: str | None, eps: Any) -> NormBall:
        if eps is None and norm not in (None, self.settings.norm):
            raise UserError(
                f"The objective's attack in {norm} needs an `eps`, as attack.eps is for {self.settings.norm}."
            )
        return threat_model(norm or self.settings.norm, self.settings.eps if eps is None else eps)
