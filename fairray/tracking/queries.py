"""Reads runs back from MLflow, and sends it what it missed."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from filelock import Timeout

from fairray.config import without_password
from fairray.errors import RunError, UserError
from fairray.storage.working_copy import for_reading, for_writing
from fairray.tracking import layouts
from fairray.tracking.client import existing_store, import_mlflow, open_client, reason_for, resolve_uri
from fairray.tracking.keys import description_in
from fairray.tracking.mirror import Mirror, recorded_at

COLUMNS = ("id", "name", "kind", "status", "started", "parent")


def list_runs(
    uri: str | None = None,
    *,
    experiment: str | None = None,
    where: str = "",
    sort: str | None = None,
    descending: bool = False,
    limit: int | None = None,
    layout: Literal["wide", "brief", "long"] = "wide",
) -> pd.DataFrame:
    """A row for each run, newest first, with a column for each parameter, tag and metric.

    `where` is an MLflow filter, such as "metrics.`validation/auc` > 0.7"; `sort` is any column.
    The `brief` layout has only the verdict and the main figures; the `long` one has a row for each value.
    """
    if layout not in ("wide", "brief", "long"):
        raise UserError(f"there is no layout {layout!r}; choose wide, brief or long")
    with _reading(uri) as client:
        table = pd.DataFrame([_row(run) for run in _search(client, experiment, where)])
    table = _sorted(table, sort, descending)[:limit].reset_index(drop=True)
    if layout == "brief":
        return pd.DataFrame(map(layouts.brief, rows_of(table)), columns=list(layouts.BRIEF_COLUMNS))
    if layout == "long":
        lines = (line for row in rows_of(table) for line in layouts.long(row))
        return pd.DataFrame(lines, columns=list(layouts.LONG_COLUMNS))
    return table


def rows_of(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Each run, with only the keys that it has."""
    return [row.dropna().to_dict() for _, row in table.iterrows()]


def _sorted(table: pd.DataFrame, sort: str | None, descending: bool) -> pd.DataFrame:
    if table.empty:
        return pd.DataFrame(columns=list(COLUMNS))
    table = table[[*COLUMNS, *sorted(set(table.columns) - set(COLUMNS))]]
    if sort:
        if sort not in table:
            raise UserError(
                f"no run has a column {sort!r} to sort by; `fairray runs show --all` lists a run's columns"
            )
        table = table.sort_values(sort, ascending=not descending, key=_as_numbers_if_possible, kind="stable")
    return table


def show_run(run: str, uri: str | None = None) -> dict[str, Any]:
    """One run, by its folder, its name, or the start of its id."""
    recorded = recorded_at(for_reading(run))
    wanted = recorded.get("run_id", run)
    # The folder names its store, but without a password.
    if not uri and recorded.get("uri") != without_password(resolve_uri(None)):
        uri = recorded.get("uri")
    with _reading(uri) as client:
        rows = [_row(found) for found in _search(client, None, "")]
        matches = [row for row in rows if row["name"] == wanted] or [
            row for row in rows if row["id"].startswith(wanted)
        ]
        if len(matches) != 1:
            raise UserError(f"{len(matches)} runs match {run!r}; give an id from `fairray runs list`")
        row = matches[0]
        children = [other["id"] for other in rows if other["parent"] == row["id"]]
        return row | {
            "description": description_in(client.get_run(row["id"]).data.tags),
            "children": children,
            "artifacts": [file.path for file in client.list_artifacts(row["id"])],
        }


def sync_run(folder: str | Path, uri: str | None = None) -> str:
    """Send MLflow what it lacks of a run, a study or a search. Returns the MLflow run's id."""
    with for_writing(folder) as root:
        if not root.summary():
            raise UserError(f"{root} is not a fairray folder; give the one that train, tune or study wrote")
        settings = root.job().tracking
        store = resolve_uri(uri or settings.uri, recorded_at(root).get("uri"))
        try:
            with root.lock():
                # Nobody holds the lock, so whatever says that it is running was killed.
                root.close_abandoned()
                Mirror(root, store, settings.experiment).sync()
        except Timeout:
            raise UserError(f"a command is still writing to {root}, and sends its records itself") from None
        except import_mlflow().MlflowException as error:
            where = without_password(store)
            raise RunError(f"cannot write to MLflow at {where}: {reason_for(error)}") from None
        return recorded_at(root)["run_id"]


@contextmanager
def _reading(uri: str | None) -> Iterator[Any]:
    store = existing_store(uri)
    try:
        yield open_client(store)
    except import_mlflow().MlflowException as error:
        raise UserError(f"MLflow at {without_password(store)}: {reason_for(error)}") from None


def _search(client: Any, experiment: str | None, where: str) -> Iterator[Any]:
    experiments = _pages(client.search_experiments)
    ids = [found.experiment_id for found in experiments if experiment in (None, found.name)]
    if experiment and not ids:
        raise UserError(f"there is no experiment called {experiment!r}")
    if ids:
        yield from (run for run in _pages(client.search_runs, ids, where) if "fairray.id" in run.data.tags)


def _pages(search: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    """The results on every page of a search."""
    yield from (page := search(*arguments))
    while page.token:
        yield from (page := search(*arguments, page_token=page.token))


def _row(run: Any) -> dict[str, Any]:
    tags = {
        key.removeprefix("fairray."): value for key, value in run.data.tags.items() if key != "fairray.id"
    }
    return {
        "id": run.info.run_id,
        "name": run.info.run_name,
        "kind": None,
        "status": run.info.status.lower(),
        "started": pd.Timestamp(run.info.start_time, unit="ms", tz="UTC").isoformat(timespec="seconds"),
        "parent": tags.get("mlflow.parentRunId"),
        "user": tags.get("mlflow.user"),
        **{key: value for key, value in tags.items() if not key.startswith("mlflow.")},
        **run.data.params,
        **{key: value for key, value in run.data.metrics.items() if not math.isnan(value)},
    }


def _as_numbers_if_possible(column: pd.Series) -> pd.Series:
    numbers = pd.to_numeric(column, errors="coerce")
    return numbers if numbers.count() == column.count() else column
