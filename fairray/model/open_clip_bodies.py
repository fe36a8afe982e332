"""open_clip's towers without their projections; CLIP's own two skip the arithmetic that they do not need."""

from contextlib import nullcontext
from typing import Any

import torch
from open_clip.transformer import Attention, ResidualAttentionBlock, TextTransformer, VisionTransformer
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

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


class ClipBody(OpenClipBody):
    """CLIP's own two transformers, which give one token's output: the last block computes no other."""

    def forward(self, inputs: Tensor) -> Tensor:
        tower, is_text = self.tower, isinstance(self.tower, TextTransformer)
        if is_text:
            tokens = tower.token_embedding(inputs) + tower.positional_embedding[: inputs.shape[1]]
        else:
            tokens = self._run(embed_patches, tower, inputs, varying=False)
        *earlier, last = tower.transformer.resblocks
        for block in earlier:
            if self.recomputes and self.training:
                arguments = (every_token, block, tokens, is_text)
                tokens = checkpoint(self._run, *arguments, varying=is_text, use_reentrant=False)
            else:
                tokens = self._run(every_token, block, tokens, is_text, varying=is_text)
        ends = inputs.argmax(dim=1) if is_text else None
        pooled = self._run(one_token, last, tokens, ends, varying=is_text)
        return tower.ln_final(pooled) if is_text else tower.ln_post(pooled)


def body_of(tower: Any) -> Body:
    if type(tower) is VisionTransformer:
        reads_one_token = tower.attn_pool is None and tower.pool_type == "tok"
    else:
        reads_one_token = ignores_what_follows_the_end(tower) and not tower.use_pad_mask
    is_clips = reads_one_token and all(
        type(block) is ResidualAttentionBlock and type(block.attn) is Attention
        for block in tower.transformer.resblocks
    )
    return ClipBody(tower) if is_clips else OpenClipBody(tower)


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
    token = tokens[:, 0] if ends is None else tokens.gather(1, ends[:, None, None].expand(-1, 1, width))[:, 0]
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
