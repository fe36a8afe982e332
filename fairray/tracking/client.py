"""Finds and opens the tracking store."""

import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from fairray.config import without_password
from fairray.config.environment import local_runs_folder
from fairray.errors import UserError
from fairray.storage.files import damaged

SQLITE = "sqlite:///"
TIMEOUT, UPLOAD_SECONDS = "MLFLOW_HTTP_REQUEST_TIMEOUT", 3600
# MLflow's own retries block for minutes; the mirror tries again by itself.
SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    TIMEOUT: "15",
}


def resolve_uri(uri: str | None, earlier: str | None = None) -> str:
    """`uri`, else MLFLOW_TRACKING_URI, else where the run was recorded `earlier`, else SQLite in ./runs."""
    uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or earlier
    uri = uri or f"{SQLITE}{local_runs_folder()}/mlflow.db"
    return f"{SQLITE}{path}" if (path := database_file(uri)) else uri


def database_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(SQLITE)).absolute() if uri.startswith(SQLITE) else None


def existing_store(uri: str | None, earlier: str | None = None) -> str:
    """As `resolve_uri`, for a command that must not create a store."""
    store = resolve_uri(uri, earlier)
    if (path := database_file(store)) and not path.exists():
        raise UserError(f"there are no records in {path}; run this where you trained, or give --uri")
    return store


def artifact_root(uri: str) -> str | None:
    """Artifacts go beside a SQLite file, and not into ./mlruns. A server decides for itself."""
    return (path.parent / "mlflow-artifacts").as_uri() if (path := database_file(uri)) else None


def reason_for(error: Exception) -> str:
    """One line, with no password."""
    return without_password(" ".join(str(error).split()))[:300]


def import_mlflow() -> Any:
    for name, value in SETTINGS.items():
        os.environ.setdefault(name, value)
    import mlflow

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    # It logs a traceback for each failed write, which it raises too.
    logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)
    return mlflow


@contextmanager
def uploading() -> Iterator[None]:
    """Lengthen MLflow's timeout while a model's weights are sent, unless the user has set one."""
    before = os.environ[TIMEOUT]
    os.environ[TIMEOUT] = str(UPLOAD_SECONDS) if before == SETTINGS[TIMEOUT] else before
    try:
        yield
    finally:
        os.environ[TIMEOUT] = before


def _refuse_damaged(database: Path) -> None:
    """MLflow would try again for minutes. Other faults, such as a lock or no table yet, are left to it."""
    try:
        with closing(sqlite3.connect(database)) as connection:
            connection.execute("SELECT * FROM alembic_version").fetchall()
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise damaged(database, "move it away, and run `fairray runs sync DIR` for each run") from None


def open_client(uri: str) -> Any:
    mlflow = import_mlflow()
    if path := database_file(uri):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Processes that create the schema at the same time crash.
        with FileLock(path.with_name(f".{path.name}.lock")):
            _refuse_damaged(path)
            return mlflow.MlflowClient(uri)
    return mlflow.MlflowClient(uri)
