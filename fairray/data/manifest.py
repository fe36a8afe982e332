"""Reads the manifest that a job names into a dataset, or says all that is wrong with it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from fairray.config import INTERSECTION, Job
from fairray.config.data import SPLITS, Column, Data
from fairray.config.tables import MadeColumn
from fairray.data.checks import COPY, check_copies, check_images, check_leaks, check_repeats
from fairray.data.dataset import Dataset, added, totals
from fairray.data.groups import Groups, intersect
from fairray.data.hold_outs import with_hold_outs
from fairray.data.images.files import Place
from fairray.data.images.store import ImageStore
from fairray.data.images.survey import Survey, survey_images
from fairray.data.problems import Problems, all_problems
from fairray.data.row_cache import Filling, Stage, fill, no_progress
from fairray.data.rows import MERGED, further_images, merged, with_a_row_per_image
from fairray.data.sources import Manifest, located, read_manifest
from fairray.data.splits import clusters_of, disagree, draw_splits, read_splits
from fairray.data.subjects import likely_subject
from fairray.data.tables.columns import canonical_codes, read_groups, read_subjects, template_columns
from fairray.data.tables.header import Wanted
from fairray.data.tables.labels import LabelRules, read_findings, read_label, read_listed
from fairray.data.tables.table import InputTable
from fairray.data.texts import captions, may_lack_notes, read_notes, text_columns
from fairray.errors import UserError
from fairray.storage.fetching import object_folders
from fairray.storage.locations import is_uri

SPLIT_COLUMN = "split"


def load_dataset(job: Job, stage: Stage = no_progress) -> Dataset:
    return with_hold_outs(read_dataset(job, stage), job.data)


def read_dataset(
    job: Job,
    stage: Stage,
    before_images: Callable[[], None] | None = None,
    run: Callable[[Filling], None] = fill,
) -> Dataset:
    """With its usual splits, whatever the job holds out.

    `before_images` is for checks that are slower than the table's, and quicker than the images'. `run`
    decodes the images that the cache does not know.
    """
    data = job.data
    with all_problems() as problems:
        manifest = read_manifest(data, _wanted(data), problems)
        table, origins = with_a_row_per_image(manifest.table, data)
        filtered = {reason: rows[origins] for reason, rows in manifest.dropped.items()}
        passed = ~np.any([np.zeros(len(origins), bool), *filtered.values()], axis=0)
        dropped = _dropped_totals(table.with_rows(~passed), job) if not passed.all() else {}
        manifest = replace(manifest, table=(table := table.with_rows(passed)))
        images = table.cells[data.image_title].str.replace("\\", "/").to_numpy(dtype=object)
        of_image = pd.factorize(images)[0] if data.merges else np.arange(len(images))
        (labels, findings), attributes = _labels(table, data, of_image), _attributes(table, job, of_image)
        _check_for_more_images(table, data)
        subjects = read_subjects(table, data.subject) if data.subject else None
        if "subject" not in data.model_fields_set:
            _check_for_patients(table, data, attributes)
        splits = _given_splits(manifest, data)
        case_mix = (
            read_groups(table, mix, also_missing=data.missing_values) if (mix := data.case_mix) else None
        )
        notes = read_notes(table, data, manifest.images)

        if before_images and not problems.found:
            before_images()
        store = _store(data, manifest)
        survey = survey_images(store, images, stage, run)
        skipped = check_images(table, data, store, survey)
        readable = ~np.any(list(skipped.values()), axis=0)
        skipped[MERGED] = readable & pd.Index(of_image).duplicated()
        usable = readable & ~skipped[MERGED]

        textless = usable & (notes is None or notes == "")
        no_note = _check_notes(table, data, textless) if notes is not None else np.zeros_like(usable)
        if subjects is None:
            # The images of one row are of one subject.
            subjects = _first_names(images, survey)[np.searchsorted(origins[passed], origins[passed])]
        if splits:
            check_leaks(table, data, survey, subjects, np.where(readable, splits.codes, -1))

    all_skipped = UserError(f"{table.path}: every row is skipped; see data.missing and data.blank_images")
    if not usable.any():
        raise all_skipped
    # Drawn before rows with missing values go, so that the policy on those moves no other row.
    clusters = _clusters(subjects, survey, usable)
    if not splits:
        splits = Groups(np.full(len(usable), -1), SPLITS)
        splits.codes[usable] = draw_splits(clusters[usable], survey.digests[usable], data.split_seed).codes
    skipped["missing text"] = no_note
    if data.missing == "skip":
        lacking = [groups.codes < 0 for groups in (labels, *attributes.values()) if groups]
        lacking += [np.all([groups.codes < 0 for groups in findings.values()], axis=0)] if findings else []
        skipped["missing value"] = usable & ~no_note & np.any(lacking, axis=0)
    used = ~np.any(list(skipped.values()), axis=0)
    if not used.any():
        raise all_skipped
    # Folds and sites hold out other rows than the usual splits do, but always whole clusters.
    held_out = clusters if job.comparison.folds or data.held_out else None
    table = replace(table, problems=Problems())
    skipped[COPY] = check_copies(table, data, store, survey, np.where(used, splits.codes, -1), held_out)
    used &= ~skipped[COPY]
    check_repeats(table, data, survey, [labels] if labels else list(findings.values()), used)
    _check_subjects(table, data, subjects, attributes)
    texts = np.full(len(images), "", dtype=object) if notes is None else notes
    if (captioned := textless & used).any():
        texts = np.where(captioned, captions(data, labels, findings, survey.digests), texts)
    whole = Dataset(
        store,
        np.flatnonzero(passed),
        images,
        survey.digests,
        survey.pictures,
        texts,
        subjects,
        splits,
        labels,
        attributes,
        clusters,
        survey.sketches,
        findings,
        case_mix,
        captioned,
    )
    reasons = {reason: int(rows.sum()) for reason, rows in (filtered | skipped).items() if rows.any()}
    reading = {
        "manifest_rows": len(passed),
        "skipped": added(whole.take(np.flatnonzero(~used)).totals(), dropped) | {"reasons": reasons},
        "missing": data.missing,
        "scalings": pd.Series(survey.scalings[used], dtype=object).value_counts().to_dict(),
        "captions": int(captioned.sum()),
    }
    warnings = tuple(dict.fromkeys(table.warnings))
    return replace(whole.take(np.flatnonzero(used)), reading=reading, joins=manifest.joins, warnings=warnings)


def _wanted(data: Data) -> Wanted:
    grouped = (data.label, data.split, data.case_mix, *data.attributes.values())
    sources = [source.column for source in grouped if source]
    findings = (
        [data.findings_in] if data.findings_in else [of.source or name for name, of in data.findings.items()]
    )
    notes = text_columns(data)
    named = [*_image_columns(data), *notes * (not may_lack_notes(data)), *sources, *findings]
    named += filter(None, [data.subject, data.reader, *[data.site] * (data.site not in data.attributes)])
    optional = [*notes, *[SPLIT_COLUMN] * (not data.split)]
    return Wanted(named, optional)


def _image_columns(data: Data) -> list[str]:
    return [column for template in data.image_templates for column in template_columns(template)]


def _store(data: Data, manifest: Manifest) -> ImageStore:
    # A table in a bucket is fetched without the images beside it.
    beside = [data.manifest.rpartition("/")[0]] * (is_uri(data.manifest) and not manifest.holds_images)
    places: list[Sequence[Place]] = [
        object_folders(each) or [located(each)] for each in data.image_locations or beside
    ]
    return ImageStore([*chain(*places)] or manifest.images, data.decoding)


def _labels(table: InputTable, data: Data, images: np.ndarray) -> tuple[Groups | None, dict[str, Groups]]:
    """`images` are equal for the rows that are to be merged."""
    rules = LabelRules(data.uncertain, data.unmentioned, data.missing_values, data.missing == "stop")
    findings = {name: (of.source or name, rules.with_those_of(of)) for name, of in data.findings.items()}
    if data.label:
        found = {"": read_label(table, data.label, data.classes, rules)}
    elif data.findings_in:
        found = read_listed(table, data.findings_in, findings)
    else:
        found = read_findings(table, findings)
    if data.merges:
        readers = canonical_codes(table.cells[data.reader])[0] if data.reader else None
        found = {name: merged(votes, images, str(data.merge), readers) for name, votes in found.items()}
    return found.pop("", None), found


def _attributes(table: InputTable, job: Job, images: np.ndarray) -> dict[str, Groups]:
    data = job.data

    def read(source: Column) -> Groups:
        groups = read_groups(table, source, also_missing=data.missing_values, required=data.missing == "stop")
        return merged(groups, images, "majority") if data.merges else groups

    attributes = {name: read(source) for name, source in data.attributes.items()}
    if data.site and data.site not in attributes:
        attributes[data.site] = read(Column(column=data.site))
    if data.missing == "group":
        attributes = {name: groups.with_missing_as_group() for name, groups in attributes.items()}
    for name in job.reported_attributes:
        if name not in attributes:
            attributes[name] = intersect([attributes[part] for part in name.split(INTERSECTION)])
    return attributes


def _dropped_totals(table: InputTable, job: Job) -> dict[str, Any]:
    """Nothing in a row that is left out is an error."""
    table, subject = replace(table, problems=Problems([]), warnings=[]), job.data.subject
    subjects = read_subjects(table, subject) if subject else table.cells.index.to_numpy()
    rows = np.arange(len(subjects))
    return totals(subjects, *_labels(table, job.data, rows), _attributes(table, job, rows))


def _check_notes(table: InputTable, data: Data, blank: np.ndarray) -> np.ndarray:
    """Returns the rows to skip. With no label either, a row has nothing to be trained or judged on."""
    skip = data.missing == "skip" or not data.labelled
    if data.missing == "stop":
        table.refuse(text_columns(data)[0], blank, "the text is blank; write one, or see data.missing")
    else:
        fate = "are skipped" if skip else "get a caption from the prompts"
        table.warn(blank, f"Rows with a blank text, {blank.sum():,} in all, {fate}")
    return blank & skip


def _check_for_more_images(table: InputTable, data: Data) -> None:
    if more := further_images(table.unused.loc[table.cells.index], table.cells[data.image_title]):
        table.warnings.append(
            f"The images that {' and '.join(more)} name are not used; to use them, make data.image a list."
        )


def _check_for_patients(table: InputTable, data: Data, attributes: dict[str, Groups]) -> None:
    by_column = {source.column: attributes[name] for name, source in data.attributes.items()}
    column = max(_image_columns(data), key=lambda name: table.cells[name].nunique())
    known = [data.text, data.findings_in, data.site, *(of.column for of in (data.label, data.case_mix) if of)]
    known += [data.image_title, data.reader]
    cells = table.with_unused().cells
    cells = cells[[title for title in cells if title == column or title not in known]]
    # Rows with one image are one subject as it is, and so are the images of one row.
    rows = np.flatnonzero(~table.cells[data.image_title].duplicated().to_numpy() & ~cells.index.duplicated())
    found = likely_subject(cells.iloc[rows], {of: each.take(rows) for of, each in by_column.items()}, column)
    if isinstance(found, MadeColumn):
        made = f"{{patient: {{of: {found.of!r}, pattern: '{found.pattern}'}}}}"
        sign, fix = f"part of the paths in {found.of}", f"patient, with data.columns: {made}"
    else:
        sign, fix = f"column {found}", str(found)
    if found:
        table.problems.add(
            f"{table.path}: {sign} looks like a patient who has several rows, and who would be in several "
            f"splits, which inflates results. Set data.subject: {fix}; or if it is none, data.subject: null"
        )


def _given_splits(manifest: Manifest, data: Data) -> Groups | None:
    if data.split or manifest.own_split:
        return read_splits(manifest.table, data.split or Column(column=SPLIT_COLUMN))
    if SPLIT_COLUMN in manifest.table.cells:
        manifest.table.warnings.append(
            f"The column {SPLIT_COLUMN} is not used, and splits are drawn anew; to keep it, set data.split."
        )
    return None


def _clusters(subjects: np.ndarray, survey: Survey, usable: np.ndarray) -> np.ndarray:
    pairs = survey.lookalikes[usable[survey.lookalikes].all(axis=1)]
    clusters = np.full(len(usable), -1)
    clusters[usable] = clusters_of(
        subjects[usable], survey.pictures[usable], pairs=(usable.cumsum() - 1)[pairs]
    )
    return clusters


def _first_names(images: np.ndarray, survey: Survey) -> np.ndarray:
    """With no subject column, a file and its copies are one subject."""
    _, first, positions = np.unique(survey.digests, return_index=True, return_inverse=True)
    return np.where(survey.faults == "", images[first[positions]], images)


def _check_subjects(
    table: InputTable, data: Data, subjects: np.ndarray, attributes: dict[str, Groups]
) -> None:
    """Subjects who change their group suggest a scrambled column. Binned values, such as ages, may change."""
    if data.subject:
        nodes = pd.factorize(subjects)[0]
        for name in (name for name, source in data.attributes.items() if not source.bins):
            table.warn(disagree(nodes, attributes[name].codes), f"Some subjects are in two groups of {name}")
        for name in (name for name in data.attributes if name not in data.per_subject):
            if not (known := attributes[name].codes >= 0).all():
                warning = f"Some rows lack the {name} that their subject has elsewhere; see data.per_subject"
                table.warn(~known & np.isin(nodes, nodes[known]), warning)
