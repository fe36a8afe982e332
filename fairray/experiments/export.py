"""Exports, of what may leave the folder: tables for a paper, and a model for an engineer."""

from dataclasses import replace
from pathlib import Path

from fairray.config.towers import Model
from fairray.errors import UserError
from fairray.experiments.conclusion import public_comparison
from fairray.experiments.public import PublicFolder
from fairray.model.usage import model_settings, read_usage
from fairray.report.export.files import write_export
from fairray.report.export.source import Source
from fairray.report.pages import judged_audit
from fairray.storage.files import atomically, enough_space, require_new, warn_once
from fairray.storage.folder import RunFolder


def export_for_a_paper(folder: RunFolder, out: Path) -> None:
    write_export(folder, out, _public)


def export_as_onnx(model: str, file: Path) -> None:
    require_new(file)
    from fairray.model.loading import refusing
    from fairray.report.card import onnx_description
    from fairray.serving.classifier import Classifier
    from fairray.serving.onnx_file import write_onnx
    from fairray.serving.prediction import FLAGS_NOTHING

    settings = Model.model_validate(model_settings(model))
    if not read_usage(settings).get("prompts"):
        raise UserError(
            f"{model} makes no decisions to export; give a finished run or study that has a label"
        )
    classifier = Classifier(settings)
    with refusing(settings, "export"), enough_space(), atomically(file) as scratch:
        write_onnx(classifier, scratch, onnx_description(classifier))
    if not classifier.familiarity:
        warn_once(FLAGS_NOTHING)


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
