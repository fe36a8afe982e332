import pytest

from fairray.cluster.placement import Placement
from fairray.config.services import Cluster

HEAD = {"CPU": 0}
A100 = {"CPU": 32, "GPU": 4, "accelerator_type:A100": 1}
T4 = {"CPU": 8, "GPU": 1, "accelerator_type:T4": 1}


@pytest.mark.parametrize(
    ("settings", "nodes", "on_gpus", "capacity", "cores"),
    [
        ({"workers": 2}, [{"CPU": 8}], False, 8, 4),
        ({"workers": 3}, [HEAD, {"CPU": 6}, {"CPU": 2}], False, 8, 2),
        ({"workers": 4, "min_workers": 1}, [HEAD, {"CPU": 1}, {"CPU": 1}], False, 2, 1),
        ({"workers": 2, "cores": 3}, [{"CPU": 4}, {"CPU": 2}], False, 1, 3),
        ({"workers": 2}, [HEAD, A100, T4], True, 5, 8),
        ({"accelerator": "T4"}, [A100, T4], True, 1, 8),
        ({"accelerator": "H100"}, [A100, T4], True, 0, 1),
        ({"device": "cpu"}, [A100], False, 32, 32),
        ({"device": "cuda"}, [HEAD], True, 0, 1),
    ],
)
def test_workers_are_fitted_node_by_node(settings, nodes, on_gpus, capacity, cores):
    placement = Placement(Cluster(**settings), nodes)
    assert (placement.on_gpus, placement.capacity, placement.cores) == (on_gpus, capacity, cores)


def test_concurrent_trials_share_the_cores():
    assert Placement(Cluster(workers=2), [{"CPU": 16}], share=1 / 4).cores == 2


def test_a_shortage_names_the_key_and_what_a_worker_needs():
    assert Placement(Cluster(workers=8, min_workers=4), [A100]).shortage("it") is None
    assert Placement(Cluster(workers=8, min_workers=5, accelerator="A100"), [A100, T4]).shortage("it") == (
        "cluster.min_workers is 5, but it has room for 4, each with one A100 and a core"
    )
