"""Stores what this release writes, as a sample that every later one must open. It uses public names only.

python -m tests.formats.write_sample NAME
"""

import contextlib
import csv
import itertools
import os
import shutil
import sys
import tempfile
import uuid
from pathlib import Path

import numpy as np
import yaml
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_pre_hook

import fairray
from tests.formats.samples import pack
from tests.model.zoo import write_siglip

ROWS = 240
DATA = {"manifest": "manifest.csv", "subject": "patient", "attributes": ["site"]}
FROZEN = {
    "data": DATA | {"text": "note", "label": "ill", "prompts": {"no": "dark", "yes": "bright"}},
    "model": {"name": "local-dir:siglip"},
    "fairness": {"method": "refit", "lambda": 1, "epsilon": 1},
    "train": {"epochs": 0},
    "evaluation": {"resamples": 100},
    "cluster": {"device": "cpu"},
}
RUNS = {
    "frozen": FROZEN | {"fairness": FROZEN["fairness"] | {"max_loss": 0.01}},
    "trained": FROZEN
    | {
        "model": FROZEN["model"] | {"train_image": 1, "train_text": "projection"},
        "train": {"epochs": 2, "batch_size": 48, "learning_rate": 0.01, "label_loss": 1},
    },
    "thresholds": FROZEN | {"fairness": {"method": "group_thresholds"}},
    "findings": FROZEN | {"data": DATA | {"findings": {"bright": "bright", "red": "red"}}},
}
ARMS = {"balanced": {"fairness.method": "balanced_rows"}}
STUDY = FROZEN | {"comparison": {"seeds": 1, "folds": 2, "arms": ARMS}}


def write_data():
    """Site b has more illness, and a blue tint."""
    random = np.random.default_rng(0)
    Path("scans").mkdir()
    with Path("manifest.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "patient", "note", "ill", "bright", "red", "site"])
        for row in range(ROWS):
            site, name = row // 2 % 2, f"scans/{row}.png"
            ill, red = (int(random.random() < share) for share in (0.35 + 0.3 * site, 0.5))
            pixels = random.integers(0, 150, (4, 4, 3)) + 20 * ill + np.array([30 * red, 0, 30 * site])
            Image.fromarray(pixels.astype("uint8")).save(name)
            note, label = ("bright", "yes") if ill else ("dark", "no")
            writer.writerow([name, row // 2, note, label, ill, red, "ab"[site]])


def write_model():
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    text = tower | {"vocab_size": 48, "max_position_embeddings": 16}
    write_siglip(
        Path("siglip"),
        text_config=text | {"bos_token_id": None, "eos_token_id": None},
        vision_config=tower | {"image_size": 8, "patch_size": 4},
    )


@contextlib.contextmanager
def interrupted_after(steps):
    """As by Ctrl-C, but at a known step."""
    begun = itertools.count()

    def interrupt(*arguments):
        if next(begun) == steps:
            raise KeyboardInterrupt

    with register_optimizer_step_pre_hook(interrupt), contextlib.suppress(KeyboardInterrupt):
        yield


def write_runs():
    for name, job in (RUNS | {"study": STUDY}).items():
        Path(f"{name}.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    for name in RUNS:
        fairray.train(f"{name}.yaml", name, local=True)
    with interrupted_after(fairray.RunFolder(Path("trained")).summary().steps // 2):
        fairray.train("trained.yaml", "interrupted", local=True)
    fairray.study("study.yaml", "study", local=True)
    fairray.register("frozen", "sample")


def shrink(folder):
    """Pages are large, and are never read back."""
    for path in folder.rglob("*.html"):
        path.write_text("<html></html>\n")


def main(name):
    archive = Path(__file__).absolute().with_name(f"{name}.tar.xz")
    # A model card would escape the underscores that `mkdtemp` may draw.
    (folder := Path(tempfile.gettempdir(), uuid.uuid4().hex)).mkdir()
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
    with contextlib.chdir(folder):
        write_data()
        write_model()
        write_runs()
        shrink(folder)
    pack(folder, archive)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main(sys.argv[1])
