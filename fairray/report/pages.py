"""What each page shows: the reports on a run, a comparison, arms, a search and a monitoring."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fairray.config import Job, job_differences
from fairray.config.arms import OWN_ARM
from fairray.evaluation.failure import run_failure
from fairray.report import figures
from fairray.report.page import write_page
from fairray.report.tables.monitoring import monitoring_tables
from fairray.report.tables.results import arms_table, audit_tables, comparison_tables, trials_table
from fairray.report.thresholds import how_chosen
from fairray.results import Audit, Comparison, Monitoring, TrialRow
from fairray.storage.folder import RunFolder, by_seed


def judged_audit(run: RunFolder) -> Audit:
    """That of the last split that the run opened, with the judged attribute first."""
    *_, (split, audit) = run.metrics().items()
    attribute = run.job().comparison.first_attribute
    return audit.replace(split=split, attributes={attribute: audit.attributes[attribute], **audit.attributes})


def about_run(run: RunFolder) -> dict[str, Any]:
    job, summary, audit = run.job(), run.summary(), judged_audit(run)
    return {"job": job, "summary": summary, "audit": audit, "threshold_chosen": how_chosen(job, summary)}


def write_run_report(folder: RunFolder, path: Path | None = None) -> Path:
    about = about_run(folder)
    return write_page(
        "run.html",
        path or folder.report_file,
        **about,
        failure=run_failure(folder),
        tables=audit_tables(about["audit"], about["job"].comparison.gap),
        plots=figures.plots_of_run(folder, about["audit"]),
        refits=figures.searched_refits([folder]),
    )


def write_comparison_report(
    comparison: Comparison, control: Sequence[RunFolder], candidate: Sequence[RunFolder], path: Path
) -> Path:
    """Write the page for what `compare_runs` said about these runs."""
    arms = {"control": by_seed(control), "candidate": by_seed(candidate)}
    runs = {name: [run for folds in seeds.values() for run in folds] for name, seeds in arms.items()}
    jobs = {name: folders[0].job() for name, folders in runs.items()}
    return write_page(
        "comparison.html",
        path,
        comparison=comparison,
        jobs=jobs,
        summaries={name: [run.summary() for run in folders] for name, folders in runs.items()},
        differences=job_differences(*jobs.values()),
        tables=comparison_tables(comparison),
        plots=figures.plots_of_comparison(comparison, runs["control"], runs["candidate"]),
        refits=figures.searched_refits(runs["candidate"]),
    )


def write_arms_report(study: Comparison, job: Job, pages: Mapping[str, Path], path: Path) -> Path:
    """`pages` has each arm's own page, and those lie beside this one."""
    plots, arms = figures.plots_of_verdict(study), study.every_arm(OWN_ARM)
    return write_page(
        "arms.html", path, study=study, arms=arms, job=job, pages=pages, table=arms_table(study), plots=plots
    )


def write_search_report(folder: RunFolder, trials: list[TrialRow], comparison: Comparison | None) -> Path:
    """Also writes the plots as PNG files."""
    job, summary = folder.job(), folder.summary()
    plots, table = figures.plots_of_search(job, trials), trials_table(trials, str(job.comparison.gap))
    for name, plot in plots.items():
        plot.save(folder.path / f"{name}.png", dpi=150)
    return write_page(
        "search.html",
        folder.report_file,
        job=job,
        summary=summary,
        comparison=comparison,
        table=table,
        plots=plots,
    )


def write_monitoring_report(found: Monitoring, job: Job, path: Path) -> Path:
    return write_page("monitoring.html", path, found=found, job=job, tables=monitoring_tables(found))
