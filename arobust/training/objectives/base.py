"""Defines `Objective`, the base of all training methods, and what it is given: a `Batch` and a `Network`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from arobust.adapters import modules
from arobust.config.schema import AttackSettings
from arobust.errors import UserError

if TYPE_CHECKING:
    from arobust.training.attacker import Attacker


class Batch(NamedTuple):
    """The images of one training step, or of one of its accumulation steps.

    Attributes:
        images: Augmented float32 pixels in [0, 1], of shape (batch, height, width, 3).
        labels: Each image's class. After CutMix, it is the class with the larger share.
        soft_labels: The probability of each class, after CutMix and label smoothing. None if neither is on.
        key: A random key, new for each batch and the same on all devices.
        epoch: The epochs trained so far, such as 2.5.
        state: The objective's own state; see `Objective.init`.
    """

    images: jax.Array
    labels: jax.Array
    soft_labels: jax.Array | None
    key: jax.Array
    epoch: jax.Array
    state: Any

    def cross_entropy(self, logits: jax.Array) -> jax.Array:
        """Returns each image's cross-entropy, against its soft label if it has one."""
        if self.soft_labels is None:
            return optax.softmax_cross_entropy_with_integer_labels(logits, self.labels)
        return optax.softmax_cross_entropy(logits, self.soft_labels)


class Network(NamedTuple):
    """The network in training mode. Each call draws new dropout masks and moves the running statistics.

    Attributes:
        module: The NNX module itself, for a loss that needs its weights or features.
    """

    module: nnx.Module

    def __call__(self, images: jax.Array) -> jax.Array:
        """Returns the float32 logits."""
        return modules.logits(self.module, images, training=True).astype(jnp.float32)


class Objective:
    """An objective says how a training batch is attacked, and what loss follows.

    Define `loss`, and any of the other methods, and name the subclass in `train.method` as "package.module:Class",
    or pass it to `arobust.train`. Its constructor is given `train.options.*`. The methods become part of the compiled
    training step, so they use JAX's functions, and see the whole batch across devices. Keep changing values in the
    state from `init`, not on `self`, and parameters that are to be trained in the network.

    Attributes:
        radii: The radius of each norm that it trains against, such as {"l1": 12}. The default attack, the monitor,
            the validation and the reports use them. None means `attack.norm` and `attack.eps`, and {} no attack.

    Example:
        >>> import arobust
        >>> class HalfClean(arobust.Objective):
        ...     def loss(self, network, batch, attacked):
        ...         clean, logits = network(batch.images), network(attacked)
        ...         return (batch.cross_entropy(clean) + batch.cross_entropy(logits)).mean() / 2, logits
        >>> HalfClean().radii is None
        True
    """

    radii: Mapping[str, float] | None = None

    def init(self) -> Any:
        """Returns the first state, a pytree of arrays. It is checkpointed, and comes back as `batch.state`."""
        return ()

    def attack(self, attacker: "Attacker", batch: Batch) -> Any:
        """Returns the attacked images, or any pytree of arrays that `loss` and `update` need. No gradient reaches it.

        By default it runs the PGD of the config's `attack` section, at the radius in `radii` if that is set.

        Args:
            attacker: It has `pgd(norm, eps)` and `apgd(norm, eps)`, whose arguments default to the config's;
                `run(attack, target=None)`, for an `arobust.attacks.Attack` on the config's `attacker.threat`; and
                `logits(images)`. Each call has random starts of its own.
            batch: It has `images`, `labels`, `soft_labels`, `key`, `epoch`, `state` and `cross_entropy(logits)`.
        """
        if self.radii is None:
            return attacker.pgd()
        if len(self.radii) > 1:
            raise UserError(f"The objective {type(self).__name__} has several `radii`, so it must define `attack`.")
        return attacker.pgd(*next(iter(self.radii.items()))) if self.radii else batch.images

    def loss(self, network: Network, batch: Batch, attacked: Any) -> tuple[Any, ...]:
        """Returns the scalar to minimise, and the logits of the attacked images, whose accuracy is logged.

        A dictionary of scalars may follow as a third value. Each is logged under its name.

        Args:
            network: A function from images to logits, in training mode. `network.module` is the NNX module.
            batch: As for `attack`.
            attacked: What `attack` has returned.
        """
        raise UserError(f"The objective {type(self).__name__} must define `loss`. See docs/training.md for an example.")

    def update(self, batch: Batch, attacked: Any, logits: jax.Array) -> Any:
        """Returns the next state, in the shapes and dtypes of `batch.state`. `logits` are those from `loss`."""
        return batch.state

    def _unused_keys(self, attack: AttackSettings) -> dict[str, str]:
        """Returns the config keys that have no effect on this objective, each with the reason."""
        has_own_radius = self.radii is not None and type(self).attack is Objective.attack
        return dict.fromkeys(("attack.norm", "attack.eps"), "the objective has its own radii") if has_own_radius else {}


def check_weight(option: str, value: Any) -> None:
    """Raises unless the option, which weighs a term of a loss, is a number of at least 0."""
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 0:
        raise UserError(f"train.options.{option} must be a number of at least 0. It is {value!r}.")
