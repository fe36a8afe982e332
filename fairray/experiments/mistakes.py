"""The page of mistakes, which shows patients' images and so is private, and written only on request."""

import base64
import io
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fairray.config import Overrides, override_job
from fairray.config.data import CASE_MIX
from fairray.data.dataset import Dataset, fingerprint_of
from fairray.data.manifest import read_dataset
from fairray.errors import UserError
from fairray.evaluation.arms import with_ungrouped
from fairray.evaluation.mistakes import find_mistakes, thresholds_by_row
from fairray.evaluation.predictions import read_pooled, read_rows
from fairray.experiments.listener import Listener
from fairray.report.export.source import judged_runs
from fairray.report.page import render
from fairray.storage.files import private_folder, write_text
from fairray.storage.folder import ARMS, RunFolder

THUMBNAIL = 256, 256


def write_mistakes(folder: RunFolder, overrides: Overrides, listener: Listener) -> Path:
    runs, split = _first_seed(folder)
    arms = {arm: read_pooled(folds, split) for arm, folds in runs.items()}
    model, job = arms["candidate"], runs["candidate"][0].job()
    if model.decisions is None:
        raise UserError(f"{folder} made no decisions, so it has no mistakes; give a run that has a label")
    frames = [read_rows(run, split) for run in runs["candidate"]]
    dataset = read_dataset(override_job(job, overrides), listener.stage)
    for run, frame in zip(runs["candidate"], frames, strict=True):
        _check_same_images(run, dataset, frame, split)
    rows = pd.concat(frames, ignore_index=True)
    scores = {arm: np.asarray(of.scores).reshape(len(of), -1) for arm, of in arms.items()}
    thresholds = {arm: thresholds_by_row(of) for arm, of in arms.items()}

    @cache
    def picture(name: str) -> str:
        (image := dataset.store.load(name)).thumbnail(THUMBNAIL)
        image.save(content := io.BytesIO(), "JPEG", quality=85)
        return base64.b64encode(content.getvalue()).decode()

    def shown(place: int, target: int) -> dict[str, Any]:
        row = rows.iloc[place]
        return {
            "name": row["image"],
            "picture": picture(row["image"]),
            "scores": {arm: (scores[arm][place, target], thresholds[arm][place, target]) for arm in arms},
            "case_mix": row[CASE_MIX] if pd.notna(row.get(CASE_MIX)) else "",
            "unfamiliar": model.unfamiliar is not None and bool(model.unfamiliar[place]),
        }

    sections: dict[tuple[str, str], list[Any]] = {}
    for attribute in job.comparison.attributes:
        for found in find_mistakes(model, arms.get("control"), with_ungrouped(model.attributes[attribute])):
            examples = [shown(place, found.target) for place in found.worst]
            title = found.kind, model.task.target_names[found.target]
            sections.setdefault(title, []).append((attribute, found, examples))
    page = render(
        "mistakes.html",
        name=job.name,
        split=split,
        count=len(rows),
        compared=len(arms) > 1,
        sections=sections,
    )
    try:
        private_folder(folder.mistakes_file.parent)
        write_text(folder.mistakes_file, page, private=True)
    except OSError as error:
        raise UserError(
            f"cannot write to {folder}: {error.strerror}; use a copy that you may write to"
        ) from None
    return folder.mistakes_file


def _first_seed(folder: RunFolder) -> tuple[dict[str, list[RunFolder]], str]:
    """Each arm's folds, and the split that judged them. One run is a candidate with no control."""
    if folder.finished and folder.summary().kind == "run":
        return {"candidate": [folder]}, [*folder.metrics()][-1]
    if not (folder.finished and folder.comparison_file.exists()):
        raise UserError(f"{folder} holds no finished run, and no study with a verdict; give one that does")
    comparison = folder.comparison()
    seeds = {arm: getattr(comparison, arm).seeds[:1] for arm in reversed(ARMS)}
    return {
        arm: judged_runs(folder, arm, of, comparison.folds) for arm, of in seeds.items()
    }, comparison.split


def _check_same_images(run: RunFolder, dataset: Dataset, rows: pd.DataFrame, split: str) -> None:
    """Or a score would stand under another picture than the one that earned it."""
    places = (
        pd.Series(np.arange(len(dataset)), dataset.images).groupby(level=0).first().reindex(rows["image"])
    )
    found = places.notna().all() and fingerprint_of(dataset.digests[places.to_numpy(dtype=int)])
    if not found or found != (run.summary().images or {}).get(split, found):
        raise UserError(
            f"these are not the images that {run} scored; name their place with --set data.images=PLACE"
        )
