"""In place of stage 4: the head that came with the model is fitted again, on the validation rows."""

from dataclasses import replace

import numpy as np

from fairray.evaluation.head import Head
from fairray.evaluation.rules import EachFinding
from fairray.evaluation.tasks import LABEL, task_of
from fairray.experiments.stages.embedding import Embedded
from fairray.experiments.stages.preparation import Prepared
from fairray.experiments.stages.scoring import read_by
from fairray.training.adaptation import AdaptationTask, adapted_head
from fairray.training.refit import Refit


def adapt_head(prepared: Prepared, embedded: Embedded) -> Refit:
    job, prompts, rows = prepared.job, embedded.selected.classes, prepared.dataset.rows_of("validation")
    head = prepared.head or Head(embedded.selected.logit_scale * prompts, prompts.new_zeros(len(prompts)))
    dataset, read = prepared.dataset.take(rows), read_by(head, prepared, embedded, rows)
    findings = dataset.by_finding() or {LABEL: dataset}

    def part(place: int) -> Head:
        weights, bias, *shifts = (
            of.chunk(len(findings))[place] for of in (head.weights, head.bias, *head.shifts.values())
        )
        return replace(head, weights=weights, bias=bias, shifts=dict(zip(head.shifts, shifts, strict=True)))

    tasks = [AdaptationTask(job, name, findings[name], part(at), read) for at, name in enumerate(findings)]
    heads, held_out = zip(*(adapted_head(task) for task in tasks), strict=True)
    rules = {name: of.rule for name, of in zip(findings, held_out, strict=True)}
    scores = np.asarray(task_of(job).from_columns([of.scores for of in held_out]))
    return Refit(
        Head.joined(heads), EachFinding(rules) if dataset.findings else rules[LABEL], rows, scores, {}
    )
