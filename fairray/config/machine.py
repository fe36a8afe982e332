"""What this machine can train on, for the settings that `init` writes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    description: str
    has_gpu: bool
    # The fastest `train.precision`.
    precision: str


def this_machine() -> Machine:
    # Late, since it takes seconds.
    import torch

    if not (count := torch.cuda.device_count() if torch.cuda.is_available() else 0):
        has_bfloat16 = torch.cpu._is_avx512_bf16_supported()
        return Machine("this machine's CPU", False, "bfloat16" if has_bfloat16 else "float32")
    # Tensor cores came with generation 7, and took bfloat16 from generation 8.
    generation = min(torch.cuda.get_device_capability(number)[0] for number in range(count))
    precision = "bfloat16" if generation >= 8 else "float16" if generation == 7 else "float32"
    more = f"; for all {count}, set cluster.workers: {count}" * (count > 1)
    return Machine(f"this machine's {torch.cuda.get_device_name(0)}{more}", True, precision)
