"""A frozen image tower as the library runs it, as fairray does, and in bfloat16, taking turns.

python -m benchmarks.encoding jobs/odir-siglip.yaml --images 64
"""

import argparse
import json
import time

import numpy as np
import torch

from fairray import load_job
from fairray.data.manifest import load_dataset
from fairray.model.encoder import class_embeddings
from fairray.model.kernels import for_encoding
from fairray.model.loading import load_backend
from fairray.model.trainable import TrainableModel
from fairray.training.encoding import ROWS_AT_ONCE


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

    towers = {
        "float32": model.image_body,
        "fairray": for_encoding(model.image_body, "cpu"),
        "bfloat16": model.image_body,
    }
    seconds: dict[str, list[float]] = {name: [] for name in towers}
    scores: dict[str, list[torch.Tensor]] = {name: [] for name in seconds}
    found: dict[str, list[torch.Tensor]] = {name: [] for name in seconds}
    for batch in pixels.split(ROWS_AT_ONCE["cpu"]):
        for name in seconds:
            began = time.process_time()
            with torch.autocast("cpu", torch.bfloat16, enabled=name == "bfloat16"):
                features = towers[name](batch)
            seconds[name].append((time.process_time() - began) / len(batch))
            found[name].append(features.float())
            logits = model.encoder.log_scale.exp() * model.encoder.image.project(features.float()) @ classes.T
            scores[name].append(logits.softmax(dim=1))
    others = ("fairray", "bfloat16")
    result = {
        "cpu_has_bfloat16": torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported(),
        "cpu_seconds_an_image": {name: float(np.median(times)) for name, times in seconds.items()},
        "speedup": {name: float(np.median(np.divide(seconds["float32"], seconds[name]))) for name in others},
        "largest_feature_difference": {
            name: (torch.cat(found["float32"]) - torch.cat(found[name])).abs().max().item() for name in others
        },
        "largest_score_difference": {
            name: (torch.cat(scores["float32"]) - torch.cat(scores[name])).abs().max().item()
            for name in others
        },
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
