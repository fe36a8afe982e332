"""The plan's times are held to the real ones by benchmarks/plan.py."""

import json
import time
from contextlib import ExitStack

import numpy as np
import pytest

import fairray
from fairray.cluster.placement import Placement
from fairray.config.services import Cluster
from fairray.data.row_cache import Filling, RowCache, filled, no_progress
from fairray.experiments.executor import Executor
from fairray.experiments.planning.sampling import SamplingExecutor
from tests.support import sets, train_briefly, with_findings


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FAIRRAY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_few_rows_are_timed_and_the_clock_runs_as_for_all(make_job, cache, monkeypatch):
    def start(source, device):
        now[0] += 7

        def compute(items, keys):
            now[0] += 0.25 * len(items)
            return {"values": np.zeros((len(items), 1000), np.uint8)}

        return compute

    now, keys = [0.0], np.arange(100_000, dtype="uint64")
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    filling = Filling(RowCache.named("features", [b"tower"]), keys, keys, None, start)
    with ExitStack() as scratch:
        executor = SamplingExecutor(Executor(), scratch)
        rows = filled(filling, "", no_progress, lambda lacking: executor.fill(make_job(), lacking))
        assert rows.read(np.array([0, 99_999])).shape == (2, 1000)
    assert executor.clock() == 7 + 25_000 and now[0] < 20
    assert executor.cache_bytes == pytest.approx(10**8, rel=0.2)
    assert not list(cache.glob("features/*/*"))


@pytest.mark.slow
def test_a_plan_gives_the_disk_that_the_run_takes_and_leaves_no_stand_in_behind(
    command, job_file, make_job, cache, tmp_path, monkeypatch
):
    monkeypatch.setattr("fairray.experiments.planning.sampling.SAMPLES", (4, 128))
    settings = ("model.train_image=1", "comparison.folds=4", "comparison.seeds=3")
    plan = json.loads(command("check", job_file, "--plan", "--local", "--json", *sets(*settings)))
    assert (plan["rows"], plan["train"]["runs"], plan["study"]["runs"]) == (400, 1, 2 * 4 * 3 + 2)
    assert plan["study"]["phases"]["training"] > 20 * plan["train"]["phases"]["training"] > 0
    assert {path.parts[-3] for path in cache.glob("*/*/*.arrow")} == {"surveys"}
    train_briefly(make_job(*settings), tmp_path / "run")
    held = sum(kind["bytes"] for name, kind in fairray.list_cache()["kinds"].items() if name != "surveys")
    assert plan["cache"]["added_bytes"] == pytest.approx(held, rel=0.1)


@pytest.mark.slow
def test_a_plan_of_heads_is_printed_from_a_sample_of_the_rows(
    command, job_file, manifest, tmp_path, monkeypatch
):
    monkeypatch.setattr("fairray.experiments.planning.costs.SAMPLED_ROWS", 320)
    refit = ("fairness={attributes: [sex], method: refit, lambda: 1, epsilon: 1}", "train.epochs=0")
    shown = command("check", job_file, "--plan", "--local", *sets(*with_findings(manifest, tmp_path), *refit))
    assert all(word in shown for word in ("heads", "time in all", "for each worker", "on this machine"))
    assert "training" not in shown


def test_only_nodes_with_room_for_a_worker_are_named():
    head = {"node:10.0.0.1": 1, "node:__internal_head__": 1}
    nodes = [head, {"node:10.0.0.2": 1, "CPU": 2}, {"node:10.0.0.3": 1, "CPU": 2, "GPU": 1}]
    assert Placement(Cluster(device="cpu"), nodes).addresses == ["10.0.0.2", "10.0.0.3"]
    assert Placement(Cluster(device="cuda"), nodes).addresses == ["10.0.0.3"]
