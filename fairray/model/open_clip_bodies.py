"""open_clip's towers without their projections; CLIP's own two skip the arithmetic that they do not need."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import timm
import torch
from open_clip.timm_model import TimmModel
from open_clip.transformer import (
    Attention,
    ResidualAttentionBlock,
    TextTransformer,
    VisionTransformer,
    text_global_pool,
)
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention

from fairray.model.blocks import BlockBody, at_ends
from fairray.model.encoder import Body

# cuDNN's attention is left out for texts, because it makes a new plan for every shape that it meets.
TEXT_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class OpenClipBody(Body):
    """Runs any tower as open_clip does."""

    def _pooled(self, output: Any) -> Tensor:
        if isinstance(output, dict):
            return output["pooled"]
        return output[0] if isinstance(output, tuple) else output

    def _recompute_blocks(self) -> None:
        self.tower.set_grad_checkpointing()


class NativeBody(OpenClipBody, BlockBody):
    """open_clip's own transformers."""

    def blocks(self) -> list[nn.Module]:
        return list(self.tower.transformer.resblocks)

    def _embed(self, inputs: Tensor) -> Tensor:
        if self.is_text:
            return self.tower.token_embedding(inputs) + self.tower.positional_embedding[: inputs.shape[1]]
        return self.tower._embeds(inputs)

    def _block(self, block: nn.Module, hidden: Tensor) -> Tensor:
        mask, length = self.tower.attn_mask if self.is_text else None, hidden.shape[1]
        return self._recomputed(_masked, block, hidden, None if mask is None else mask[:length, :length])

    def _ends(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        return text_global_pool(positions, tokens, self.tower.pool_type, getattr(self.tower, "eos_id", None))

    def _finish(self, blocks: Sequence[nn.Module], hidden: Tensor, ends: Tensor | None) -> Tensor:
        hidden = self._through(blocks, hidden)
        return self.tower._pool(hidden)[0] if ends is None else self.tower.ln_final(at_ends(hidden, ends))


class ClipBody(NativeBody):
    """CLIP's own two transformers, which give one token's output: the last block computes no other."""

    def _whole(self, inputs: Tensor) -> Tensor:
        return self._finish(self.blocks(), self._embed(inputs), self._ends(inputs) if self.is_text else None)

    def _embed(self, inputs: Tensor) -> Tensor:
        if self.is_text:
            return super()._embed(inputs)
        return self._run(embed_patches, self.tower, inputs, varying=False)

    def _block(self, block: nn.Module, hidden: Tensor) -> Tensor:
        return self._recomputed(every_token, block, hidden, self.is_text)

    def _ends(self, tokens: Tensor) -> Tensor:
        return tokens.argmax(dim=1)

    def _finish(self, blocks: Sequence[nn.Module], hidden: Tensor, ends: Tensor | None) -> Tensor:
        *earlier, last = blocks
        pooled = self._run(one_token, last, self._through(earlier, hidden), ends, varying=self.is_text)
        return self.tower.ln_final(pooled) if self.is_text else self.tower.ln_post(pooled)


class TimmVitBody(OpenClipBody, BlockBody):
    """timm's plain vision transformer, which is also SigLIP's."""

    def blocks(self) -> list[nn.Module]:
        return list(self.tower.trunk.blocks)

    def _embed(self, inputs: Tensor) -> Tensor:
        trunk = self.tower.trunk
        return trunk.norm_pre(trunk.patch_drop(trunk._pos_embed(trunk.patch_embed(inputs))))

    def _block(self, block: nn.Module, hidden: Tensor) -> Tensor:
        return self._recomputed(_masked, block, hidden, None)

    def _finish(self, blocks: Sequence[nn.Module], hidden: Tensor, ends: Tensor | None) -> Tensor:
        trunk = self.tower.trunk
        return self.tower.head(trunk.forward_head(trunk.norm(self._through(blocks, hidden))))


def body_of(tower: Any) -> Body:
    if isinstance(tower, TimmModel) and type(tower.trunk) is timm.models.VisionTransformer:
        return TimmVitBody(tower, is_text=False)
    if type(tower) is VisionTransformer:
        is_text, reads_one_token = False, tower.attn_pool is None and tower.pool_type == "tok"
    elif _reads_one_position(tower):
        is_text, reads_one_token = True, ignores_what_follows_the_end(tower)
    else:
        return OpenClipBody(tower)
    is_clips = reads_one_token and all(
        type(block) is ResidualAttentionBlock and type(block.attn) is Attention
        for block in tower.transformer.resblocks
    )
    return (ClipBody if is_clips else NativeBody)(tower, is_text=is_text)


def _reads_one_position(tower: Any) -> bool:
    """Whether a text tower reads out one position, and has no mask that depends on the text."""
    is_plain = isinstance(tower, TextTransformer) and tower.cls_emb is None and not tower.use_pad_mask
    return is_plain and tower.pool_type in ("argmax", "eos", "first", "last")


def _masked(block: Any, hidden: Tensor, mask: Tensor | None) -> Tensor:
    return block(hidden) if mask is None else block(hidden, attn_mask=mask)


def ignores_what_follows_the_end(tower: Any) -> bool:
    causal = isinstance(tower, TextTransformer) and tower.attn_mask is not None
    return causal and tower.cls_emb is None and tower.pool_type == "argmax"


def embed_patches(tower: Any, pixels: Tensor) -> Tensor:
    """Patches do not overlap, so their convolution is one matrix product."""
    height, width = tower.conv1.kernel_size
    patches = pixels.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
    tokens = linear(patches.flatten(3).flatten(1, 2), tower.conv1.weight.flatten(1), tower.conv1.bias)
    first = tower.class_embedding.to(tokens.dtype).expand(len(tokens), 1, -1)
    tokens = torch.cat([first, tokens], dim=1) + tower.positional_embedding.to(tokens.dtype)
    return tower.ln_pre(tower.patch_dropout(tokens))


def every_token(block: Any, tokens: Tensor, causal: bool) -> Tensor:
    """A whole block. Causality is a flag and not a mask, which the fastest kernels would refuse."""
    attention = block.attn
    packed = linear(block.ln_1(tokens), attention.in_proj_weight, attention.in_proj_bias)
    parts = packed.unflatten(2, (3, attention.num_heads, -1)).unbind(2)
    queries, keys, values = (part.transpose(1, 2) for part in parts)
    with sdpa_kernel(TEXT_ATTENTION) if causal else nullcontext():
        attended = scaled_dot_product_attention(queries, keys, values, is_causal=causal)
    return _finish(block, tokens, attended.transpose(1, 2).flatten(2))


def one_token(block: Any, tokens: Tensor, ends: Tensor | None) -> Tensor:
    """A block's output at each text's end, or without `ends` at an image's first token."""
    attention, width = block.attn, tokens.shape[2]
    weights, biases = (
        part.split([width, 2 * width]) for part in (attention.in_proj_weight, attention.in_proj_bias)
    )
    token = tokens[:, 0] if ends is None else at_ends(tokens, ends)
    query = linear(block.ln_1(token), weights[0], biases[0]).unflatten(1, (1, attention.num_heads, -1))
    packed = linear(block.ln_1(tokens), weights[1], biases[1])
    keys, values = packed.unflatten(2, (2, attention.num_heads, -1)).unbind(2)
    logits = (query.to(torch.promote_types(query.dtype, torch.float32)) * attention.scale * keys).sum(dim=3)
    if ends is not None:
        is_later = torch.arange(tokens.shape[1], device=ends.device) > ends[:, None]
        logits = logits.masked_fill(is_later[..., None], -torch.inf)
    return _finish(block, token, (logits.softmax(dim=1)[..., None] * values).sum(dim=1).flatten(1))


def _finish(block: Any, tokens: Tensor, attended: Tensor) -> Tensor:
    tokens = tokens + block.ls_1(block.attn.out_proj(attended))
    return tokens + block.ls_2(block.mlp(block.ln_2(tokens)))
