"""A frozen image tower in float32 and in bfloat16, taking turns: the time, and what rounding does to scores.

python -m benchmarks.encoding jobs/odir-siglip.yaml --images 64
"""

import argparse
import json
import time

import numpy as np
import torch

from fairray import load_job
from fairray.data.manifest import load_dataset
from fairray.experiments.preparation import ROWS_AT_ONCE
from fairray.model.encoder import class_embeddings
from fairray.model.loading import load_backend
from fairray.model.trainable import TrainableModel


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job")
    parser.add_argument("--images", type=int, default=64)
    arguments = parser.parse_args()
    job = load_job(arguments.job, ["model.train_image=projection", "model.train_text=projection"])
    dataset, backend = load_dataset(job), load_backend(job.model, seed=0)
    codes, prompts = zip(
        *((code, text) for code, name in enumerate(job.data.classes) for text in job.data.prompts[name]),
        strict=True,
    )
    classes = class_embeddings(backend.embed_texts(prompts), torch.tensor(codes), len(job.data.classes))
    model = TrainableModel(backend, job.model)
    names = dataset.images[dataset.rows_of("train")[: arguments.images]]
    pixels = backend.preprocessing.pixels([dataset.store.load(name) for name in names])

    seconds: dict[str, list[float]] = {"float32": [], "bfloat16": []}
    scores: dict[str, list[torch.Tensor]] = {name: [] for name in seconds}
    for batch in pixels.split(ROWS_AT_ONCE["cpu"]):
        for name in seconds:
            began = time.process_time()
            with torch.autocast("cpu", torch.bfloat16, enabled=name == "bfloat16"):
                features = model.image_body(batch)
            seconds[name].append((time.process_time() - began) / len(batch))
            logits = model.encoder.log_scale.exp() * model.encoder.image.project(features.float()) @ classes.T
            scores[name].append(logits.softmax(dim=1))
    differences = (torch.cat(scores["float32"]) - torch.cat(scores["bfloat16"])).abs().amax(dim=1)
    result = {
        "cpu_has_bfloat16": torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported(),
        "cpu_seconds_an_image": {name: float(np.median(times)) for name, times in seconds.items()},
        "bfloat16_speedup": float(np.median(np.divide(seconds["float32"], seconds["bfloat16"]))),
        "score_difference": {"median": differences.median().item(), "largest": differences.max().item()},
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
