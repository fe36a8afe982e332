"""Writes a comparison into its folder: the figures, the pages, and the copy that others may see."""

import hashlib
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fairray.config import dump_job
from fairray.config.arms import OWN_ARM
from fairray.errors import UserError
from fairray.experiments.comparison import compare_runs
from fairray.experiments.executor import Executor
from fairray.experiments.public import PublicFolder
from fairray.report.overview import in_words
from fairray.results import Comparison
from fairray.storage.files import write_json, write_text
from fairray.storage.folder import RunFolder
from fairray.storage.migrations import small_groups_in
from fairray.storage.working_copy import output_folder
from fairray.tracking.mirror import mirrored


def public_comparison(
    public: PublicFolder,
    comparison: Comparison,
    control: Sequence[RunFolder],
    candidate: Sequence[RunFolder],
    executor: Executor | None = None,
) -> Comparison:
    """That of the rows which may be shown. It is `comparison` itself if nothing is too small."""
    if public.suppression.changes_rows:
        arms = (list(map(public.showing, runs)) for runs in (control, candidate))
        shown = compare_runs(next(arms), next(arms), comparison.split, comparison.comparisons or 1, executor)
        caveats = [*shown.caveats, *public.suppression.describe()]
        caveats += [f"With all rows, the verdict is {comparison.verdict}."] * (
            shown.verdict != comparison.verdict
        )
        kept = {key: value for key, value in comparison.stated().items() if key in ("model_rows", "settings")}
        named = shown.candidate.replace(name=comparison.candidate.name)
        comparison = shown.replace(**kept, caveats=caveats, candidate=named)
    return public.without_small_crossings(comparison)


def write_comparisons(
    found: Mapping[str, Comparison],
    runs: Mapping[str, Sequence[RunFolder]],
    folder: RunFolder,
    page: Path,
    executor: Executor | None = None,
) -> Comparison:
    """`found` has the candidate's and any further arm's; `runs` has theirs and the control's.

    If some group is too small to show, a second copy without it is written for MLflow.
    """
    public = PublicFolder.of(folder, runs["candidate"])
    shown = {
        arm: public_comparison(public, of, runs["control"], runs[arm], executor)
        for arm, of in found.items()
        if public.has_figures
    }
    # This one first, or MLflow would get the whole one of a command that was cut off in between.
    if shown and (folder.summary().small_groups or any(shown[arm] is not found[arm] for arm in found)):
        copy, views = folder.public_copy, {arm: list(map(public.showing, of)) for arm, of in runs.items()}
        written = _write_pages(shown, views, folder, copy, copy.path / page.name)
        write_json(copy.summary_file, public.summary().replace(**_conclusion(written)))
    return _write_pages(found, runs, folder, folder, page)


def _write_pages(
    found: Mapping[str, Comparison],
    runs: Mapping[str, Sequence[RunFolder]],
    study: RunFolder,
    folder: RunFolder,
    page: Path,
) -> Comparison:
    from fairray.report.pages import write_arms_report, write_comparison_report

    arms = {arm: of for arm, of in found.items() if arm != "candidate"}
    comparison = found["candidate"].replace(arms=arms) if arms else found["candidate"]
    write_json(folder.comparison_file, comparison)
    pages = {arm: folder.arm_report_file(arm) for arm in arms}
    pages[OWN_ARM] = folder.comparison_report_file if arms else page
    for arm, own in found.items():
        write_comparison_report(own, runs["control"], runs[arm], pages.get(arm, pages[OWN_ARM]))
    if arms:
        write_arms_report(comparison, study.job(), pages, page)
    return comparison


def conclude(folder: RunFolder, comparison: Comparison, preface: str = "") -> None:
    """Mark the folder as finished, with all that a reader of its record must be told."""
    folder.update_summary(**_conclusion(comparison, preface))


def _conclusion(comparison: Comparison, preface: str = "") -> dict[str, Any]:
    arms = {"arms": {name: of.verdict for name, of in comparison.arms.items()}} if comparison.arms else {}
    description = "\n\n".join(filter(None, [preface, *in_words(comparison)]))
    return {"status": "finished", "verdict": comparison.verdict, "description": description, **arms}


def record_comparison(
    control: list[RunFolder], candidate: list[RunFolder], split: str, out: str | Path | None
) -> Comparison:
    """In a folder of its own, and in MLflow."""
    comparison = compare_runs(control, candidate, split)
    ids = [run.summary().id for run in control + candidate]
    identity = hashlib.sha256(f"{split} {ids}".encode()).hexdigest()[:32]
    job, described = candidate[0].job(), candidate[0].summary().to_dict()
    with output_folder(out, f"comparison-{identity[:8]}") as folder:
        if folder.summary().id != identity and not folder.is_empty():
            raise UserError(f"{folder} holds something else; choose another folder with --out")
        folder.update_summary(
            **{key: described[key] for key in ("fingerprint", "data", "versions", "simulated")},
            small_groups=small_groups_in(candidate[0].summary(), job.tracking.smallest_group),
            id=identity,
            kind="comparison",
            status="running",
            started=folder.summary().started or time.time(),
            name=f"{job.name} against {control[0].job().name}",
        )
        write_text(folder.job_file, dump_job(job))
        with mirrored(folder, job.tracking):
            write_comparisons(
                {"candidate": comparison},
                {"control": control, "candidate": candidate},
                folder,
                folder.report_file,
            )
            conclude(folder, comparison)
    return comparison.replace(report=folder.location_of(folder.report_file))
