"""An open_clip tower without its projection, and the ways to run it faster or in less memory."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from open_clip.transformer import Attention, ResidualAttentionBlock, TextTransformer, VisionTransformer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fairray.model import blocks


class Body(nn.Module):
    """Runs any tower as open_clip does."""

    def __init__(self, tower: Any) -> None:
        super().__init__()
        self.tower = tower
        self.compiles = self.recomputes = False

    def configure(self, *, compiles: bool, recomputes: bool) -> None:
        """Both apply to training alone. `recomputes` is activation checkpointing, block by block."""
        self.compiles, self.recomputes = compiles, recomputes
        if recomputes:
            self.tower.set_grad_checkpointing()

    def forward(self, inputs: Tensor) -> Tensor:
        output = self._run(_call, self.tower, inputs, varying=not inputs.is_floating_point())
        if isinstance(output, dict):
            return output["pooled"]
        return output[0] if isinstance(output, tuple) else output

    def _run(self, function: Callable[..., Any], module: nn.Module, *inputs: Any, varying: bool) -> Any:
        """With `varying`, one compilation serves every number of texts and every length."""
        if not (self.compiles and self.training):
            return function(module, *inputs)
        for tensor in filter(torch.is_tensor, inputs if varying else ()):
            torch._dynamo.maybe_mark_dynamic(tensor, list(range(min(tensor.ndim, 2))))
        return _compiled(function)(module, *inputs)


class ClipBody(Body):
    """CLIP's own two transformers, which give one token's output: the last block computes no other."""

    def forward(self, inputs: Tensor) -> Tensor:
        tower, is_text = self.tower, isinstance(self.tower, TextTransformer)
        if is_text:
            tokens = tower.token_embedding(inputs) + tower.positional_embedding[: inputs.shape[1]]
        else:
            tokens = self._run(blocks.embed_patches, tower, inputs, varying=False)
        *earlier, last = tower.transformer.resblocks
        for block in earlier:
            if self.recomputes and self.training:
                arguments = (blocks.every_token, block, tokens, is_text)
                tokens = checkpoint(self._run, *arguments, varying=is_text, use_reentrant=False)
            else:
                tokens = self._run(blocks.every_token, block, tokens, is_text, varying=is_text)
        ends = inputs.argmax(dim=1) if is_text else None
        pooled = self._run(blocks.one_token, last, tokens, ends, varying=is_text)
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
    return ClipBody(tower) if is_clips else Body(tower)


def ignores_what_follows_the_end(tower: Any) -> bool:
    causal = isinstance(tower, TextTransformer) and tower.attn_mask is not None
    return causal and tower.cls_emb is None and tower.pool_type == "argmax"


def _call(tower: nn.Module, inputs: Tensor) -> Any:
    return tower(inputs)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # One function serves both towers, frozen and trained blocks, and a last micro-batch that is smaller.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 32)
    return torch.compile(function, dynamic=False)
