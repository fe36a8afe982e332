"""Low-rank adapters (Hu et al., 2021) on a tower's linear maps, through PEFT."""

import torch
from torch import nn

from fairray.errors import UserError


def add_adapters(tower: nn.Module, rank: int, key: str) -> None:
    """Only the adapters are left to train. They start at zero, and always from the same random factor."""
    from peft import LoraConfig, inject_adapter_in_model

    linear_maps = [name for name, module in tower.named_modules() if isinstance(module, nn.Linear)]
    # open_clip's attention holds query, key and value as a bare weight, which no module name reaches.
    bare_weights = [name for name, _ in tower.named_parameters() if name.endswith(".in_proj_weight")]
    if not linear_maps:
        raise UserError(f"{key} is lora, but the tower has no linear layer; train its last blocks instead")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        # In two passes, because PEFT cannot reach a linear map inside an attention that it has wrapped.
        for kind, targets in (("target_modules", linear_maps), ("target_parameters", bare_weights)):
            if targets:
                inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, **{kind: targets}), tower)
                del tower.peft_config


def merge_adapters(tower: nn.Module) -> None:
    """Add each adapter to the weight that it adapts, in place."""
    from peft.tuners.lora import LoraLayer

    for module in tower.modules():
        if isinstance(module, LoraLayer):
            module.merge()
