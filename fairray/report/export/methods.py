"""A paper's methods, written from the jobs that ran, and the works that they cite."""

from collections.abc import Iterator
from pathlib import Path

from fairray import __version__
from fairray.config import BUILT_IN_DATA, Job, job_differences
from fairray.data.tables.fairvlmed import SUMMARY
from fairray.evaluation.trade_off import strengths_of
from fairray.evaluation.verdict import guards
from fairray.evaluation.wording import about_findings, listing, name_of
from fairray.report.export.settings import shown
from fairray.report.export.source import Source
from fairray.report.thresholds import how_chosen
from fairray.results import Comparison

# By how the text cites each.
REFERENCES = {
    "Collins et al., 2024": "Collins GS, Moons KGM, Dhiman P, et al. TRIPOD+AI statement: updated guidance "
    "for reporting clinical prediction models that use regression or machine learning methods. "
    "BMJ. 2024;385:e078378. doi:10.1136/bmj-2023-078378",
    "Feydy et al., 2019": "Feydy J, Séjourné T, Vialard FX, et al. Interpolating between optimal transport "
    "and MMD using Sinkhorn divergences. International Conference on Artificial Intelligence and "
    "Statistics. 2019:2681-2690.",
    "Hardt et al., 2016": "Hardt M, Price E, Srebro N. Equality of opportunity in supervised learning. "
    "Advances in Neural Information Processing Systems. 2016;29:3315-3323.",
    "Luo et al., 2024": "Luo Y, Shi M, Khan MO, et al. FairCLIP: harnessing fairness in vision-language "
    "learning. IEEE/CVF Conference on Computer Vision and Pattern Recognition. 2024:12289-12301.",
    "Platt, 1999": "Platt J. Probabilistic outputs for support vector machines and comparisons to "
    "regularized likelihood methods. In: Advances in Large Margin Classifiers. 1999:61-74.",
    "Radford et al., 2021": "Radford A, Kim JW, Hallacy C, et al. Learning transferable visual models from "
    "natural language supervision. International Conference on Machine Learning. 2021;PMLR 139:8748-8763.",
    "Tejani et al., 2024": "Tejani AS, et al. Checklist for Artificial Intelligence in Medical Imaging "
    "(CLAIM): 2024 update. Radiology: Artificial Intelligence. 2024;6(4):e240300. doi:10.1148/ryai.240300",
    "Zhai et al., 2023": "Zhai X, Mustafa B, Kolesnikov A, Beyer L. Sigmoid loss for language image "
    "pre-training. IEEE/CVF International Conference on Computer Vision. 2023. arXiv:2303.15343",
}
LOSSES = {
    "softmax": "softmax contrastive loss (Radford et al., 2021)",
    "sigmoid": "sigmoid loss (Zhai et al., 2023)",
}
DISTANCES = {
    "wasserstein": "Wasserstein distance",
    "kl": "Kullback-Leibler divergence",
    "mmd_gaussian": "squared maximum mean discrepancy, with a Gaussian kernel,",
    "mmd_laplacian": "squared maximum mean discrepancy, with a Laplacian kernel,",
}
GAPS = {
    "eodds": "the largest difference between two groups in sensitivity or in specificity "
    "(equalised odds; Hardt et al., 2016)",
    "dpd": "the largest difference between two groups in the share of rows selected (demographic parity)",
    "auc_gap": "the largest difference between two groups in AUC",
    "recall_gap": "the largest difference between two groups in the mean of recall at 1, 5 and 10",
}
MISSING = {
    "overall": "Rows without a group counted in the overall results and in no group.",
    "group": "Rows without a value of an attribute formed a group of their own.",
    "skip": "Rows without a label or a group were excluded.",
    "stop": "No row lacked a group.",
}
# Shards and Harvard-FairVLMed's folders may bring their own splits, and a run does not record if they did.
TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".parquet", ".xlsx"}


def methods(source: Source) -> list[str]:
    """Paragraphs on the data, the model, the analysis and the software."""
    parts = _data(source), _model(source), _analysis(source), _software(source)
    return [text for sentences in parts if (text := " ".join(sentences))]


def references(text: str) -> list[str]:
    return [reference for cited, reference in REFERENCES.items() if cited in text]


def how_divided(source: Source) -> str | None:
    """None if the folder does not say."""
    data, counts = source.job.data, source.summaries[0].data
    held_out, manifest = data.held_out, Path(data.manifest)
    others = "The other rows were divided at random, three to one, into training and validation."
    if counts["splits"]["test"]["rows"] == counts["rows"]:
        return "All of them were test rows."
    if source.folds and held_out and held_out.site:
        return f"Each of {len(source.folds)} sites ({data.site}) was the test split in turn. {others}"
    if source.folds:
        return f"Each of {len(source.folds)} random folds was the test split in turn. {others}"
    if held_out:
        test = f'Site "{held_out.site}"' if held_out.site else f"Fold {held_out.fold} of {held_out.of}"
        if held_out.site or held_out.fold:
            return f"{test} was the test split. {others}"
        return "They were divided at random, three to one, into training and validation."
    if data.split:
        return "The splits were those that the manifest gave."
    if data.manifest in BUILT_IN_DATA or (TABLE_SUFFIXES & {*manifest.suffixes} and manifest.name != SUMMARY):
        return "They were divided at random, 60/20/20, into training, validation and test."
    return None


def _data(source: Source) -> Iterator[str]:
    data, counts, task = source.job.data, source.folder.summary().data, source.task
    simulated = "simulated " * bool(source.summaries[0].simulated)
    subjects = f", from {counts['subjects']:,} subjects" * bool(data.subject)
    included = f"{counts['rows']:,} were included{subjects}"
    yield f"Of the manifest's {counts['manifest_rows']:,} {simulated}images, {included}."
    if source.folds and data.inner_hold_out:
        yield "The job's own test split stayed shut, and what follows is about the other images."
    if divided := how_divided(source):
        yield divided
    if counts["splits"]["test"]["rows"] < counts["rows"] or source.folds:
        yield (
            "The splits were disjoint by subject and by image."
            if data.subject
            else "The splits were disjoint by image only: no subjects were named, so one may be in several."
        )
    if task.findings:
        yield f"The findings were {listing(task.findings)}."
    elif task.has_threshold:
        yield f'The outcome was "{task.classes[1]}" against "{task.classes[0]}".'
    elif task.classes:
        yield f"The classes were {listing(task.classes)}."
    yield f"Groups were defined by {listing(source.job.reported_attributes)}. {MISSING[data.missing]}"
    if task.classes and data.missing in ("overall", "group"):
        yield "Rows without a label were left out of the measures that need one."


def _model(source: Source) -> Iterator[str]:
    job, summary = source.job, source.summaries[0]
    if summary.origin:
        which = "The models of both arms were" if source.comparison else "The model was"
        yield f"{which} made beforehand, and scored here without further training."
    else:
        yield f"{'The candidate' if source.comparison else 'The model'} began as {_weights(job)}."
        yield from _training(source) if job.train.epochs else ["Its towers were not trained."]
        yield from _refit(source) if job.refits else ()
        yield from _search(source) if source.trials else ()
        yield from _control(source) if source.comparison else ()
    yield from _output(source)
    yield from _further_arms(source)


def _weights(job: Job) -> str:
    model = job.model
    if model.image_tower:
        return (
            f"the image tower {shown(model.image_tower)}, joined to the text tower {shown(model.text_tower)}"
        )
    weights = f", with the weights {shown(model.pretrained)}" * bool(model.pretrained)
    if model.pretrained == "random":
        weights = ", with random weights"
    return f"the image-text model {shown(model.name)}{weights}"


def _training(source: Source) -> Iterator[str]:
    job, train = source.job, source.job.train
    parts = {"all": "all", "lora": "low-rank adapters", "projection": "the projection", "none": "none"}
    image, text = (
        parts.get(str(part), "the last block" if part == 1 else f"the last {part} blocks")
        for part in (job.model.train_image, job.model.train_text)
    )
    # A run that names no loss is from when there was only one.
    loss = LOSSES[source.summaries[0].get("contrastive", "softmax")]
    labels = f", plus {train.label_loss:g} times the cross-entropy of the labels" * bool(train.label_loss)
    towers = f" ({train.tower_learning_rate:g} inside the towers)" if train.tower_learning_rate else ""
    yield (
        f"It was trained ({image} of the image tower, and {text} of the text tower) for "
        f"{_count(train.epochs, 'epoch')} with AdamW, at a batch size of {train.batch_size} and a peak "
        f"learning rate of {train.learning_rate:g}{towers}, on the {loss}{labels}."
    )
    if train.augment:
        yield "Images were augmented at random."
    if train.sampling == "balanced":
        yield "Rows were sampled to balance the groups."
    if train.group_dro:
        yield "Groups were weighted by their losses (group distributionally robust optimisation)."
    if job.fairness.strength_in_training:
        yield f"For fairness, the loss also held {job.fairness.strength_in_training:g} times {_penalty(job)}."
    elif not (job.refits or train.group_dro or train.sampling == "balanced"):
        yield "No fairness penalty was applied."
    select = str(job.evaluation.select)
    kept = "last epoch" if select == "last" else f"epoch with the best validation {name_of(select)}"
    yield f"The {kept} was kept."


def _penalty(job: Job) -> str:
    fairness = job.fairness
    distance = DISTANCES.get(fairness.distance) or (
        f"Sinkhorn {'divergence (Feydy et al., 2019; ' if fairness.debiased else 'distance ('}"
        f"epsilon {fairness.epsilon:g})"
    )
    scores = "standardised " * fairness.standardize + (
        "image-text similarities" if fairness.score == "pair" else "class scores"
    )
    weighted = {name: weight for name, weight in fairness.attributes.items() if weight}
    attributes = listing(
        [name + f" (weight {weight:g})" * (weight != 1) for name, weight in weighted.items()]
        or ["no attribute"]
    )
    rows = "its worker's share of the batch" if fairness.scope == "shard" else "all rows"
    return (
        f"the {distance} between each group's {scores} and those of {rows}"
        f"{', within each label' * fairness.given_label}, summed over the groups of {attributes} "
        "(after FairCLIP; Luo et al., 2024)"
    )


def _refit(source: Source) -> Iterator[str]:
    job, fairness = source.job, source.job.fairness
    rows = "validation" if job.train.epochs else "training and validation"
    yield (
        f"A ridge logistic regression was fitted to the image embeddings of the {rows} rows"
        f"{', for each finding apart' * bool(job.data.findings)}. Its ridge was chosen, and its scores "
        "calibrated (Platt, 1999), on scores that were cross-fitted in five inner folds."
    )
    if not fairness.lambda_:
        yield "It had no fairness penalty."
        return
    attribute = job.comparison.attribute
    yield {
        "refit": f"For fairness, its loss also held {_penalty(job)}.",
        "balanced_rows": f"For fairness, each combination of label and {attribute} had equal weight.",
        "group_thresholds": f"For fairness, the scores of each group of {attribute} were shifted, "
        f"so the model needs the group in use. The shifts' loss held {_penalty(job)}.",
    }[fairness.method]
    strengths = [strength for summary in source.summaries for strength in summary.strengths]
    if fairness.max_loss is not None:
        tried = listing(f"{strength:g}" for strength in (0, *strengths_of(fairness)))
        yield (
            f"The strength was chosen among {tried}, on the cross-fitted scores. It was 0 if the gap at 0 "
            "was no more than chance gives on average. Otherwise it had the smallest gap of those below the "
            f"first that cost over {_points(fairness.max_loss)} of "
            f"{' or '.join(map(name_of, source.task.guarded))}, clearly harmed a group, or did not converge."
        )
    if strengths and not any(strengths):
        yield "Strength 0 was kept, so in the end nothing was done for fairness in this layer."
    elif strengths:
        low, high = min(strengths), max(strengths)
        plain = f"; it was 0, which does nothing, in {strengths.count(0)} of {len(strengths)} fits"
        yield f"The strength was {low:g}{f' to {high:g}' * (high > low)}{plain * (low == 0)}."


def _search(source: Source) -> Iterator[str]:
    search, winner = source.folder.job().search, source.folder.summary().winner
    assert search
    rows = f"{search.folds} folds of the training and validation rows" if search.folds else "validation"
    yield (
        f"A search ({search.algorithm}) over {listing(search.space)} had {len(source.trials)} trials, the "
        f"control among them, which were ranked by their {name_of(str(search.metric))} on {rows}."
    )
    if not winner:
        yield "The settings above are where it began. No trial qualified, so none was tested."
    elif source.folds:
        yield (
            "It was repeated inside each fold, without that fold's test rows, and each fold was trained with "
            "its own winner, or as the control if it had none. The settings above are one fold's."
        )
    else:
        yield f"Trial {winner} won, and was trained again with the settings above."


def _control(source: Source) -> Iterator[str]:
    control = next(job for job in source.jobs["control"] if job.data.held_out == source.job.data.held_out)
    differences = job_differences(control, source.job)
    if not control.learns:
        yield f"The control was {_weights(control)}, without any fitting."
    elif list(differences) == ["fairness.lambda"] and not control.fairness.lambda_:
        yield "The control was made in the same way, at a fairness strength of 0."
    elif differences:
        yield f"The control differed in {listing(differences)} (see the table of settings)."
    else:
        yield "The control had the same settings."
    if (runs := len({job.train.seed for job in source.jobs["candidate"]})) > 1:
        both = len(source.jobs["control"]) == len(source.summaries)
        which = "Each arm but the control" if source.further_runs else "The candidate"
        yield f"{'Each arm' if both else which} was run with {runs} seeds."


def _further_arms(source: Source) -> Iterator[str]:
    if not (source.comparison and (arms := source.comparison.arms)):
        return
    yield (
        f"The study had {_count(len(arms), 'further arm')}, judged against the same control, on the same "
        "rows and with the candidate's seeds."
    )
    for name, arm in arms.items():
        changes = "; ".join(f"{key}: {shown(value) or 'none'}" for key, value in (arm.settings or {}).items())
        yield f'The arm "{name}" was the candidate with other settings ({changes}).'


def _output(source: Source) -> Iterator[str]:
    job, task = source.job, source.task
    if not task.classes:
        yield "The model ranked the split's distinct texts by their cosine similarity to each image."
        return
    unit = "each finding" if task.findings else "the positive class" if task.has_threshold else "each class"
    prompts = ", by a softmax over the image's similarities to text prompts; it was not calibrated"
    # A model that was made beforehand may have a refitted head.
    by_prompts = not (job.refits or source.summaries[0].origin)
    others = [*source.runs.get("control", [])[:1], *(runs[0] for runs in source.further_runs.values())]
    alike = all(run.job().refits == job.refits for run in others)
    whose = "The" if alike else "The candidate's"
    yield f"{whose} output was a score from 0 to 1 for {unit}{prompts * by_prompts}."
    if task.scores_each_class:
        yield "The class with the highest score was chosen."
    else:
        chosen = how_chosen(job, source.summaries[0])
        yield f"An image was classed as positive above a threshold, which {chosen}."
        if not alike and (differing := {how_chosen(run.job(), run.summary()) for run in others} - {chosen}):
            which = "without" if job.refits else "with"
            yield f"In an arm {which} a refitted last layer, it {listing(sorted(differing))}."


def _analysis(source: Source) -> Iterator[str]:
    if not (result := source.comparison or source.audit):
        return
    job, task, gap = source.job, source.task, str(source.job.comparison.gap)
    if source.split == "test":
        yield f"Results are on the {result['count']:,} test rows."
    else:
        yield f"Results are on the {result['count']:,} validation rows, and not on a test split."
    of = (
        f", {about_findings(task.judged)}"
        if task.judged
        else ", in any class" * (task.scores_each_class and gap in ("eodds", "dpd"))
    )
    measure = f"{name_of(gap)} by {job.comparison.attribute}"
    yield f"The main measure of fairness was the {measure}: {GAPS[gap]}{of}."
    if source.folds and task.classes:
        yield "Decisions were pooled over the folds; scores were ranked within each fold only."
    yield (
        f"95% intervals came from {result['resamples']:,} bootstrap resamples of the "
        f"{'subjects' if job.data.subject else 'images'}, with models and thresholds fixed. Each gap was set "
        "beside its noise floor, which was found by permuting the groups."
    )
    if source.audit:
        yield "At 0 or 100%, where all resamples agree, the interval was Clopper and Pearson's."
    if source.comparison:
        yield from _verdict(source, source.comparison)


def _verdict(source: Source, comparison: Comparison) -> Iterator[str]:
    seeds = ", and intervals included the variation between seeds (Student's t)" * (
        comparison.candidate.runs > 1
    )
    yield f"{'All' if comparison.arms else 'Both'} arms were measured on the same resamples{seeds}."
    if comparison.claim == "models":
        yield "Each arm had one seed, so the result is about these models, and not about the method."
    overall = listing(map(name_of, guards(source.task, comparison.gap)[0]))
    yield (
        f"{'An arm' if comparison.arms else 'The candidate'} counted as improved only if the whole interval "
        f"of the gap's change lay below zero, those of overall {overall} ruled out a loss of "
        f"{_points(comparison.margin)}, and no group was clearly harmed."
    )
    if count := comparison.comparisons:
        yield (
            f"To allow for {count} comparisons with one control, each of those intervals was widened to hold "
            f"for all {count} at once (Bonferroni). Those of the groups were not, since that would excuse "
            "harm. The arms were not tested against each other."
        )
    # The first release did not allow for the number of groups.
    if "group_margin" in comparison:
        yield "For each measure, the intervals of change held for all groups at once (Bonferroni)."
    if excused := comparison.get("group_margin"):
        headline = name_of(source.task.headline)
        yield f"A fall in a group's {headline} was no harm if it was surely under {_points(excused)}."


def _software(source: Source) -> Iterator[str]:
    versions = (f"{name} {number}" for of in source.summaries for name, number in of.versions.items())
    yield f"The software was {listing(dict.fromkeys(versions))}."
    if source.summaries[0].versions["fairray"] != __version__:
        yield f"The tables and plots were made with fairray {__version__}."


def _points(share: float) -> str:
    return f"{share * 100:g} point{'s' * (share != 0.01)}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
