"""Blocks that give the features of timm's plain vision transformer with less work, for inference in float32."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowshot.errors import images_extra

with images_extra():
    from timm.layers import Attention, Mlp
    from timm.models.vision_transformer import Block, VisionTransformer

_NEEDED_WEIGHTS = {
    f"{layer}.{kind}"
    for layer in ("norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2")
    for kind in ("weight", "bias")
}
_LAYER_SCALES = {"ls1.gamma", "ls2.gamma"}


class _ResidualLinear(nn.Module):
    """Adds a linear layer's scaled output to the tokens within the product, which saves three passes over them."""

    def __init__(self, layer: nn.Linear, layer_scale: nn.Module) -> None:
        super().__init__()
        scale = getattr(layer_scale, "gamma", 1.0)
        self.weight = nn.Parameter((layer.weight.T * scale).contiguous(), requires_grad=False)
        self.bias = nn.Parameter(layer.bias * scale, requires_grad=False)

    def forward(self, tokens: Tensor, inputs: Tensor) -> None:
        tokens.view(-1, tokens.shape[-1]).add_(self.bias).addmm_(inputs.reshape(-1, len(self.weight)), self.weight)


class _LeanBlock(nn.Module):
    """Takes over a block's layers, and updates tokens [n, tokens, D] in place."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.heads = block.attn.num_heads
        self.norm1 = block.norm1
        self.qkv = block.attn.qkv
        self.add_attention = _ResidualLinear(block.attn.proj, block.ls1)
        self.norm2 = block.norm2
        self.fc1 = block.mlp.fc1
        self.activation = block.mlp.act
        self.add_mlp = _ResidualLinear(block.mlp.fc2, block.ls2)
        for layer in (self.qkv, self.fc1):
            # MKL multiplies more quickly by a weight that is stored column by column.
            layer.weight = nn.Parameter(layer.weight.T.contiguous().T, requires_grad=False)

    def attend(self, tokens: Tensor) -> Tensor:
        """Returns the heads' outputs, side by side, for each token that is to be updated."""
        queries, keys, values = self.qkv(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)

    def forward(self, tokens: Tensor) -> Tensor:
        attended = self.attend(self.norm1(tokens))
        tokens = tokens[:, : attended.shape[1]].contiguous()
        self.add_attention(tokens, attended)
        self.add_mlp(tokens, self.activation(self.fc1(self.norm2(tokens))))
        return tokens


class _ClassTokenBlock(_LeanBlock):
    """The last block, of whose output only the class token is read."""

    def attend(self, tokens: Tensor) -> Tensor:
        """Returns the heads' outputs for the class token alone, [n, 1, D]."""
        # With one query, it is cheaper to apply the keys' weights to it, and the values' weights after the average.
        query_weight, key_weight, value_weight = self.qkv.weight.unflatten(0, (3, self.heads, -1))
        # The keys' bias adds the same to every score, so the softmax removes it.
        query_bias, _, value_bias = self.qkv.bias.unflatten(0, (3, self.heads, -1))
        # The letters are n for images, h for heads, d within a head and D within a token.
        query = torch.einsum("nD,hdD->nhd", tokens[:, 0], query_weight) + query_bias
        query_as_token = torch.einsum("nhd,hdD->nhD", query, key_weight)
        scores = query_as_token @ tokens.mT / query.shape[-1] ** 0.5
        average = scores.softmax(-1) @ tokens
        return (torch.einsum("nhD,hdD->nhd", average, value_weight) + value_bias).flatten(1)[:, None]


def _is_plain(block: Any) -> bool:
    """Whether `_LeanBlock` computes the same as this block. Subclasses, further norms and gates would not."""
    return (
        type(block) is Block
        and type(block.attn) is Attention
        and type(block.mlp) is Mlp
        and {name for name, _ in block.named_parameters()} - _LAYER_SCALES == _NEEDED_WEIGHTS
    )


def make_lean(network: Any) -> None:
    """Replaces the blocks of a plain vision transformer, and leaves any other network as it is.

    Args:
        network: a private copy, since it can no longer be trained or saved.
    """
    if type(network) is not VisionTransformer or not all(map(_is_plain, network.blocks)):
        return
    *earlier, last = network.blocks
    last_kind = _ClassTokenBlock if network.global_pool == "token" else _LeanBlock
    network.blocks = nn.Sequential(*map(_LeanBlock, earlier), last_kind(last))
