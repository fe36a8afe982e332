"""What Ray adds to each trial: Ray Train as it comes, and as fairray sets it up.

    python -m benchmarks.trial_overhead

Both run one worker that imports torch and returns, taking turns on one cluster.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from fairray.cluster.connection import local_cluster
from fairray.cluster.environment import environment
from fairray.cluster.placement import Placement
from fairray.config.services import Cluster
from fairray.storage.folder import RunFolder

ROUNDS = 3
RAY_DEFAULTS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "2",
    "RAY_TRAIN_METRICS_ENABLED": "1",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "1",
}


def seconds(function: Callable[[], object]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def as_it_comes(scratch: Path) -> None:
    import ray.train.torch

    storage = ray.train.RunConfig(storage_path=tempfile.mkdtemp(dir=scratch))
    with environment(RAY_DEFAULTS):
        ray.train.torch.TorchTrainer(lambda: None, run_config=storage).fit()


def as_fairray_runs_it(scratch: Path) -> None:
    import ray

    from fairray.cluster.ray_train import run_workers

    placement = Placement(Cluster(device="cpu"), [ray.cluster_resources()])
    run_workers(lambda: None, placement, RunFolder(scratch), lambda: None)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, local_cluster(Path(scratch, "ray.log")):
        import ray.train.torch  # noqa: F401 (a search imports it once, so it is kept out of the timing)

        ways = (as_it_comes, as_fairray_runs_it)
        rounds = [[seconds(lambda way=way: way(Path(scratch))) for way in ways] for _ in range(ROUNDS)]
    default, ours = map(statistics.median, zip(*rounds, strict=True))
    imports = {
        module: seconds(
            lambda module=module: subprocess.run([sys.executable, "-c", f"import {module}"], check=True)
        )
        for module in ("ray.train", "torch", "torch._dynamo", "open_clip")
    }
    figures = {"default_seconds": default, "fairray_seconds": ours, "ratio": default / ours}
    print(json.dumps(figures | {"import_seconds": imports}, indent=2))


if __name__ == "__main__":
    main()
