"""The names and values that MLflow gets.

Metrics:

- `brief/` has those to compare any runs and studies by: `collapsed`, the job's `gap` and its `gap_floor`,
  `auc`, `worst_auc`, `sensitivity` and `specificity`; a study adds `gap_change` with its interval, and
  `auc_change`. Without labels, `recall` stands for `auc`. The tag `fairray.brief` names the gap and the rows.
- `train/` has, by step, `loss`, `contrastive`, `label_loss`, `penalty` (before lambda), `gradient_norm`,
  `temperature`, `learning_rate`, `unconverged` and `penalty_gradient_share`; in float16 also `loss_scale` and
  `skipped`.
- About once a second it has `samples_per_second`, `peak_memory_gb`, and a step's time as `data_share`,
  `towers_share`, `gather_share`, `loss_share`, `penalty_share` and `update_share`.
- `distance/ATTRIBUTE/GROUP` is each step's distance on the global batch, at lambda 0 too.
- `epoch/` has the main metrics of each epoch on validation, and `epoch_train/` on as many training rows.
- `refit/` has `rows`, `ridge`, `strength` and `has_stand_ins`, by finding under `refit/NAME/`.
- `run/` has `selected_epoch`, `steps`, `unconverged_steps` and `seconds`.
- `validation/` and `test/` have every number of that split's audit, as in `test/auc`, `test/ATTRIBUTE/eodds`,
  `test/ATTRIBUTE/eodds_floor/p95`, `test/ATTRIBUTE/GROUP/sensitivity` and `test/findings/NAME/auc`.
- `comparison/SPLIT/` has, on a study or a search, every number of its comparison, as in
  `comparison/test/change/gap`. A further arm's are under `arms/NAME/`.
- `monitoring/` has `alarm`, `count` and each shift, as in `monitoring/ATTRIBUTE/GROUP/embedding/value`. With
  labels, `monitoring/audit/` has the audit.

If a group is [too small to show](../records.md#privacy), the figures are those without it. Epochs and inner
runs then have only the main ones, rounded.

An interval is `NAME_low` and `NAME_high`. What cannot be estimated is left out. A name that MLflow would
refuse becomes a stem and a hash: the group `70+` is `70 plus.adc0e39f`.

Every key of the job is a parameter, but those that may change on a resume are tags. The other tags are:

- `fairray.id`, `fairray.folder`, `fairray.fingerprint`, `fairray.ray_job` and `version.PACKAGE`.
- `mlflow.user`: the account that gave the command, or submitted it.
- `fairray.kind`: `run`, `study`, `search`, `comparison` or `monitoring`.
- `fairray.role`: `control`, `candidate`, `arm`, `trial` or `winner`. `fairray.arm` is an arm's name.
- `fairray.status`: `running`, `finished`, `failed`, `interrupted`, or `stopped` by early stopping.
- `fairray.verdict`, `fairray.verdict.ARM`, `fairray.failure` and `fairray.winner`, on a study or a search.

The artifacts are the job, `run.json`, `metrics.json`, `events.log`, the reports, and any `comparison.json`,
`monitoring.json`, `trials.csv`, `best.yaml` and plots of a search.
"""

import hashlib
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from fairray.config import Job, flatten, without_password
from fairray.config.schema import FREE_KEYS
from fairray.data.groups import MISSING_NAME
from fairray.evaluation.small_groups import WITHIN_SITES
from fairray.results import Audit, Comparison, HistoryEntry, Monitoring, Result, RunSummary

SPELLED_OUT = {"<": " under ", ">": " over ", "+": " plus ", "&": " and "}
MARKUP = r"[\\`*_\[\]<>#|~$]"
FIGURES = "Main figures"
SmallGroups = Mapping[str, list[str]]
PLAIN_LENGTH = 60
VALUE_LENGTH, NOTE_LENGTH = 6000, 8000
# Keys whose children are named by the user, or that only group metrics.
CONTAINERS = ("attributes", "groups", "by_class")
EPOCH_METRICS = (
    *("auc", "accuracy", "balanced_accuracy", "threshold", "recall"),
    *("es_auc", "worst_auc", "dpd", "eodds", "recall_gap"),
)


def safe_name(name: str) -> str:
    """A plain name as it is; any other as a readable stem, a dot and its hash, so that none collide."""
    spelled = "".join(SPELLED_OUT.get(character, character) for character in name)
    stem = " ".join(re.findall(r"[A-Za-z0-9_-]+", spelled))[:PLAIN_LENGTH].strip()
    return name if stem == name else f"{stem or 'group'}.{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def numbers_in(result: Result | Mapping[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    """Every number in an audit or a comparison. What is not estimable is left out, never logged as 0."""
    for key, value in (result.to_dict() if isinstance(result, Result) else result).items():
        if key in CONTAINERS and isinstance(value, Mapping):
            for name, inner in value.items():
                yield from numbers_in(inner, f"{prefix}/{safe_name(name)}")
        elif isinstance(value, Result | Mapping) and key != "labels":
            yield from numbers_in(value, f"{prefix}/{safe_name(key)}")
        elif key.endswith("interval") and isinstance(value, list):
            stem = key.removesuffix("interval")
            yield from numbers_in({f"{stem}low": value[0], f"{stem}high": value[1]}, prefix)
        elif isinstance(value, int | float) and math.isfinite(value):
            yield f"{prefix}/{safe_name(key)}", float(value)


def comparison_metrics(comparison: Comparison) -> Iterator[tuple[str, float]]:
    """A comparison's numbers. A further arm adds only its own figures and their change."""
    prefix = f"comparison/{comparison.split}"
    yield from numbers_in(comparison.replace(arms=None), prefix)
    for name, arm in (comparison.arms or {}).items():
        yield from numbers_in(
            {"candidate": arm.candidate, "change": arm.change}, f"{prefix}/arms/{safe_name(name)}"
        )


def monitoring_metrics(found: Monitoring) -> Iterator[tuple[str, float]]:
    yield from numbers_in({"alarm": found.alarm, "count": found.count, "audit": found.audit}, "monitoring")
    for shift in found.shifts:
        place = filter(None, ["monitoring", shift.attribute, shift.group, shift.measure, shift.target])
        figures = {"value": shift.value, "study": shift.study, "chance_interval": shift.chance}
        yield from numbers_in(figures, "/".join(map(safe_name, place)))


def audit_metrics(audit: Audit, prefix: str, small: SmallGroups) -> Iterator[tuple[str, float]]:
    """With a `small` group, only a few rounded figures, from which no count can be worked out."""
    if not any(small.get(name) for name in audit.attributes):
        yield from numbers_in(audit.replace(sites=None) if WITHIN_SITES in small else audit, prefix)
        return
    attributes = {
        name: of.replace(groups={})
        for name, of in audit.attributes.items()
        if {*small.get(name, ())} <= {MISSING_NAME}
    }
    for key, value in numbers_in(
        audit.replace(attributes=attributes, sites=None, findings=None, probe=None), prefix
    ):
        if (name := key.rpartition("/")[2]) in (*EPOCH_METRICS, "count"):
            yield key, value if name == "threshold" else round(value, 2)


def history_metrics(entry: HistoryEntry, small: SmallGroups) -> Iterator[tuple[str, float, int]]:
    """A history's entry as names, values and MLflow steps: a step's number, or an epoch's."""
    if entry.validation:
        training = audit_metrics(entry.training, "epoch_train", small) if entry.training else ()
        for key, value in (*audit_metrics(entry.validation, "epoch", small), *training):
            if key.rpartition("/")[2] in EPOCH_METRICS:
                yield key, value, entry.epoch
    else:
        distances = {
            name: {group: size for group, size in groups.items() if group not in small.get(name, ())}
            for name, groups in entry.distances.items()
        }
        for key, value in (*numbers_in(entry.metrics, "train"), *numbers_in(distances, "distance")):
            yield key, value, entry.step


def settings(job: Job) -> tuple[dict[str, str], dict[str, str]]:
    """The job as parameters, and as tags for the keys that a resumed run may change: parameters cannot."""
    parameters: dict[str, str] = {}
    tags: dict[str, str] = {}
    for section, content in job.model_dump(exclude={"tracking", "format_version", "name"}).items():
        for key, value in (content or {}).items():
            name, text = f"{section}.{key}", without_password(str(value))[:VALUE_LENGTH]
            (tags if name.startswith(FREE_KEYS) else parameters)[name] = text
    return parameters, tags


def summary_tags(summary: RunSummary, leading: Mapping[str, float], measured: str) -> dict[str, str]:
    """A run's page lists metrics in the order of their arrival, so its note opens with the `leading` ones."""
    named = ("id", "kind", "status", "fingerprint", "role", "arm", "verdict", "winner", "ray_job")
    tags = {f"fairray.{key}": str(value) for key, value in summary if key in named and value is not None}
    tags |= flatten(summary.versions, "version.")
    arms = (summary.arms or {}).items()
    tags |= {f"fairray.verdict.{safe_name(name)}": verdict for name, verdict in arms}
    figures = ", ".join(f"{key.partition('/')[2]} {value:.3g}" for key, value in leading.items())
    description = [figures and f"{FIGURES} ({measured}): {figures}.", summary.description, *summary.warnings]
    # MLflow renders the note as Markdown, in which a group's name is to stay text.
    note = "\n\n".join(re.sub(f"({MARKUP})", r"\\\1", line) for line in description if line)
    tags["fairray.brief"] = measured
    return tags | {"mlflow.runName": summary.name, "mlflow.note.content": note[:NOTE_LENGTH]}


def description_in(tags: Mapping[str, str]) -> str:
    """The note, as the text that it was made from, less the figures."""
    note = re.sub(rf"^{FIGURES} .*\n*", "", tags.get("mlflow.note.content", ""))
    return re.sub(rf"\\({MARKUP})", r"\1", note)
