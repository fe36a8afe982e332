"""Makes a model folder an MLflow pyfunc model, with no pickled code, and registers it on request."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from fairray.config import without_password
from fairray.errors import RunError, UserError
from fairray.storage.folder import SEEN_IMAGES_FILE, SEEN_SKETCHES_FILE
from fairray.storage.working_copy import for_reading
from fairray.tracking.client import existing_store, import_mlflow, open_client, reason_for, uploading
from fairray.tracking.mirror import recorded_at
from fairray.tracking.queries import sync_run

if TYPE_CHECKING:
    from fairray.serving.classifier import Classifier

DESCRIPTION_FILE = "MLmodel"


def describe_for_mlflow(folder: Path, columns: list[str], *, by_group: bool = False) -> None:
    """Does nothing where MLflow is not installed."""
    try:
        mlflow = import_mlflow()
    except ImportError:
        return
    column, schema = mlflow.types.ColSpec, mlflow.types.Schema
    types = {"prediction": "string", "unfamiliar": "boolean"}
    outputs = [column(types.get(name, "double"), name) for name in columns]
    inputs = [column("binary", "image"), *[column("string", "group")] * by_group]
    signature = mlflow.models.ModelSignature(schema(inputs), schema(outputs))
    model = mlflow.models.Model(signature=signature)
    # Stored models name this module: it must keep its name, and `_load_pyfunc`.
    mlflow.pyfunc.add_to_model(model, loader_module="fairray.tracking.models")
    model.save(folder / DESCRIPTION_FILE)


def register(run: str | Path, name: str, uri: str | None = None) -> str:
    """Copy a run's or a study's model into its MLflow record, and register it as `models:/NAME/VERSION`."""
    folder = for_reading(run).handed_over()
    if not (folder.finished and (folder.model_folder / DESCRIPTION_FILE).is_file()):
        raise UserError(f"{run} has no model to register; give a finished run or study that has a label")
    recorded, mlflow = recorded_at(folder), import_mlflow()
    store = existing_store(uri, recorded.get("uri"))
    if recorded.get("uri") == without_password(store):
        run_id = recorded["run_id"]
    else:
        sync_run(run, store)
        run_id = recorded_at(for_reading(run).handed_over())["run_id"]
    try:
        client = open_client(store)
        source = f"{client.get_run(run_id).info.artifact_uri}/model"
        with suppress(mlflow.MlflowException):
            # It may exist already; any other cause shows in the next line.
            client.create_registered_model(name)
        client.get_registered_model(name)
        with uploading():
            for file in folder.model_folder.iterdir():
                if file.name not in (SEEN_IMAGES_FILE, SEEN_SKETCHES_FILE):
                    client.log_artifact(run_id, str(file), "model")
        return f"models:/{name}/{client.create_model_version(name, source, run_id).version}"
    except mlflow.MlflowException as error:
        kind = UserError if error.error_code == "INVALID_PARAMETER_VALUE" else RunError
        raise kind(f"cannot register {name!r} at {without_password(store)}: {reason_for(error)}") from None


class _Served:
    def __init__(self, classifier: "Classifier") -> None:
        self._classifier = classifier

    def predict(self, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        from fairray.data.images.picture import BadImage

        pictures = []
        for row, content in enumerate(model_input["image"]):
            try:
                pictures.append(self._classifier.decode(bytes(content)))
            except BadImage as error:
                raise import_mlflow().MlflowException.invalid_parameter_value(f"row {row}: {error}") from None
        groups = model_input["group"].tolist() if self._classifier.attribute else None
        try:
            return self._classifier.predict(pictures, groups)
        except UserError as error:
            raise import_mlflow().MlflowException.invalid_parameter_value(str(error)) from None


def _load_pyfunc(path: str) -> _Served:
    from fairray.serving.classifier import load_model

    return _Served(load_model(path))
