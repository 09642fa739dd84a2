"""Lists the networks by name, and wraps each one as a classifier of pixels in [0, 1]."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from arobust.adapters import modules
from arobust.errors import UserError, unknown
from arobust.models import (
    botnet,
    cct,
    ceit,
    coatnet,
    cpvt,
    cvt,
    deepmind,
    densenet,
    laptop,
    layers,
    levit,
    metaformer,
    mixer,
    mobilevit,
    poolformer,
    preactresnet,
    pvtv2,
    resnet,
    small,
    swin,
    two_block,
    vgg,
    vit,
    vitae,
    wideresnet,
)
from arobust.models.options import Option, resolve
from arobust.models.pytorch import Renames
from arobust.models.robustbench import DM_PREACT_RESNET, DM_WIDE_RESNET, PREACT_RESNET, RESNET, WIDE_RESNET, Family


class Entry(NamedTuple):
    """Describes one network of the zoo."""

    # Takes `num_classes`, `image_size` and `rngs`, and returns a network whose last layer is named `head`.
    build: Callable[..., nnx.Module]
    family: str  # the architecture, which networks of different sizes share
    image_size: int  # the side of the images that it is designed for
    size_step: int = 1  # It works on images whose side is any multiple of this.
    pytorch_names: Renames | None = None  # from its parameter paths to those of its PyTorch equivalent
    classes: int = 10  # the number of classes at which its parameter count is listed
    robustbench: Family | None = None  # the family of RobustBench whose checkpoints it reads
    options: Mapping[str, Option] = MappingProxyType({})  # more keyword arguments of `build`, which users may set


MODELS = {
    # For quick runs.
    "small_cnn": Entry(small.SmallCnn, "cnn", 32),
    "small_vit": Entry(vit.small_vit, "vit", 32, 4, options=vit.SMALL_OPTIONS),
    "laptop_cnn": Entry(laptop.laptop_cnn, "cnn", 32, 8, options=laptop.OPTIONS),
    # For ablations.
    "metaformer": Entry(metaformer.MetaFormer, "metaformer", 32, 4, options=metaformer.OPTIONS),
    # The model of Theorem 1.
    "two_block": Entry(two_block.TwoBlock, "two_block", 32),
    # The field's usual baselines.
    "resnet18_cifar": Entry(resnet.resnet18_cifar, "resnet", 32, 1, resnet.PYTORCH_NAMES, robustbench=RESNET),
    "preactresnet18_cifar": Entry(preactresnet.preactresnet18_cifar, "preactresnet", 32, robustbench=PREACT_RESNET),
    "wrn28_10_cifar": Entry(wideresnet.wrn28_10_cifar, "wideresnet", 32, robustbench=WIDE_RESNET),
    "wrn34_10_cifar": Entry(wideresnet.wrn34_10_cifar, "wideresnet", 32, robustbench=WIDE_RESNET),
    "resnet18": Entry(resnet.resnet18, "resnet", 224, 1, resnet.PYTORCH_NAMES, 1000),
    # RobustBench's families for CIFAR, at any depth and width.
    "wrn_cifar": Entry(wideresnet.wrn_cifar, "wideresnet", 32, robustbench=WIDE_RESNET, options=wideresnet.OPTIONS),
    "dm_wrn_cifar": Entry(
        deepmind.dm_wrn_cifar, "wideresnet", 32, 4, robustbench=DM_WIDE_RESNET, options=deepmind.WIDE_OPTIONS
    ),
    "dm_preactresnet_cifar": Entry(
        deepmind.dm_preactresnet_cifar,
        "preactresnet",
        32,
        8,
        robustbench=DM_PREACT_RESNET,
        options=deepmind.PREACT_OPTIONS,
    ),
    "preactresnet_cifar": Entry(
        preactresnet.preactresnet_cifar, "preactresnet", 32, robustbench=PREACT_RESNET, options=preactresnet.OPTIONS
    ),
    "resnet_cifar": Entry(resnet.resnet_cifar, "resnet", 32, robustbench=RESNET, options=resnet.OPTIONS),
    # The paper's networks for CIFAR.
    "resnet50_cifar": Entry(resnet.resnet50_cifar, "resnet", 32, 1, resnet.PYTORCH_NAMES, robustbench=RESNET),
    "preactresnet50_cifar": Entry(preactresnet.preactresnet50_cifar, "preactresnet", 32),
    "resnext29_cifar": Entry(resnet.resnext29_cifar, "resnext", 32),
    "wrn40_10_cifar": Entry(wideresnet.wrn40_10_cifar, "wideresnet", 32),
    "vgg16_cifar": Entry(vgg.vgg16_cifar, "vgg", 32, 32, vgg.CIFAR_PYTORCH_NAMES),
    "densenet_cifar": Entry(densenet.densenet_cifar, "densenet", 32, 8),
    "vit_cifar": Entry(vit.vit_cifar, "vit", 32, 4, options=vit.CIFAR.options),
    "cpvt_cifar": Entry(cpvt.cpvt_cifar, "cpvt", 32, 4),
    "mixer_cifar": Entry(mixer.mixer_cifar, "mixer", 32, 4),
    "poolformer_s12_cifar": Entry(poolformer.poolformer_s12_cifar, "poolformer", 32, 1, poolformer.PYTORCH_NAMES),
    "swin_t_cifar": Entry(swin.swin_t_cifar, "swin", 32, 32),
    "vitae_s_cifar": Entry(vitae.ViTAE, "vitae", 32, 4),
    "cct7_cifar": Entry(cct.cct7_cifar, "cct", 32),
    "mobilevit_s_cifar": Entry(mobilevit.mobilevit_s_cifar, "mobilevit", 32),
    "botnet50_cifar": Entry(botnet.botnet50_cifar, "botnet", 32, 8),
    "ceit_t_cifar": Entry(ceit.CeiT, "ceit", 32, 16),
    "coatnet0_cifar": Entry(coatnet.coatnet0_cifar, "coatnet", 32, 32),
    "cvt13_cifar": Entry(cvt.cvt13_cifar, "cvt", 32),
    "levit128s_cifar": Entry(levit.levit128s_cifar, "levit", 32, 1, levit.PYTORCH_NAMES),
    "pvtv2_b1_cifar": Entry(pvtv2.pvtv2_b1_cifar, "pvtv2", 32, 1, pvtv2.PYTORCH_NAMES),
    # The paper's networks for Imagenette.
    "resnet50": Entry(resnet.resnet50, "resnet", 224, 1, resnet.PYTORCH_NAMES),
    "preactresnet50": Entry(preactresnet.preactresnet50, "preactresnet", 224, 1, preactresnet.PYTORCH_NAMES),
    "resnext50": Entry(resnet.resnext50, "resnext", 224, 1, resnet.PYTORCH_NAMES),
    "wide_resnet50": Entry(wideresnet.wide_resnet50, "wideresnet", 224, 1, resnet.PYTORCH_NAMES),
    "vgg16": Entry(vgg.vgg16, "vgg", 224, 32, vgg.PYTORCH_NAMES),
    "densenet201": Entry(densenet.densenet201, "densenet", 224, 32, densenet.PYTORCH_NAMES),
    "vit_s16": Entry(vit.vit_s16, "vit", 224, 16, vit.PYTORCH_NAMES, options=vit.SMALL_16.options),
    "cpvt_s": Entry(cpvt.cpvt_s, "cpvt", 224, 16),
    "mixer_s16": Entry(mixer.mixer_s16, "mixer", 224, 16, mixer.PYTORCH_NAMES),
    "poolformer_s24": Entry(poolformer.poolformer_s24, "poolformer", 224, 4, poolformer.PYTORCH_NAMES),
    "swin_t": Entry(swin.swin_t, "swin", 224, 224, swin.PYTORCH_NAMES),
    "vitae_s": Entry(vitae.ViTAE, "vitae", 224, 4),
    "cct14": Entry(cct.cct14, "cct", 224),
    "mobilevit_s": Entry(mobilevit.mobilevit_s, "mobilevit", 224),
    "botnet50": Entry(botnet.botnet50, "botnet", 224, 32),
    "ceit_t": Entry(ceit.CeiT, "ceit", 224, 16),
    "coatnet1": Entry(coatnet.coatnet1, "coatnet", 224, 32),
    "cvt13": Entry(cvt.cvt13, "cvt", 224),
    "levit256": Entry(levit.levit256, "levit", 224, 1, levit.PYTORCH_NAMES),
    "pvtv2_b2": Entry(pvtv2.pvtv2_b2, "pvtv2", 224, 32, pvtv2.PYTORCH_NAMES),
    # The paper's networks for ImageNet.
    "vit_b16": Entry(vit.vit_b16, "vit", 224, 16, vit.PYTORCH_NAMES, 1000, options=vit.BASE_16.options),
    "resnet101": Entry(resnet.resnet101, "resnet", 224, 1, resnet.PYTORCH_NAMES, 1000),
}

# The (mean, deviation) of each channel, as the paper's code has them.
CIFAR10_STATISTICS = ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010))
IMAGENET_STATISTICS = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
DTYPES = ("float32", "bfloat16")


class Normalized(nnx.Module):
    """Normalises the pixels inside the classifier, so that an attack's radius is always in pixel units.

    It also casts them to `dtype`, which sets the precision in which `network` computes.
    """

    def __init__(
        self, name: str, network: nnx.Module, mean: Sequence[float], std: Sequence[float], dtype: DTypeLike
    ) -> None:
        self.mean = nnx.Variable(jax.device_put(np.full(3, mean, np.float32)))
        self.std = nnx.Variable(jax.device_put(np.full(3, std, np.float32)))
        self.name, self.network = name, network
        self.dtype, self.fused_attention = jnp.dtype(dtype), False
        self.options: tuple[tuple[str, Any], ...] = ()  # those that `create_model` built the network with

    def __call__(self, images: Array | np.ndarray) -> Float[Array, "batch classes"]:
        """Returns float32 logits for images of shape (batch, height, width, 3), with pixels in [0, 1]."""
        if images.ndim != 4 or images.shape[-1] != 3:
            raise UserError(f"The network takes images of shape (batch, height, width, 3), not {images.shape}.")
        inputs = (jnp.asarray(images) - self.mean[...]) / self.std[...]
        with layers.fused_attention(self.fused_attention):
            return self.network(inputs.astype(self.dtype)).astype(jnp.float32)


def uses_fused_attention(model: nnx.Module, image_size: int) -> bool:
    """Returns whether `model.fused_attention` would change any attention layer of `model`, at its present dtype.

    It traces the network in evaluation mode, and neither compiles nor changes it. The answer is false for a network
    that `create_model` did not make, which has no such switch.
    """
    if not isinstance(model, Normalized):
        return False
    inputs = jax.ShapeDtypeStruct((1, image_size, image_size, 3), model.dtype)
    with layers.fused_attention(True) as fusion:
        nnx.eval_shape(lambda network, x: network(x), modules.in_mode(model.network, training=False), inputs)
    return fusion.used


def list_models() -> tuple[str, ...]:
    """Lists the networks of the zoo.

    Returns:
        The names that `create_model` and a config's `model.name` accept.

    Example:
        >>> import arobust
        >>> [name for name in arobust.list_models() if name.startswith("pvtv2")]
        ['pvtv2_b1_cifar', 'pvtv2_b2']
    """
    return tuple(MODELS)


def find(name: str) -> Entry:
    """Returns the zoo's entry for `name`, or raises a `UserError` that suggests similar names."""
    if name not in MODELS:
        raise unknown("model", name, MODELS, listing="`arobust list models` shows them all.")
    return MODELS[name]


def resolve_options(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `options` with the defaults of the network `name` added, or raises a `UserError` that lists its own."""
    return resolve(name, find(name).options, options)


def default_statistics(name: str, num_classes: int) -> tuple[Sequence[float], Sequence[float]]:
    """Returns the mean and deviation with which a network normalises its input, unless it is given others."""
    entry = find(name)
    # The networks of one fixed size are for training here, and keep the paper's values.
    if entry.robustbench and entry.options:
        return entry.robustbench.statistics(num_classes)
    return CIFAR10_STATISTICS if entry.image_size == 32 else IMAGENET_STATISTICS


def create_model(
    name: str,
    *,
    num_classes: int,
    image_size: int,
    seed: int = 0,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    dtype: DTypeLike = "float32",
    **options: Any,
) -> nnx.Module:
    """Builds a network of the zoo with fresh random weights, in evaluation mode.

    Args:
        name: One of the names that `list_models` returns.
        num_classes: The number of logits.
        image_size: The side of the square images, in pixels.
        seed: Fixes the initial weights.
        mean: The mean of each colour channel, which the network subtracts from its input. By default it is CIFAR-10's
            for a network designed for 32 px, and ImageNet's for the others. The five networks that stand for a whole
            family of RobustBench default to what most of its entries use, which for `wrn_cifar` and `resnet_cifar` is
            no normalisation.
        std: The standard deviation of each channel, by which the network then divides. It defaults likewise.
        dtype: The precision of the computation, float32 or bfloat16. Weights and logits are always float32.
        **options: The network's own settings, such as `depth=34, width=10` for `wrn_cifar`. `arobust list models`
            shows them.

    Returns:
        A Flax NNX module that maps images of shape (batch, height, width, 3), with pixels in [0, 1], to logits of
        shape (batch, num_classes).

    Raises:
        UserError: If the name, the dtype or an option is unknown, or the network cannot have that size.

    Example:
        >>> import arobust
        >>> import numpy as np
        >>> model = arobust.create_model("small_cnn", num_classes=10, image_size=32)
        >>> model(np.zeros((2, 32, 32, 3), np.float32)).shape
        (2, 10)
    """
    entry, options = find(name), resolve_options(name, options)
    if not any(dtype in (known, jnp.dtype(known).type, getattr(jnp, known)) for known in DTYPES):
        raise unknown("dtype", dtype, DTYPES)
    if num_classes < 1 or image_size < 1:
        raise UserError(f"num_classes and image_size must be positive, not {num_classes} and {image_size}.")
    if image_size % (step := options.get("patch") or entry.size_step):
        advice = " Or choose another `patch`." * ("patch" in options)
        raise UserError(f"{name} needs an image size that is a multiple of {step}, not {image_size}.{advice}")
    usual_mean, usual_std = default_statistics(name, num_classes)
    network = entry.build(num_classes=num_classes, image_size=image_size, rngs=nnx.Rngs(seed), **options)
    model = Normalized(name, network, usual_mean if mean is None else mean, usual_std if std is None else std, dtype)
    model.options = tuple(options.items())
    model.eval()
    return model
