"""Stores what this release writes, as a sample that every later one must open.

python -m tests.formats.write_sample
"""

import contextlib
import csv
import json
import os
import shutil
import sqlite3
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import open_clip
import torch
from PIL import Image
from safetensors.torch import save_file

import fairray
from fairray.config import FORMAT_VERSION
from fairray.run.assembly import Runner
from fairray.run.launcher import Launcher

# Stands for the folder in which the sample is unpacked.
PLACE = "/SAMPLE"
TEXT_FILES = (".yaml", ".json", ".md", ".html")
JOB = """\
format_version: {version}
name: sample
data:
  manifest: manifest.csv
  text: note
  label: ill
  subject: patient
  attributes: {{site: site, age: {{column: age, bins: [50]}}}}
  prompts: {{no: dark, yes: bright}}
model: {{name: "local-dir:start", train_image: 1, train_text: projection}}
fairness: {{attributes: [site], lambda: 1, epsilon: 0.05}}
train: {{epochs: 3, batch_size: 32, learning_rate: 1e-2, label_loss: 1}}
evaluation: {{select: last, resamples: 100}}
cluster: {{device: cpu}}
"""


def write_data():
    random = np.random.default_rng(0)
    Path("scans").mkdir()
    with Path("manifest.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "patient", "note", "ill", "site", "age"])
        for row in range(120):
            ill, name = row % 2, f"scans/{row}.png"
            Image.fromarray((random.integers(0, 150, (4, 4)) + 60 * ill).astype("uint8")).save(name)
            labels = ["dark", "no"] if not ill else ["bright", "yes"]
            writer.writerow([name, row // 2, *labels, "ab"[row // 2 % 2], 20 + row // 2])


def write_first_weights():
    config = {
        "embed_dim": 4,
        "vision_cfg": {"image_size": 8, "patch_size": 4, "width": 4, "head_width": 4, "layers": 1},
        "text_cfg": {"context_length": 4, "width": 4, "heads": 1, "layers": 1},
    }
    torch.manual_seed(0)
    weights = open_clip.CLIP(**config).state_dict()
    # Zeros take no room in the archive.
    used = open_clip.tokenize(["dark", "bright"]).unique()
    weights["token_embedding.weight"] *= torch.isin(torch.arange(49408), used)[:, None]
    Path("start").mkdir()
    save_file(weights, "start/open_clip_model.safetensors")
    Path("start/open_clip_config.json").write_text(json.dumps({"model_cfg": config}))


def interrupt(epoch):
    raise KeyboardInterrupt


def move(folder, old, new):
    """Jobs and records hold absolute paths."""
    for path in folder.rglob("*"):
        if path.suffix in TEXT_FILES:
            path.write_text(path.read_text().replace(old, new))
    with contextlib.closing(sqlite3.connect(folder / "mlflow.db")) as records:
        dump = "\n".join(records.iterdump()).replace(old, new)
    (folder / "mlflow.db").unlink()
    with contextlib.closing(sqlite3.connect(folder / "mlflow.db")) as records:
        records.executescript(dump)


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
    return None if "/." in member.name else member


def main():
    archive = Path(__file__).absolute().with_name(f"version-{FORMAT_VERSION}.tar.gz")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        folder = Path.cwd()
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
        write_data()
        write_first_weights()
        Path("job.yaml").write_text(JOB.format(version=FORMAT_VERSION))
        job = fairray.load_job("job.yaml")
        fairray.train(job, "finished", local=True)
        with contextlib.suppress(KeyboardInterrupt):
            Runner(Launcher()).train(job, fairray.RunFolder(folder / "interrupted"), stop_after=interrupt)
        shutil.rmtree("mlflow-artifacts")
        Path("finished/report.html").unlink()
        move(folder, str(folder), PLACE)
        with tarfile.open(archive, "x:gz") as packed:
            packed.add(folder, "sample", filter=anonymous)


if __name__ == "__main__":
    main()
