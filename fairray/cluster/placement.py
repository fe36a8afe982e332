"""How many workers of a job fit on a cluster's nodes, and what each one gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fairray.config.services import Cluster

Node = Mapping[str, float]


@dataclass(frozen=True)
class Placement:
    """`nodes` are Ray's resources of each; `share` is the part of the cores that this run may take."""

    cluster: Cluster
    nodes: Sequence[Node]
    share: float = 1.0

    @property
    def on_gpus(self) -> bool:
        if self.cluster.device != "auto":
            return self.cluster.device == "cuda"
        return bool(self.cluster.accelerator) or any(node.get("GPU") for node in self.nodes)

    @property
    def device(self) -> str:
        return "cuda" if self.on_gpus else "cpu"

    def on_cpus(self) -> "Placement":
        """For work that needs no GPU."""
        return replace(self, cluster=self.cluster.model_copy(update={"device": "cpu", "accelerator": None}))

    def of_single_workers(self, at_once: int) -> "Placement":
        """For one of so many workers that each work alone."""
        cluster = self.cluster.model_copy(update={"workers": 1, "min_workers": None})
        return replace(self, cluster=cluster, share=self.share / at_once)

    @property
    def capacity(self) -> int:
        return self._fitting(self.cluster.cores or 1)

    @property
    def cores(self) -> int:
        """As many as leave room for the other workers; on GPUs, for a worker on every GPU."""
        if self.cluster.cores:
            return self.cluster.cores
        wanted = (
            self.capacity if self.on_gpus else min(self.capacity, round(self.cluster.workers / self.share))
        )
        most = int(max((node.get("CPU", 0) for node in self.nodes), default=0))
        return next((cores for cores in range(most, 1, -1) if self._fitting(cores) >= max(wanted, 1)), 1)

    @property
    def addresses(self) -> list[str]:
        """Of the nodes that have room for a worker. Ray lists a node's address among its resources."""
        names = (name for node in self.nodes if replace(self, nodes=[node]).capacity for name in node)
        return sorted(name[5:] for name in names if name.startswith("node:") and "__" not in name)

    def shortage(self, place: str) -> str | None:
        if self.capacity >= self.cluster.fewest_workers:
            return None
        key = "min_workers" if self.cluster.min_workers else "workers"
        cores = f"{self.cluster.cores} cores" if (self.cluster.cores or 1) > 1 else "a core"
        gpu = f"one {self.cluster.accelerator or 'GPU'} and " * self.on_gpus
        return (
            f"cluster.{key} is {self.cluster.fewest_workers}, but {place} has room for {self.capacity}, "
            f"each with {gpu}{cores}"
        )

    def _fitting(self, cores: int) -> int:
        kind = self.cluster.accelerator
        return sum(
            int(min(node.get("CPU", 0) // cores, node.get("GPU", 0) if self.on_gpus else float("inf")))
            for node in self.nodes
            if not kind or f"accelerator_type:{kind}" in node
        )
