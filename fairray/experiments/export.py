"""An export for a paper, of what may leave the folder."""

from dataclasses import replace
from pathlib import Path

from fairray.experiments.comparison import public_comparison
from fairray.experiments.public import PublicFolder
from fairray.report.export.files import write_export
from fairray.report.export.source import Source
from fairray.report.pages import judged_audit
from fairray.storage.folder import RunFolder


def export_for_a_paper(folder: RunFolder, out: Path) -> None:
    write_export(folder, out, _public)


def _public(source: Source) -> Source:
    public = PublicFolder.of(source.folder, source.runs.get("candidate", ()))
    if comparison := source.comparison:
        control = source.runs["control"]
        arms = {
            name: public_comparison(public, arm, control, source.further_runs[name])
            for name, arm in (comparison.arms or {}).items()
        }
        comparison = public_comparison(public, comparison, control, source.runs["candidate"])
        comparison = comparison.replace(arms=arms) if arms else comparison
    runs, further = (
        {arm: [public.showing(run) for run in of] for arm, of in arms.items()}
        for arms in (source.runs, source.further_runs)
    )
    audit = source.audit and judged_audit(public)
    return replace(
        source,
        folder=public,
        runs=runs,
        further_runs=further,
        audit=audit,
        comparison=comparison,
        remarks=public.suppression.describe(),
    )
