"""Stores what this release writes and offers, as a sample and a snapshot that every later one must honour.

python -m tests.formats.write_sample NAME
"""

import contextlib
import csv
import json
import os
import shutil
import sqlite3
import sys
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
from fairray.experiments.run import perform
from fairray.experiments.workspace import Run, Workspace
from fairray.report.page import markdown
from tests.formats.interface import interface, key_paths, returned

# Stands for the folder in which the sample is unpacked.
PLACE = "/SAMPLE"
TEXT_FILES = (".yaml", ".json", ".md", ".html", ".csv")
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
model: {{name: tiny, pretrained: start.safetensors, train_image: lora, train_text: projection, lora_rank: 1}}
fairness: {{attributes: [site], lambda: 1, epsilon: 0.05}}
train: {{epochs: 3, batch_size: 32, learning_rate: 1e-2, label_loss: 1}}
evaluation: {{select: last, resamples: 100}}
comparison: {{seeds: 2}}
cluster: {{device: cpu}}
"""
QUICK = {"model.train_image": "none", "train.epochs": 2}
SEARCH = {"search": {"algorithm": "grid", "space": {"fairness.lambda": [3, 30]}}, "comparison.margin": 0.9}
SIGLIP = {"model": {"name": "local-dir:siglip", "train_image": 2, "train_text": "projection"}}
SIGLIP_CONFIG = {
    "embed_dim": 4,
    "custom_text": True,
    "init_logit_bias": -10,
    "vision_cfg": {
        "image_size": 8,
        "timm_model_name": "test_vit",
        "timm_model_kwargs": {"img_size": 8, "patch_size": 4, "embed_dim": 4, "depth": 3, "num_heads": 1},
        "timm_pool": "map",
        "timm_proj": "none",
    },
    "text_cfg": {"context_length": 4, "width": 4, "heads": 1, "layers": 1}
    | {"no_causal_mask": True, "pool_type": "last", "proj_bias": True},
}


def write_data():
    random = np.random.default_rng(0)
    Path("scans").mkdir()
    with Path("manifest.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "patient", "note", "ill", "site", "age"])
        for row in range(120):
            ill, name = row % 2, f"scans/{row}.png"
            Image.fromarray((random.integers(0, 150, (4, 4)) + 25 * ill).astype("uint8")).save(name)
            labels = ["dark", "no"] if not ill else ["bright", "yes"]
            writer.writerow([name, row // 2, *labels, "ab"[row // 2 % 2], 20 + row // 2])


def write_first_weights():
    torch.manual_seed(0)
    open_clip.add_model_config(Path(fairray.__file__).parent / "model/tiny.json")
    save_file(compressible(open_clip.create_model("tiny")), "start.safetensors")
    Path("siglip").mkdir()
    Path("siglip/open_clip_config.json").write_text(json.dumps({"model_cfg": SIGLIP_CONFIG}))
    save_file(compressible(open_clip.create_model("local-dir:siglip")), "siglip/open_clip_model.safetensors")


def compressible(model):
    """Unused words get zeros, and the other weights few distinct values."""
    weights = {name: (weight * 64).round() / 64 for name, weight in model.state_dict().items()}
    is_used = torch.isin(torch.arange(49408), open_clip.tokenize(["dark", "bright"]).unique())
    (words,) = (name for name in weights if "token_embedding" in name)
    return weights | {words: weights[words].where(is_used[:, None], 0)}


def interrupt(epoch):
    raise KeyboardInterrupt


def move(folder, old, new):
    """Jobs and records hold absolute paths."""
    for path in folder.rglob("*"):
        if path.suffix in TEXT_FILES:
            path.write_text(path.read_text().replace(old, new).replace(markdown(old), new))
    with contextlib.closing(sqlite3.connect(folder / "mlflow.db")) as records:
        dump = "\n".join(records.iterdump()).replace(old, new)
    (folder / "mlflow.db").unlink()
    with contextlib.closing(sqlite3.connect(folder / "mlflow.db")) as records:
        records.executescript(dump)


def unpack(sample, scratch, monkeypatch):
    """Work in a copy of the sample, with its records as the store."""
    with tarfile.open(sample) as archive:
        archive.extractall(scratch, filter="data")
    folder = scratch / "sample"
    move(folder, PLACE, str(folder))
    monkeypatch.chdir(folder)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
    return folder


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
    return None if "/." in member.name else member


def write_runs(folder):
    for prefix, overrides in (("", {}), ("siglip-", SIGLIP)):
        job = fairray.load_job("job.yaml", overrides)
        fairray.train(job, f"{prefix}finished", local=True)
        with contextlib.suppress(KeyboardInterrupt):
            interrupted = fairray.RunFolder(folder / f"{prefix}interrupted")
            perform(Run(job, interrupted, stop_after=interrupt), Workspace())
    fairray.study(fairray.load_job("job.yaml", QUICK), "study", local=True)
    assert fairray.tune(fairray.load_job("job.yaml", QUICK | SEARCH), "search").winner
    fairray.register("finished", "sample")


def shrink(folder):
    """Pages are large, and never read back; Ray's log is about this machine."""
    for path in (*folder.rglob("*.html"), *folder.rglob("*.png"), *folder.rglob("ray.log")):
        if path.parent.name != "scans":
            path.write_text("")


def main(name):
    stem = Path(__file__).absolute().with_name(name)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        folder = Path.cwd()
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
        write_data()
        write_first_weights()
        Path("job.yaml").write_text(JOB.format(version=FORMAT_VERSION))
        write_runs(folder)
        snapshot = interface() | {"returns": {name: key_paths(value) for name, value in returned().items()}}
        shutil.rmtree("runs")
        shrink(folder)
        move(folder, str(folder), PLACE)
        with tarfile.open(f"{stem}.tar.xz", "x:xz", preset=9) as packed:
            packed.add(folder, "sample", filter=anonymous)
    Path(f"{stem}.json").write_text(json.dumps(snapshot, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
