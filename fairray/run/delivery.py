"""Completes a run's folder: results, the selected model, the report and the final status."""

from typing import Any

from fairray.model.trainable import TrainableModel
from fairray.report import write_run_report
from fairray.run.handover import hand_over
from fairray.run.results import write_results
from fairray.run.worker import Outcome, Plan
from fairray.training.checkpoints import Checkpoints


def deliver(plan: Plan, model: TrainableModel, outcome: Outcome, seconds: float, *, brief: bool) -> None:
    job, folder, progress = plan.job, plan.folder, outcome.progress
    metrics = write_results(job, folder, plan.dataset, outcome, 0 if brief else job.evaluation.resamples)
    threshold = next(iter(metrics.values()))["threshold"]
    summary = folder.summary()
    folder.update_summary(
        selected_epoch=progress.best_epoch,
        threshold=threshold,
        steps=progress.step,
        unconverged_steps=progress.unconverged_steps,
        seconds=summary.get("seconds", 0) + seconds,
        warnings=summary["warnings"] + _failures(outcome, metrics),
    )
    if not brief:
        if progress.best_epoch:
            model.encoder.load_trainable(Checkpoints(plan.checkpoints).load_epoch(progress.best_epoch))
        hand_over(plan, model, outcome, threshold)
        write_run_report(folder)
    folder.update_summary(status="stopped" if outcome.stopped else "finished")


def _failures(outcome: Outcome, metrics: dict[str, Any]) -> list[str]:
    """What could otherwise pass for fairness."""
    failures = []
    if any(figures["collapsed"] for figures in metrics.values()):
        failures.append("The model has collapsed: it does not tell rows apart, so a small gap means nothing.")
    if unconverged := outcome.progress.unconverged_steps:
        failures.append(f"The distance did not converge in {unconverged:,} steps; raise fairness.epsilon.")
    return failures
