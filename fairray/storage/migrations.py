"""Brings what earlier releases stored into today's form. No other module knows an old format.

Files are migrated as they are read, so opening a folder changes nothing in it. What the first release did not
write is simply not checked: seals in checkpoints, and the lines around a stored job.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fairray.config import Job, flatten, load_job, override_job
from fairray.config.loading import WEIGHT_SUFFIXES
from fairray.errors import UserError
from fairray.results import RunSummary
from fairray.storage.files import read_json

SUMMARY_FORMAT = 2
# Those that have changed since.
FORMAT_1_DEFAULTS = {
    "model.name": "ViT-B-16-quickgelu",
    "model.pretrained": "openai",
    "fairness.method": "training",
    "fairness.lambda": 1,
    "fairness.max_loss": None,
    "fairness.epsilon": 0.01,
    "fairness.score": "pair",
    "fairness.given_label": False,
    "train.epochs": 10,
    "comparison.group_margin": 0,
    "data.validation": "random",
    "fairness.head": "linear",
}
LATER_KEYS = ("data.validation", "fairness.head")
# The first release gave every weights file this preprocessing, which is OpenAI's.
FIRST_PREPROCESSING = {
    "mean": (0.48145466, 0.4578275, 0.40821073),
    "interpolation": "bicubic",
    "resize_mode": "shortest",
}


def refuse_newer(stored_format: int, known_format: int, place: object) -> None:
    if stored_format > known_format:
        raise UserError(f"{place} was written by a newer fairray; upgrade to read it")


def current_summary(stored: dict[str, Any]) -> dict[str, Any]:
    """run.json. In format 1, `model_rules` was 2 unless the first release had begun the folder."""
    if stored["format_version"] == 1 and stored.pop("model_rules", 1) == 1:
        stored["begun_by_first_release"] = True
    return {"begun_in_format": stored["format_version"]} | stored | {"format_version": SUMMARY_FORMAT}


def small_groups_in(summary: RunSummary, smallest: int) -> dict[str, list[str]]:
    """Format 1 did not record them, and counted only each group's rows."""
    if summary.small_groups is not None or not summary.data:
        return summary.small_groups or {}
    scored = [of["attributes"] for split, of in summary.data["splits"].items() if split != "train"]
    found = {
        name: [
            group
            for group, rows in whole.items()
            if rows < smallest or any(0 < of[name].get(group, 0) < smallest for of in scored)
        ]
        for name, whole in summary.data["attributes"].items()
    }
    return {name: groups for name, groups in found.items() if groups}


def stored_job(file: Path) -> Job:
    """job.yaml, which states every key that its release had. A key that came later means what it did then."""
    job = load_job(file)
    stated, resolved = flatten(job.model_dump(exclude_unset=True)), flatten(job.model_dump())
    later = {key: FORMAT_1_DEFAULTS[key] for key in LATER_KEYS if key not in stated and resolved[key]}
    if job.search and not job.search.folds and _is_of_search(file.parent):
        later["search.folds"] = 1
    return override_job(job, later) if later else job


def _is_of_search(folder: Path) -> bool:
    return (summary := folder / "run.json").is_file() and read_json(summary).get("kind") == "search"


def job_with_defaults_of(folder: Path, job: Job) -> Job:
    """In a folder that an earlier release began, what the job leaves unsaid still means what it did then."""
    with suppress(OSError, UserError, KeyError, TypeError):
        if _is_of_search(folder) and (begun := stored_job(folder / "job.yaml").search):
            unsaid = {key for key in ("folds", "space") if not getattr(job.search, key, None)}
            kept = begun.model_dump(include=unsaid)
            job = override_job(job, {f"search.{key}": value for key, value in kept.items()})
        if current_summary(read_json(folder / "run.json"))["begun_in_format"] == 1:
            stored = flatten(stored_job(folder / "job.yaml").model_dump())
            stated = flatten(job.model_dump(exclude_unset=True))
            relied_on = {key: value for key, value in FORMAT_1_DEFAULTS.items() if stored[key] == value}
            return override_job(job, {key: value for key, value in relied_on.items() if key not in stated})
    return job


def current_comparison(stored: dict[str, Any]) -> dict[str, Any]:
    """comparison.json. Before there was a group margin, each group's interval held only by itself."""
    return stored if "group_margin" in stored else stored | {"allows_for_groups": False}


def current_usage(stored: dict[str, Any], model: Path) -> dict[str, Any]:
    """fairray.json. The first release wrote no checksums, and left the model's origin in its run's folder."""
    if "checksums" in stored:
        return stored
    with suppress(OSError, UserError):
        stored |= {"origin": _first_origin(model.parent)} if model.name == "model" else {}
    return stored | {"checksums": {}}


def seen_file(model: Path, name: str) -> Path:
    """The path of a file that recognises training images: in the run, or in format 1 in the model."""
    return model / name if (model / name).exists() or model.name != "model" else model.parent / name


def _first_origin(run: Path) -> dict[str, Any]:
    split, audit = list(read_json(run / "metrics.json").items())[-1]
    job, judged_by = (
        load_job(run / "job.yaml"),
        ("auc", "balanced_accuracy") if "auc" in audit else ("recall",),
    )
    keys = [name + detail for name in judged_by for detail in ("", "_interval")]
    return {
        "seed": job.train.seed,
        "trained": job.learns,
        "fairness": {"lambda": job.fairness.lambda_ * job.learns, "epsilon": job.fairness.epsilon},
        "threshold": read_json(run / "run.json").get("threshold"),
        "fixed_threshold": job.evaluation.threshold,
        "split": split,
        "metrics": {key: audit[key] for key in keys if key in audit},
    }


def job_as_begun(
    job: Job, run: Path, architecture: Mapping[str, Any], preprocessing: Mapping[str, Any]
) -> Job:
    """The job that builds today the model that `job` built when the folder `run`, or its study, was begun.

    The other arguments are the back end's `config` and `preprocessing.settings`. The first release trained
    every model with the softmax loss, counted a timm tower's head as a block, and saw no projection in
    SigLIP's image tower. A folder whose model no job of today can build is refused.
    """
    summaries = filter(Path.is_file, (run / "run.json", run.parent.parent / "run.json"))
    if "vision_cfg" not in architecture or not any(map(_is_first_releases, summaries)):
        return job
    tower, trained = architecture["vision_cfg"], job.model.train_image
    changes: dict[str, Any] = {"train.contrastive": job.train.contrastive or "softmax"}
    if job.train.epochs and tower.get("timm_model_name"):
        is_siglips = tower.get("timm_pool") == "map"
        if isinstance(trained, int) and (is_siglips or not tower.get("timm_proj", "linear")):
            changes["model.train_image"] = trained - 1
        elif trained == "projection" and is_siglips and tower.get("timm_proj") == "none":
            changes["model.train_image"] = "none"
    if changes.get("model.train_image") == 0 or _reads_inputs_otherwise(job, architecture, preprocessing):
        raise UserError(
            f"{run} was begun by the first release, which built this model in another way, so it cannot go "
            "on; finish it with that release, or choose another folder with --out"
        )
    return override_job(job, changes)


def _is_first_releases(summary: Path) -> bool:
    with suppress(UserError, KeyError, TypeError):
        return "begun_by_first_release" in current_summary(read_json(summary))
    return False


def _reads_inputs_otherwise(
    job: Job, architecture: Mapping[str, Any], preprocessing: Mapping[str, Any]
) -> bool:
    """The first release ignored what lay beside a weights file, and a joined tokenizer's padding id."""
    if job.model.text_tower:
        return "hf_model_config" in architecture["text_cfg"]
    found = {key: preprocessing[key] for key in FIRST_PREPROCESSING} | {"mean": tuple(preprocessing["mean"])}
    gained_quick_gelu = architecture.get("quick_gelu") and "quickgelu" not in str(job.model.name)
    is_file = Path(job.model.pretrained or "").suffix in WEIGHT_SUFFIXES
    return is_file and bool(found != FIRST_PREPROCESSING or gained_quick_gelu)
