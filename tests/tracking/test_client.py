import threading
import time
from functools import partialmethod
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import fairray
from fairray.tracking import client


def test_runs_are_found_beyond_the_first_page_of_experiments(tmp_path, monkeypatch, own_cache_and_records):
    kind = client.import_mlflow().MlflowClient
    monkeypatch.setattr(kind, "search_experiments", partialmethod(kind.search_experiments, max_results=2))
    store = client.open_client(own_cache_and_records)
    ids = [store.create_experiment(f"page {number}", str(tmp_path)) for number in range(5)]
    runs = {store.create_run(each, tags={"fairray.id": f"page {each}"}).info.run_id for each in ids}
    assert len(store.search_experiments()) == 2 and runs <= set(fairray.list_runs().id)
    for experiment in ids:
        store.delete_experiment(experiment)


class SlowToStore(BaseHTTPRequestHandler):
    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(1.5)
        self.send_response(200)
        self.end_headers()


def test_an_upload_outlasts_the_timeout_of_a_record(tmp_path, monkeypatch):
    mlflow = client.import_mlflow()
    from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository

    monkeypatch.setitem(client.SETTINGS, client.TIMEOUT, "1")
    monkeypatch.setenv(client.TIMEOUT, "1")
    (weights := tmp_path / "weights").write_bytes(b"0")
    with HTTPServer(("127.0.0.1", 0), SlowToStore) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        store = HttpArtifactRepository(
            f"http://127.0.0.1:{server.server_port}/api/2.0/mlflow-artifacts/artifacts"
        )
        with client.uploading():
            store.log_artifact(str(weights))
        with pytest.raises(mlflow.MlflowException, match="timeout"):
            store.log_artifact(str(weights))
        server.shutdown()
