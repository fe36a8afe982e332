import base64
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import requests

import fairray
from fairray.tracking.client import import_mlflow
from tests.support import in_background, predictions, wait_until


def test_weights_reach_mlflow_only_on_request_and_load_as_a_pyfunc(run, manifest, strangers, command):
    assert "model" not in fairray.show_run(str(run.path))["artifacts"]
    assert command("register", run.path, "scans") == "models:/scans/1\n"
    assert fairray.register(run.path, "scans") == "models:/scans/2"
    assert "cannot register" in command("register", run.path, "a/b", status=2)
    assert "no model to register" in command("register", run.path.parent, "scans", status=2)

    model, judged = import_mlflow().pyfunc.load_model("models:/scans/1"), predictions(run)[:3]
    assert model.metadata.signature.outputs.input_names() == ["score", "prediction", "unfamiliar"]
    images = pd.DataFrame({"image": [(manifest.parent / name).read_bytes() for name in judged.image]})
    np.testing.assert_allclose(model.predict(images).score, judged.score, atol=1e-5)
    answer = model.predict(pd.DataFrame({"image": [file.read_bytes() for file in strangers]}))
    assert answer.unfamiliar.all() and set(answer.prediction) == {"(unfamiliar)"}


@pytest.mark.slow
def test_mlflow_models_serve_answers_with_the_runs_scores(run, manifest, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve = ["mlflow", "models", "serve", "-m", run.model_folder, "--env-manager", "local", "--port", port]
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def is_up():
        with suppress(requests.ConnectionError):
            return requests.get(f"http://127.0.0.1:{port}/ping").ok

    def ask(*contents):
        records = [{"image": base64.b64encode(content).decode()} for content in contents]
        return requests.post(f"http://127.0.0.1:{port}/invocations", json={"dataframe_records": records})

    judged = predictions(run)
    with in_background(serve, tmp_path / "log", env=os.environ | path) as server:
        wait_until(is_up, server)
        answer = ask(*((manifest.parent / name).read_bytes() for name in judged.image)).json()
        refusal = ask(b"not an image")
    np.testing.assert_allclose([row["score"] for row in answer["predictions"]], judged.score, atol=1e-5)
    assert refusal.status_code == 400 and "row 0" in refusal.text
