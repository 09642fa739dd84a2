"""Implements CCT: Hassani et al., "Escaping the Big Data Paradigm with Compact Transformers" (2021)."""

from functools import partial

import jax
from flax import nnx

from arobust.models import layers
from arobust.models.layers import Dense, init

DENSE_INIT = init.gaussian(0.02)


class Block(layers.TransformerBlock):
    """Differs from the usual transformer block in that its second norm acts on the residual stream itself."""

    def __init__(self, width: int, mlp_width: int, drop_path: float, *, rngs: nnx.Rngs) -> None:
        super().__init__(
            width,
            layers.SelfAttention(width, width // 64, qkv_bias=False, weight_dropout=0.1, init=DENSE_INIT, rngs=rngs),
            layers.Mlp(width, mlp_width, init=DENSE_INIT, rngs=rngs),
            drop=layers.DropPath(drop_path, rngs=rngs),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.mlp_norm(x + self.drop(self.attention(self.attention_norm(x))))
        return x + self.drop(self.mlp(x))


class CCT(nnx.Module):
    """Makes tokens by convolutions, runs a transformer on them, and classifies their learned weighted average.

    `tokenizer` gives the (width, kernel size, stride) of each convolution.
    """

    def __init__(
        self,
        tokenizer: tuple[tuple[int, int, int], ...],
        depth: int,
        mlp_width: int,
        *,
        num_classes: int,
        image_size: int,
        rngs: nnx.Rngs,
    ) -> None:
        self.tokenizer, width, side = nnx.List[layers.Conv](), 3, image_size
        for outputs, size, stride in tokenizer:
            self.tokenizer.append(
                layers.Conv(width, outputs, size, stride=stride, bias=False, init=init.he_in, rngs=rngs)
            )
            width, side = outputs, -(-side // (2 * stride))
        self.positions = init.normal(rngs, (side * side, width), 0.2)
        self.blocks = layers.Chain(Block(width, mlp_width, rate, rngs=rngs) for rate in layers.rising_rates(0.1, depth))
        self.norm = layers.LayerNorm(width)
        self.score = Dense(width, 1, init=DENSE_INIT, rngs=rngs)
        self.head = Dense(width, num_classes, init=DENSE_INIT, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for conv in self.tokenizer:
            x = layers.max_pool(layers.relu(conv(x)), 3, 2, 1)
        x = self.norm(self.blocks(x.reshape(len(x), -1, x.shape[-1]) + self.positions[...].astype(x.dtype)))
        return self.head((jax.nn.softmax(self.score(x), axis=1) * x).sum(axis=1))


cct7_cifar = partial(CCT, ((256, 3, 1),), 7, 512)
cct14 = partial(CCT, ((64, 7, 2), (384, 7, 2)), 14, 1152)
