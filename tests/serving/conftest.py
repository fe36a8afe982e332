import numpy as np
import pytest
from PIL import Image

import fairray


@pytest.fixture(scope="package")
def run(make_job, tmp_path_factory):
    """A finished run whose image tower was trained too."""
    job = make_job(
        "name=handed over", "train.label_loss=1", "fairness.score=pair", "model.train_text=projection"
    )
    # As a user would make it; pytest's own folders are private already.
    (folder := tmp_path_factory.mktemp("run")).chmod(0o755)
    return fairray.train(job, folder, local=True)


@pytest.fixture(scope="package")
def strangers(tmp_path_factory):
    """A black picture, a white one, and noise."""
    folder, noise = (
        tmp_path_factory.mktemp("strangers"),
        np.random.default_rng(0).integers(0, 256, (70, 45, 3)),
    )
    for name, levels in {"black": noise * 0, "white": noise * 0 + 255, "noise": noise}.items():
        Image.fromarray(levels.astype(np.uint8)).save(folder / f"{name}.png")
    return sorted(folder.iterdir())
