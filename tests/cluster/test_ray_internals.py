"""Each fails when Ray renames or stops using what fairray/cluster/ray_internals.py relies on."""

import inspect

import ray
import ray.train
from ray._private import ray_constants, services
from ray._private.accelerators import NvidiaGPUAcceleratorManager
from ray.train.v2._internal.exceptions import UserExceptionWithTraceback, WorkerHealthCheckFailedError
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from fairray.cluster import ray_internals
from tests.cluster.test_submission import server_of_version


def test_the_switch_for_loopback_is_still_read_and_the_folder_still_taken():
    assert isinstance(ray_constants.ENABLE_RAY_CLUSTER, bool)
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(services)
    assert '"_temp_dir"' in inspect.getsource(ray.init)


def test_the_gpus_kind_is_named_as_ray_names_it(monkeypatch):
    monkeypatch.setattr(NvidiaGPUAcceleratorManager, "get_current_node_accelerator_type", lambda: "T4")
    assert ray_internals.gpu_kind() == "T4"


def test_the_lean_trainer_lacks_just_two_callbacks(tmp_path):
    options = {"run_config": ray.train.RunConfig(name="run", storage_path=str(tmp_path))}
    whole, lean = (
        {type(callback).__name__ for callback in make(lambda: None, **options)._create_default_callbacks()}
        for make in (DataParallelTrainer, ray_internals.lean_trainer)
    )
    assert whole - lean == {"DatasetsCallback", "PlacementGroupCleanerCallback"}
    assert not ray.is_initialized()


def test_a_workers_own_error_is_told_from_its_death():
    raised = ValueError("bad row")
    failures = {0: UserExceptionWithTraceback(raised, ""), 1: WorkerHealthCheckFailedError("gone", OSError())}
    assert ray_internals.worker_failures(ray.train.WorkerGroupError("failed", failures)) == {
        0: raised,
        1: None,
    }


def test_the_jobs_client_learns_the_servers_version(monkeypatch):
    """That it gives up on a silent server is in test_submission.py."""
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 64)
    with server_of_version("2.40.0") as address:
        assert ray_internals.jobs_client(address, 5, 5, 5)[1] == "2.40.0"
