"""Where a run's workers live. The base class is `--local`: one worker, in this process."""

from typing import TYPE_CHECKING

from fairray.config import Job
from fairray.errors import UserError

if TYPE_CHECKING:
    import torch

    from fairray.run.worker import Outcome, Plan


class Launcher:
    def check(self, job: Job) -> None:
        """Refuse a job that can never fit."""

    def device(self, job: Job) -> "torch.device":
        import torch

        if job.cluster.device == "cuda" and not torch.cuda.is_available():
            raise UserError("cluster.device is cuda, but torch sees no GPU here; set it to cpu or auto")
        return torch.device("cuda" if job.cluster.device != "cpu" and torch.cuda.is_available() else "cpu")

    def launch(self, plan: "Plan") -> "Outcome":
        from fairray.run.worker import work

        return work(plan, self.device(plan.job))
