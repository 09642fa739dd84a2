"""Provides `to_torch`, which lets PyTorch's attacks judge a JAX network."""

from typing import Any

from arobust.adapters.pytorch import TorchClassifier
from arobust.errors import UserError
from arobust.runtime import failures


def to_torch(model: Any) -> Any:
    """Wraps a network as a PyTorch module, for torchattacks, RobustBench or the authors' AutoAttack.

    It still computes in JAX: in evaluation mode and full float32, with the weights that it has now. Those get no
    gradients, so it cannot be trained. Its input may be on any device.

    Args:
        model: A network from `load_model`, `train` or `create_model`, or any other JAX model that `evaluate` takes.

    Returns:
        A `torch.nn.Module` from NCHW pixels in [0, 1] to logits, with gradients for its input.

    Example:
        >>> import arobust
        >>> network = arobust.create_model("small_cnn", num_classes=10, image_size=8)
        >>> module = arobust.to_torch(network)  # doctest: +SKIP
    """
    try:
        from arobust.adapters.jax_module import JaxModule
    except ImportError as error:
        raise UserError(
            f"to_torch needs PyTorch ({failures.first_line(error)}).\nInstall it with `pip install torch`."
        ) from error
    return TorchClassifier.original(model) if TorchClassifier.accepts(model) else JaxModule(model)
