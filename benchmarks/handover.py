"""The figures of docs/handover.md, on HAM10000's SigLIP model.

    python -m benchmarks.handover [programs] [unfamiliar] [monitor] [adapt] [--out runs/handover]

`--python` names the interpreters of environments without fairray: one for ONNX, and one for transformers.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from PIL import Image

import fairray
from benchmarks.results import shipped
from fairray.config.towers import Model
from fairray.evaluation.predictions import read_rows
from fairray.evaluation.wording import in_points
from fairray.experiments.monitoring import judge, observe
from fairray.experiments.new_images import read_new
from fairray.experiments.run import perform
from fairray.experiments.workspace import Run, Workspace
from fairray.model.usage import model_settings, read_usage

SITES = ("rosendahl", "vidir_modern", "vidir_molemax", "vienna_dias")
DRAWS, MONTH, ADAPTED_ROWS, CHECKED_IMAGES = 100, 500, 200, 16
# HAM10000's own, to which half of the checked images are brought, so that the resizing is tested.
FULL_SIZE = 600, 450
BLANKS = ("black", "white", "gray", "red", "pink", "rosybrown", "tan", "sienna")
WORKSPACE = Workspace()


def skin(**settings: object) -> fairray.Job:
    return shipped("ham10000-siglip", {"comparison.folds": None} | settings)


def model(out: Path, without: str | None = None) -> fairray.RunFolder:
    job = skin(**{"data.where.dataset": {"exclude": without}} if without else {})
    folder = fairray.RunFolder(out / (f"without-{without}" if without else "all-sites"))
    return folder if folder.finished else perform(Run(job, folder, tracked=False), WORKSPACE)


def programs(out: Path, pythons: list[str]) -> None:
    run = model(out)
    rows, store = read_rows(run, "test")[: CHECKED_IMAGES // 2], WORKSPACE.dataset(skin()).store
    (folder := out / "images").mkdir(exist_ok=True)
    for name in rows["image"]:
        (folder / f"a-{name}").write_bytes(store.read(name))
        store.load(name).resize(FULL_SIZE, Image.Resampling.LANCZOS).save(folder / f"b-{name}", quality=95)
    files = [folder / f"{kind}-{name}" for kind in "ab" for name in rows["image"]]
    (file := out / "model.onnx").unlink(missing_ok=True)
    fairray.export(run.path, file)
    print(f"The ONNX file has {file.stat().st_size / 1e6:.0f} MB.")

    classifier, options = fairray.load_model(run.path), onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session, seconds, predicted = onnxruntime.InferenceSession(file, options), np.zeros(2), []
    # The first call of each also reads the weights.
    classifier.predict([Image.open(files[0])])
    session.run(None, {"pixels": np.asarray(Image.open(files[0]))[None]})
    for some in np.array_split(files, 2):
        began = time.process_time()
        predicted += [*classifier.predict([classifier.decode(path.read_bytes()) for path in some])["score"]]
        between = time.process_time()
        for path in some:
            session.run(None, {"pixels": np.asarray(Image.open(path))[None]})
        seconds += between - began, time.process_time() - between
    print("Images a second of one core: predict {:.1f}, ONNX {:.1f}.".format(*len(files) / seconds))

    card = re.findall(r"```python\n(.*?)```", (run.model_folder / "README.md").read_text(), re.DOTALL)
    for python, program, place in zip(pythons, card, (file, run.model_folder), strict=True):
        has_fairray = not subprocess.run(
            [python, "-I", "-c", "import fairray"], capture_output=True
        ).returncode
        printed = subprocess.check_output([python, "-I", "-c", program, place, *files], text=True)
        own, full = np.split(np.ravel([json.loads(line.split("\t")[1]) for line in printed.splitlines()]), 2)
        print(
            f"{place.name}, {'with' if has_fairray else 'without'} fairray: within "
            f"{np.abs(own - rows['score']).max():.0e} of the run, and at full size within "
            f"{np.abs(full - predicted[len(own) :]).max():.0e} of predict."
        )


class Watch:
    """A model on a job's rows or on images alone, but for those that it learnt from."""

    def __init__(self, run: fairray.RunFolder, new: fairray.Job | Path) -> None:
        settings = Model.model_validate(model_settings(str(run.path)))
        self.usage, self.model = read_usage(settings), fairray.Classifier(settings)
        self.new = read_new(new, settings, None, {"evaluation.resamples": 200}, WORKSPACE.listener)
        self.observed = observe(self.model, self.new.job, self.new.dataset, WORKSPACE)

    def alarms(self, rows: np.ndarray, *, labels: bool = False, groups: bool = True) -> str:
        """In draws of whole lesions from these rows. Without `groups`, the lesions are not named either."""
        dataset, random, raised = self.new.dataset, np.random.default_rng(0), 0
        size = min(MONTH, len(rows) * 3 // 4)
        for _ in range(DRAWS):
            order = random.permutation(dataset.clusters.max() + 1)[dataset.clusters[rows]]
            drawn = rows[order <= np.sort(order)[size - 1]]
            month, observed = dataset.take(drawn), self.observed.take(drawn)
            # That a site has a new name is no evidence.
            attributes = {name: of for name, of in month.attributes.items() if groups and name != "dataset"}
            month = replace(month, labels=month.labels if labels else None, attributes=attributes)
            observed = replace(
                observed, attributes=attributes, subjects=observed.subjects if groups else None
            )
            raised += judge(self.usage, replace(self.new, dataset=month), observed).alarm
        return f"{raised} of {DRAWS} draws of {size} among {len(rows):,}"


def unfamiliar(out: Path) -> None:
    audit = (run := model(out)).metrics()["test"]
    for name, group in {"unseen lesions": audit, **audit.attributes["age"].groups}.items():
        print(f"Flagged, {name}: {in_points(group.estimate('unfamiliar'))} of {group.count:,}")
    for name in ("odir", "fairface"):
        watch = Watch(run, Path(shipped(f"{name}-siglip").data.image_locations[0]))
        print(f"Flagged, {name}: {watch.observed.unfamiliar.sum():,} of {len(watch.observed):,}")
    blanks = watch.model.predict([Image.new("RGB", FULL_SIZE, colour) for colour in BLANKS])
    print(f"Flagged, blank: {blanks['unfamiliar'].sum()} of {len(blanks)}")


def monitor(out: Path) -> None:
    watch = Watch(model(out), skin())
    rows = np.arange(len(watch.observed))
    print("Same population, with groups:", watch.alarms(rows))
    print("Same population, images alone:", watch.alarms(rows, groups=False))
    print("Same population, with labels:", watch.alarms(rows, labels=True), flush=True)
    for site in SITES:
        watch = Watch(model(out, site), skin())
        there = np.array(watch.new.dataset.attributes["dataset"].values()) == site
        print(f"Without {site}, at its own sites:", watch.alarms(np.flatnonzero(~there)))
        print(f"At {site}:", watch.alarms(np.flatnonzero(there)))
        print(f"At {site}, images alone:", watch.alarms(np.flatnonzero(there), groups=False), flush=True)


def adapt(out: Path) -> None:
    for site in SITES:
        job = skin(**{"data.where.dataset": [site], "data.copies": "skip"})
        found = fairray.adapt(model(out, site).path, job, out / f"adapted-{site}", rows=ADAPTED_ROWS)
        print(f"{site}: {found.count:,} rows, {found.candidate.patients.cases} cases. {found.model_rows}")
        for name in ("auc", "sensitivity", "specificity", "balanced_accuracy", "gap", "unfamiliar"):
            figures = (in_points(of.estimate(name)) for of in (found.control, found.candidate, found.change))
            print(f"  {name}: {{}}, then {{}}; change {{}}".format(*figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["programs", "unfamiliar", "monitor", "adapt"])
    parser.add_argument("--out", type=Path, default=Path("runs/handover"))
    parser.add_argument("--python", nargs=2, default=[sys.executable] * 2)
    arguments = parser.parse_args()
    parts = {"programs": lambda out: programs(out, arguments.python)}
    parts |= {part.__name__: part for part in (unfamiliar, monitor, adapt)}
    for name in arguments.parts:
        parts[name](arguments.out.absolute())


if __name__ == "__main__":
    main()
