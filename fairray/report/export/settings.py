"""The table of settings, without anything that says where data or weights lie."""

import re
from typing import Any

from fairray.config import Job, flatten
from fairray.evaluation.wording import sentence
from fairray.report.export.source import Source
from fairray.report.tables.table import Table

# The other keys of `data` may hold paths, or values that name a subject.
ALWAYS = (
    *("data.split_seed", "data.missing", "data.uncertain", "data.unmentioned", "data.decoding."),
    *("model.name", "model.pretrained", "model.image_", "model.text_tower", "evaluation.resamples"),
)
LOCATION = re.compile(r"local-dir:|[/~]|\w+://|[A-Za-z]:\\")


def shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(shown, value))
    if isinstance(value, str):
        return "(local files)" if LOCATION.match(value) else value.removeprefix("hf-hub:")
    return "" if value is None else str(value).lower()


def settings_table(source: Source) -> Table:
    jobs = {sentence(arm): jobs for arm, jobs in source.jobs.items()}
    jobs |= {arm: [run.job() for run in runs] for arm, runs in source.further_runs.items()}
    arms = [list(map(_settings, runs)) for runs in jobs.values()]
    rows = [
        [key, *("; ".join(dict.fromkeys(run[key] for run in runs if run.get(key))) for runs in arms)]
        for key in dict.fromkeys(key for runs in reversed(arms) for run in runs for key in run)
    ]
    note = "As the job's keys. Several values are those of different seeds or folds."
    return Table("Settings", ["Key", *jobs], rows, [note])


def _settings(job: Job) -> dict[str, str]:
    used = ALWAYS + ("fairness.", "train.seed") * job.learns
    used += ("model.", "train.", "evaluation.select", "data.long_texts") * bool(job.train.epochs)
    settings = {
        key: shown(value)
        for key, value in flatten(job.model_dump()).items()
        if key.startswith(used) and key != "data.missing_values" and value is not None
    }
    return settings | {f"Prompts for {name}": "; ".join(of) for name, of in job.data.class_prompts.items()}
