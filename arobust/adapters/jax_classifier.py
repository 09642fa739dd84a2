"""Adapts an NNX module or a JAX function."""

import copy
import functools
import hashlib
import zlib
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend import core
from jax.sharding import Mesh
from jax.tree_util import Partial

from arobust.adapters import feedback, inputs, modules
from arobust.adapters.classifier import Classifier, Memory
from arobust.adapters.ends import Ends
from arobust.adapters.feedback import Feedback
from arobust.adapters.tracing import as_traced_now
from arobust.runtime import devices


class JaxClassifier(Classifier):
    """Runs the model in evaluation mode and float32. A randomised function takes a key after the images."""

    has_fixed_batch = is_trainable = True

    @staticmethod
    def accepts(model: Any) -> bool:
        return True

    @functools.cached_property
    def classes(self) -> int:
        return inputs.count_classes(self._deterministic, self.shape)

    @functools.cached_property
    def mesh(self) -> Mesh:
        mesh = self.offered_mesh
        # A callback waits for a thread that another device's work may be holding, and so can deadlock.
        if mesh.size > 1 and not mesh.is_multi_process and calls_python(self._deterministic, self.shape):
            return devices.data_mesh([mesh.devices.flat[0]])
        return mesh

    @property
    def function(self) -> Partial | None:
        return None if self.randomised else self._on_devices

    def memory(self) -> Memory | None:
        if devices.is_cpu(self.mesh):
            return None
        return Memory(devices.least_memory(self.mesh), kept_per_image(self._deterministic, self.shape[1:]))

    def logits(self, pixels: np.ndarray, examples: np.ndarray) -> np.ndarray:
        keys = None
        if self.randomised:
            key = jax.random.fold_in(jax.random.PRNGKey(self.seed), np.uint32(zlib.crc32(b"verdict")))
            keys = np.asarray(jax.vmap(jax.random.fold_in, (None, 0))(key, examples))
        batch = devices.put((pixels, keys), devices.batched(self.mesh))
        return devices.fetch(self._verdict(self._on_devices, *batch))

    def query(self, loss: Partial, points: Any, with_gradient: bool, rows: np.ndarray, keys: Any = None) -> Feedback:
        return self._query(self._on_devices, loss, points, with_gradient, keys)

    def probe(self, loss: Partial, points: np.ndarray, with_gradient: bool) -> Feedback:
        # A module draws from its own streams, which are the same at every call.
        function = (
            self._with_ends(in_float32(self.model)) if isinstance(self.model, nnx.Module) else self._deterministic
        )
        return self._probe(function, loss, points, with_gradient)

    def weights_sha256(self) -> str:
        if isinstance(self.model, nnx.Module):
            return super().weights_sha256()
        # Sorted, since their order depends on how JAX traces.
        hashes = sorted(hashlib.sha256(array.tobytes()).digest() for array in self._constants())
        return hashlib.sha256(b"".join(hashes)).hexdigest()

    def count_parameters(self) -> int:
        if isinstance(self.model, nnx.Module):
            return super().count_parameters()
        return sum(array.size for array in self._constants())

    def with_network(self, network: nnx.Module) -> Self:
        other = copy.copy(self)  # which keeps its programs
        other.model = network
        for cached in ("_deterministic", "_on_devices"):
            vars(other).pop(cached, None)
        return other

    def redrawn(self) -> Self:
        # It is traced anew, since randomness from Python is frozen into a compiled program.
        if isinstance(model := self.model, nnx.Module):
            modules.reseed(model := nnx.clone(model), jax.random.key(1))
        return self.with_network(model)

    @functools.cached_property
    def _deterministic(self) -> Partial:
        """The model as a function of images alone. A randomised one always takes the same draw."""
        if not self.randomised:
            return self._with_ends(in_float32(self.model))
        return Partial(
            lambda function, images: function(images, jax.random.key(0)), self._with_ends(_with_key(self.model))
        )

    def _with_ends(self, function: Partial) -> Partial:
        return function if self.ends == Ends() else Partial(partial(_between, self.ends), function)

    @functools.cached_property
    def _on_devices(self) -> Partial:
        function = (
            self._with_ends(_with_key(self.model))
            if self.randomised
            else as_traced_now(self._deterministic, self.shape)
        )
        return devices.put(function, devices.replicated(self.mesh))

    @functools.cached_property
    def _verdict(self) -> Any:
        return verdict_program(self.mesh, modules.is_built_in(self.model))

    @functools.cached_property
    def _query(self) -> Any:
        def query(function: Partial, loss: Partial, points: jax.Array, with_gradient: bool, keys: Any) -> Feedback:
            return feedback.query(partial(_logits, function, keys=keys), loss, points, with_gradient)

        return devices.compile_for(self.mesh, query, at_highest=self.searches_at_highest, static_argnums=3)

    @functools.cached_property
    def _probe(self) -> Any:
        # The decorator makes a new function, for which `jit` has no programs from before an edit of the model.
        query = jax.default_matmul_precision("highest")(feedback.query)
        return jax.jit(query, static_argnums=3, compiler_options=devices.compiler_options(devices.data_mesh()))

    def _constants(self) -> list[np.ndarray]:
        """Returns the float arrays that a function closes over or is bound to, but not those inside its own `jit`."""
        function, images = self._deterministic, jax.ShapeDtypeStruct((2, *self.shape[1:]), "float32")
        constants = jax.make_jaxpr(lambda images: function(images))(images).consts
        return [np.asarray(value) for value in constants if jax.dtypes.issubdtype(value.dtype, np.floating)]


def in_float32(model: Any) -> Partial:
    """Returns `function(images)`, which runs the model in evaluation mode and float32."""
    return modules.as_classifier(modules.in_float32(model) if isinstance(model, nnx.Module) else model)


def _between(ends: Ends, function: Partial, images: jax.Array, *key: jax.Array) -> jax.Array:
    return ends.around(lambda batch: function(batch, *key).astype(jnp.float32), images, jnp)


@functools.cache
def verdict_program(mesh: Mesh, built_in: bool) -> jax.stages.Wrapped:
    return devices.compile_for(mesh, _logits, built_in=built_in)


def _logits(function: Partial, images: jax.Array, keys: jax.Array | None = None) -> jax.Array:
    """With `keys`, it classifies each image alone, so that its draw does not depend on its place in the batch."""
    if keys is None:
        return function(images).astype(jnp.float32)
    alone = jax.vmap(lambda image, key: function(image[None], jax.random.wrap_key_data(key))[0])
    return alone(images, keys).astype(jnp.float32)


def _with_key(model: Any) -> Partial:
    """Returns `function(images, key)`. A function is given the key, and an NNX module is reseeded with it."""
    if not isinstance(model, nnx.Module):
        return Partial(lambda images, key: modules.with_two_classes(model(images, key)))
    graph, state = nnx.split(modules.in_mode(modules.in_float32(model), training=False))

    def reseeded(state: nnx.State, images: jax.Array, key: jax.Array) -> jax.Array:
        module = nnx.merge(graph, state, copy=True)
        modules.reseed(module, key)
        return modules.logits(module, images, training=False, key=key)

    return Partial(reseeded, state)


def calls_python(function: Partial, shape: tuple[int, ...]) -> bool:
    """Returns whether the function calls back into Python, as `jax.pure_callback` does."""
    program = jax.make_jaxpr(lambda model, images: model(images))(function, jax.ShapeDtypeStruct(shape, "float32"))
    return _has_callback(program.jaxpr)


def _has_callback(jaxpr: Any) -> bool:
    return any(each.primitive.name in ("pure_callback", "io_callback") for each in jaxpr.eqns) or any(
        map(_has_callback, core.subjaxprs(jaxpr))
    )


def kept_per_image(function: Partial, image_shape: tuple[int, ...]) -> int:
    """Returns the bytes that each image adds to what the backward pass needs. Compiling only lessens them."""

    def kept(count: int) -> int:
        images = jax.ShapeDtypeStruct((count, *image_shape), jnp.float32)
        pull_back = jax.eval_shape(lambda model, images: jax.vjp(model, images)[1], function, images)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pull_back))

    try:
        return (kept(16) - kept(8)) // 8
    except Exception:  # The model has no gradient. If an attack needs one, that is explained there.
        return 0
