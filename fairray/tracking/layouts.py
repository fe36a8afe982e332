"""A record's hundreds of keys, as the few figures that matter or as a long table."""

import json
from ast import literal_eval
from collections.abc import Iterator, Mapping
from typing import Any

from fairray.tracking.keys import safe_name

Row = Mapping[str, Any]
BRIEF_COLUMNS = (
    *("id", "name", "kind", "status", "started", "parent", "folder", "method", "lambda"),
    *("verdict", "failure", "seeds", "comparisons", "judged_on", "attribute", "gap_name", "metric_name"),
    *(
        f"{figure}{part}"
        for figure in ("gap", "metric")
        for part in ("", "_low", "_high", "_control", "_change", "_change_low", "_change_high")
    ),
    "gap_floor",
)
LONG_COLUMNS = ("id", "name", "key", "value", "low", "high")
# MLflow sorts charts and columns by name, and no other metric's comes before this.
BRIEF = "brief"
VIEW_TAG = f"mlflow.sharedViewState.{BRIEF}"
LEADING = (
    *("collapsed", "gap", "gap_floor", "gap_change", "gap_change_low", "gap_change_high"),
    *("auc", "auc_change", "worst_auc", "sensitivity", "specificity"),
)


def brief(row: Row) -> dict[str, Any]:
    """The job's own gap and headline metric, on the last split that was opened; None where there is none."""
    found = {key: row.get(key) for key in BRIEF_COLUMNS}
    attribute, gap = row.get("comparison.attribute", ""), row.get("comparison.gap")
    # Of several, the figures here are the first one's.
    attribute = literal_eval(attribute)[0] if attribute.startswith(("['", '["')) else attribute
    found |= {"method": row.get("fairness.method"), "attribute": attribute or None, "gap_name": gap}
    # A search's lambda is only its starting value, so it is left out.
    stated = row.get("fairness.lambda") if row.get("kind") != "search" else None
    found |= {"lambda": stated and float(stated), "failure": row.get("failure") or None}
    place = _place(row)
    # The figures of an unfinished run are left from an earlier command on its folder.
    if not place or row["status"] not in ("finished", "stopped"):
        return found | {"verdict": None, "failure": None}
    compared = place.startswith("comparison")
    own = f"{place}/candidate" if compared else place
    metric = "recall" if f"{own}/recall" in row and f"{own}/auc" not in row else "auc"
    found |= {"judged_on": _judged_on(row, place), "metric_name": metric}
    found |= {"seeds": row.get(f"{own}/runs"), "comparisons": row.get(f"{place}/comparisons")}
    keys = {"gap": "gap" if compared else f"{safe_name(attribute)}/{gap}", "metric": metric}
    for figure, key in keys.items():
        found[f"{figure}_control"] = row.get(f"{place}/control/{key}") if compared else None
        for end in ("", "_low", "_high"):
            found[f"{figure}{end}"] = row.get(f"{own}/{key}{end}")
            found[f"{figure}_change{end}"] = row.get(f"{place}/change/{key}{end}") if compared else None
    return found | {"gap_floor": row.get(f"{own}/{keys['gap']}_floor/mean")}


def leading(row: Row) -> tuple[dict[str, float], str]:
    """The metrics that runs are compared by, under the same names in every kind of run; and what they are."""
    found, place = brief(row), _place(row)
    if not (place and found["judged_on"]):
        return {}, ""
    own, metric = f"{place}/candidate" if place.startswith("comparison") else place, found["metric_name"]
    by_group = own if own != place else f"{own}/{safe_name(found['attribute'])}"
    found |= {metric: found["metric"], f"{metric}_change": found["metric_change"]}
    found |= {f"worst_{metric}": row.get(f"{by_group}/worst_{metric}")}
    found |= {name: row.get(f"{own}/{name}") for name in ("sensitivity", "specificity", "collapsed")}
    names = (name.replace("auc", metric) for name in LEADING)
    metrics = {f"{BRIEF}/{name}": found[name] for name in names if found[name] is not None}
    return metrics, f"{found['gap_name']} by {found['attribute']}, on {found['judged_on']}"


def runs_view() -> str:
    """The columns of MLflow's table of runs, which by itself shows no figure."""
    columns = [
        "attributes.`User`",
        *(f"tags.`fairray.{name}`" for name in ("verdict", "failure", "brief")),
        *(f"metrics.`{BRIEF}/{name}`" for name in LEADING),
        "params.`fairness.lambda`",
    ]
    state = {
        "selectedColumns": columns,
        "columnOrder": columns,
        "columnWidths": dict.fromkeys(columns[1:], 170),
    }
    return json.dumps({"name": "Main figures", "createdAt": 0, "state": json.dumps(state)})


def _place(row: Row) -> str | None:
    places = ("comparison/test", "comparison/validation", "test", "validation")
    return next((place for place in places if f"{place}/count" in row), None)


def _judged_on(row: Row, place: str) -> str:
    if (folds := row.get(f"{place}/folds", 1)) > 1:
        return f"{folds:g} folds"
    # Such a run's `test` is one of the folds, and not the job's test split.
    in_a_fold = is_set(row, "data.inner_hold_out") or (
        is_set(row, "data.hold_out") and is_set(row, "comparison.folds")
    )
    return "one fold" if place == "test" and in_a_fold else place.rpartition("/")[2]


def is_set(row: Row, key: str) -> bool:
    """Whether a job's key has a value. MLflow holds an unset one as the text `None`."""
    return row.get(key, "None") != "None"


def long(row: Row) -> Iterator[dict[str, Any]]:
    """A line for each key, with its interval beside it."""
    for key, value in row.items():
        stem, _, end = key.rpartition("_")
        if key not in ("id", "name") and not (end in ("low", "high") and stem in row):
            cells = row["id"], row["name"], key, value, row.get(f"{key}_low"), row.get(f"{key}_high")
            yield dict(zip(LONG_COLUMNS, cells, strict=True))
