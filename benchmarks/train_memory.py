"""One worker's peak memory over a step of a very large global batch, on the tiny model.

python -m benchmarks.train_memory           # about a minute
"""

import argparse
import json

import torch

from benchmarks.train_ours import Trainer
from fairray.training.device import peak_memory_bytes


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--batch-size", type=int, default=32_768)
    parser.add_argument("--micro-batch-size", type=int, default=1024)
    settings, device = vars(parser.parse_args()), torch.device("cpu")
    torch.set_num_threads(1)
    trainer = Trainer("tiny", device, **settings)
    loop = trainer.loop(trainer.full_texts(), reads=True)
    before = peak_memory_bytes(device) / 1e9
    loop()
    loop()  # The second step has the optimizer's state as well.
    result = {"peak_memory_gb": peak_memory_bytes(device) / 1e9, "peak_memory_gb_before": before}
    print(json.dumps(settings | result | {"seconds_in_two_steps": loop.stopwatch.seconds()}))


if __name__ == "__main__":
    main()
