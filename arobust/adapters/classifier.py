"""Defines `Classifier`, which is all that evaluation knows of the model under attack."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.tree_util import Partial

from arobust.adapters import modules
from arobust.adapters.ends import Ends
from arobust.adapters.feedback import Feedback
from arobust.errors import UserError
from arobust.runtime import devices


class Memory(NamedTuple):
    """Gives the free bytes of one accelerator, and those that the model keeps of each image for the backward pass."""

    total: int
    per_image: int


class WrappedNetwork(nnx.Module):
    """Holds another framework's model, and a copy of its weights as NNX variables. It cannot be called or trained."""

    def kernels(self) -> Iterator[tuple[str, str, np.ndarray]]:
        """Yields each linear or convolutional weight: its name, its owner's class, and its values in Flax's layout."""
        raise NotImplementedError


@dataclasses.dataclass(eq=False)
class Classifier(abc.ABC):
    """Maps NHWC pixels in [0, 1] to logits. Make one with `kinds.adapt`, which does not yet call the model."""

    model: Any  # what the user gave, or its `storable` form
    shape: tuple[int, ...]  # the shape of a typical batch
    offered_mesh: Mesh = dataclasses.field(default_factory=devices.data_mesh)  # the devices that it may use
    randomised: bool = False  # whether its answers are random, as the suite `rand` takes them to be
    seed: int = 0  # the seed of a randomised model's draws in `logits`
    searches_at_highest: bool = False  # whether `query` multiplies at full float32 precision, as `logits` always does
    ends: Ends = Ends()  # noqa: RUF009 (it is frozen)
    # Whether it is compiled for each batch size, so that small batches are padded.
    has_fixed_batch: ClassVar[bool] = False
    is_trainable: ClassVar[bool] = False  # whether arobust can train this kind of model, and load weights into it

    @staticmethod
    @abc.abstractmethod
    def accepts(model: Any) -> bool:
        """Returns whether `model` is of this kind. It may be in its original or its `storable` form."""

    @staticmethod
    def storable(model: Any) -> Any:
        """Returns the model as an NNX module, such as a `WrappedNetwork`, in which form runs store and hash weights."""
        return model

    @staticmethod
    def original(model: Any) -> Any:
        """Undoes `storable`."""
        return model

    @staticmethod
    def evaluation_mode(model: Any) -> contextlib.AbstractContextManager[None]:
        """Returns the context in which a user's model is evaluated, and after which it is as it was."""
        return contextlib.nullcontext()

    @staticmethod
    def place(weights: Any) -> Any:
        """Returns NumPy weights as the `storable` form holds them."""
        return jax.device_put(weights)

    @staticmethod
    def take_images(images: Any) -> tuple[Any, Callable[[np.ndarray], Any]]:
        """Returns a user's images as NHWC, and a function that turns such an array into the form that was given."""
        return images, lambda found: found

    @property
    @abc.abstractmethod
    def classes(self) -> int:
        """The number of logits. Reading it raises a UserError if the model fails, or returns no logits."""

    @property
    @abc.abstractmethod
    def mesh(self) -> Mesh:
        """The devices that hold the attacks' state."""

    @property
    def is_on_cpu(self) -> bool:
        return devices.is_cpu(self.mesh)

    def describe_devices(self) -> str:
        """Returns the number and kind of the devices that run the model."""
        return devices.describe(self.mesh)

    @property
    def function(self) -> Partial | None:
        """The model as a JAX function on `mesh`, if it can be compiled into one program with an attack."""
        return None

    @abc.abstractmethod
    def memory(self) -> Memory | None:
        """Measures the model against its accelerator. A CPU gives None."""

    @abc.abstractmethod
    def logits(self, pixels: np.ndarray, examples: np.ndarray) -> np.ndarray:
        """Returns the logits at full precision. A randomised model takes the draw that belongs to each example."""

    @abc.abstractmethod
    def query(self, loss: Partial, points: Any, with_gradient: bool, rows: np.ndarray, keys: Any = None) -> Feedback:
        """Returns the feedback on a batch of points, of which only the `rows` matter. `keys` seed a random model."""

    @abc.abstractmethod
    def probe(self, loss: Partial, points: np.ndarray, with_gradient: bool) -> Feedback:
        """Does what `query` does, but at full precision, on one device, and always with the same random draw."""

    def weights_sha256(self) -> str:
        return modules.fingerprint(self.storable(self.model))

    def count_parameters(self) -> int:
        return modules.count_parameters(self.storable(self.model))

    def with_network(self, network: nnx.Module) -> Self:
        """Returns a classifier like this one, of a copy of its NNX module that has other weights or random state."""
        return dataclasses.replace(self, model=network)

    def for_batches_of(self, size: int) -> Self:
        """Returns this classifier or, if the model fails on other batch sizes, one that fills every batch to `size`."""
        try:
            dataclasses.replace(self, shape=(2 if size > 2 else size + 1, *self.shape[1:])).classes  # noqa: B018
        except UserError:
            return dataclasses.replace(self, ends=self.ends.with_batch(size))
        return self

    def redrawn(self) -> Self:
        """Returns a classifier that answers differently if the model is secretly random."""
        return self
