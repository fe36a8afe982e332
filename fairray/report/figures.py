"""The plots of a run, a comparison and a search, by name. A page shows some, and an export saves all."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from fairray.config import Job
from fairray.config.arms import OWN_ARM
from fairray.evaluation.arms import GROUP_METRICS
from fairray.evaluation.predictions import Predictions, read_pooled, read_predictions
from fairray.evaluation.tasks import task_of
from fairray.evaluation.verdict import guards, rates_of
from fairray.evaluation.wording import listing, name_of
from fairray.report.plots import fitting, intervals, scores, search
from fairray.report.plots.drawing import AFTER, BEFORE, CANDIDATE, CONTROL, Look, Plot
from fairray.results import Audit, Comparison, RefitSummary, TrialRow
from fairray.storage.folder import RunFolder, by_seed

# With more rows than this, a plot with a row per group is longer than a page.
MOST_ROWS = 28
WITH_FLOORS = "with 95% intervals. The band reaches to the chance limit of equally served groups"
Plots = dict[str, Plot]


def plots_of_audit(audit: Audit, gap: str | None = None) -> Plots:
    """The first attribute is the judged one."""
    task, attribute = task_of(audit), next(iter(audit.attributes))
    gap = gap or task.gaps[0]
    rows = [(name, AFTER, metrics) for name, metrics in audit.attributes.items()]
    caption = f"The {name_of(gap)} by each attribute, {WITH_FLOORS}."
    plots = {"gaps": Plot(caption, intervals.gaps_and_floors, rows, gap)}
    if audit.findings and len(audit.findings) <= MOST_ROWS:
        rows = [(name, AFTER, finding.attributes[attribute]) for name, finding in audit.findings.items()]
        caption = f"Each finding's {name_of(gap)} by {attribute}, {WITH_FLOORS}."
        plots["gaps of findings"] = Plot(caption, intervals.gaps_and_floors, rows, gap)
    for name, metrics in audit.attributes.items():
        if 0 < len(metrics.groups) <= MOST_ROWS:
            caption = f"Performance by {name}, with 95% intervals."
            plots[f"groups by {name}"] = Plot(
                caption, intervals.by_group, {AFTER: metrics.groups}, task.table_metrics[:3]
            )
    return plots


def plots_of_verdict(comparison: Comparison, candidate: str = OWN_ARM) -> Plots:
    """The plots that need no predictions. `candidate` names the job's own among arms."""
    attribute, gap, task, plots = comparison.attribute, comparison.gap, task_of(comparison), {}
    overall, per_group = guards(task, gap)
    if comparison.arms:
        caption = (
            "Each arm's change from the control. In each panel, the 95% intervals hold for all arms at once."
        )
        plots["arms"] = Plot(caption, intervals.changes_by_arm, comparison, candidate, overall)
    rows = [("Control", CONTROL, comparison.control), ("Candidate", CANDIDATE, comparison.candidate)]
    caption = f"The {name_of(gap)} by {attribute}, {WITH_FLOORS}." + " Ticks are single seeds." * (
        comparison.candidate.runs > 1
    )
    plots["gaps"] = Plot(caption, intervals.gaps_and_floors, rows, "gap")
    caption = f"Changes from the control to the candidate, overall and by {attribute}, with 95% intervals."
    of_groups = rates_of(comparison)[:2] * (len(comparison.counts) <= MOST_ROWS)
    plots["changes"] = Plot(caption, intervals.changes, comparison, overall, of_groups)
    metrics = list(
        dict.fromkeys([*per_group, *(name for name in task.group_metrics if name in GROUP_METRICS)])
    )
    for contrast in (comparison, *(comparison.other_attributes or ())):
        if 0 < len(contrast.counts) <= MOST_ROWS:
            groups = {CONTROL: contrast.control.groups, CANDIDATE: contrast.candidate.groups}
            caption = f"Performance by {contrast.attribute}, with 95% intervals."
            plots[f"groups by {contrast.attribute}"] = Plot(caption, intervals.by_group, groups, metrics)
    return plots


def plots_of_run(folder: RunFolder, audit: Audit) -> Plots:
    job, split = folder.job(), str(audit.split)
    models = {AFTER: [read_predictions(folder, split)]}
    if audit.classes and job.learns:
        models = {BEFORE: [read_predictions(folder, split, "initial_score")], **models}
    plots = plots_of_audit(audit, job.comparison.gap) | _of_scores(models, list(audit.attributes))
    return plots | _of_fitting({AFTER: [folder]})


def plots_of_comparison(
    comparison: Comparison, control: Sequence[RunFolder], candidate: Sequence[RunFolder], name: str = OWN_ARM
) -> Plots:
    arms = {CONTROL: control, CANDIDATE: candidate}
    models = {
        look: [read_pooled(folds, comparison.split) for folds in by_seed(runs).values()]
        for look, runs in arms.items()
    }
    attributes = (contrast.attribute for contrast in (comparison, *(comparison.other_attributes or ())))
    stored = [attribute for attribute in attributes if attribute in models[CONTROL][0].attributes]
    return plots_of_verdict(comparison, name) | _of_scores(models, stored) | _of_fitting(arms)


def plots_of_search(job: Job, trials: list[TrialRow]) -> Plots:
    accuracy, gap = task_of(job).headline, str(job.comparison.gap)
    caption = f"Each trial's {name_of(accuracy)} against its {name_of(gap)}, on validation."
    plots = {"pareto": Plot(caption, search.trade_off, trials, accuracy, gap, job.comparison.margin)}
    if search.mapped_trials(trials, accuracy):
        plots["map"] = Plot(
            "The trials by lambda and epsilon.", search.lambda_by_epsilon, trials, accuracy, gap
        )
    return plots


def searched_refits(runs: Sequence[RunFolder]) -> dict[str, list[RefitSummary]]:
    """For each finding, the refits that tried any strength."""
    by_finding = defaultdict(list)
    for run in runs:
        for finding, refit in run.summary().each_refit.items():
            if len(refit.path) > 1:
                by_finding[finding].append(refit)
    return by_finding


def _of_scores(models: Mapping[Look, list[Predictions]], attributes: list[str]) -> Plots:
    """The first attribute is the judged one. Scores of several findings do not go on one axis."""
    *_, seeds = models.values()
    first, task, most = seeds[0], seeds[0].task, scores.MOST_GROUPS
    several, plots = len(task.judged) > 1, {}
    for attribute in (name for name in attributes if first.attributes[name].names):
        groups = len(first.attributes[attribute].names)
        by = f"by {attribute}" + f" (the {most} largest of {groups} groups)" * (groups > most)
        if task.classes:
            over = ["seeds"] * (len(seeds) > 1) + ["folds"] * (first.fold_count > 1)
            over += ["classes"] * task.scores_each_class + ["judged findings"] * several
            caption = f"ROC curves {by}{f', averaged over the {listing(over)}' if over else ''}."
            caption += " The marker is the threshold in use." * (
                first.judged[0].task.has_threshold and not several
            )
            plots[f"ROC by {attribute}"] = Plot(caption, scores.roc_curves, models, attribute)
        if task.classes and (attribute == attributes[0] or not several):
            for finding in task.judged_names[:most]:
                alone = {look: [run.findings[finding] for run in runs] for look, runs in models.items()}
                which = f"of {finding} " * several
                caption = (
                    f"Calibration {which}{by}, in ten bins of equal width. Larger markers hold more rows, "
                    "and hollow ones fewer than ten."
                )
                name = f"calibration {which}by {attribute}"
                plots[name] = Plot(caption, scores.calibration_curves, alone, attribute)
        if attribute == attributes[0] and not several:
            firsts = {look: runs[0].each_fold()[0].judged[0] for look, runs in models.items()}
            which = ", for each arm's first run" * (len(seeds) * first.fold_count > 1)
            plots["scores"] = Plot(f"Scores {by}{which}.", scores.distributions, firsts, attribute)
    return plots


def _of_fitting(arms: Mapping[Look, Sequence[RunFolder]]) -> Plots:
    """The last arm is the one whose refits are drawn."""
    *_, runs = arms.values()
    gap, plots = name_of(str((job := runs[0].job()).comparison.gap)), {}
    for finding, refits in searched_refits(runs).items():
        which = f" of {finding}" * bool(finding)
        caption = f"The refit{which}: each strength's {gap} and its cost, on cross-fitted scores."
        plots[f"trade-off{which}"] = Plot(caption, fitting.trade_off, job, refits)
    if trained := [(look, run) for look, folders in arms.items() for run in folders if run.summary().steps]:
        caption = "The course of training, with a line for each run."
        plots["training"] = Plot(caption, fitting.training, job, trained)
    return plots
