"""A model as one ONNX file, from pixels to decisions. It is traced from the code that `predict` runs."""

import json
import logging
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from PIL import Image
from torch import Tensor, nn

from fairray import __version__
from fairray.errors import RunError
from fairray.evaluation.familiarity import are_blank
from fairray.evaluation.rules import EVEN_THRESHOLD, threshold_of
from fairray.model.backend import Unusable
from fairray.model.blocks import recording_means
from fairray.model.resizing import Resizing
from fairray.serving.classifier import TOLERANCE, Classifier

# Protocol buffers hold no more.
MOST_BYTES = 2**31
NO_DECISION = -1
# Larger and smaller than a model's input, upright and lying.
CHECKED_SHAPES = ((450, 601), (403, 150))


class _Graph(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier, self.tower = classifier, classifier.backend.module
        self.resizing = Resizing.of(classifier.backend.preprocessing.settings)

    def forward(self, pixels: Tensor, group: Tensor | None = None) -> tuple[Tensor, ...]:
        classifier, backend, task = self.classifier, self.classifier.backend, self.classifier.task
        head = classifier.head
        with recording_means(backend.body("image"), head.layers) as means:
            features = backend.encode_pixels(backend.preprocessing.scaled(self.resizing(pixels).float()))
        read = torch.cat([nn.functional.normalize(features, dim=-1), *means], dim=1).double()
        logits = replace(head, attribute=None).logits(read)
        if group is not None:
            # The last row is for a group of -1.
            logits = logits + torch.stack([*head.shifts.values(), torch.zeros_like(head.bias)])[group]
        scores = task.softmax(logits)[:, task.targets]
        if task.scores_each_class:
            decision = scores.argmax(dim=1, keepdim=True)
        else:
            decision = (scores > scores.new_tensor(_thresholds(classifier))).long()
        if not classifier.familiarity:
            return scores, decision
        unfamiliar = classifier.familiarity.flags(read) | are_blank(pixels)
        return scores, decision.masked_fill(unfamiliar[:, None], NO_DECISION), unfamiliar


def _thresholds(classifier: Classifier) -> list[float]:
    stated = (threshold_of(classifier.threshold, name) for name in classifier.task.finding_names)
    return [EVEN_THRESHOLD if own is None else float(own) for own in stated]


def write_onnx(classifier: Classifier, file: Path, description: str) -> None:
    """Raises unless onnxruntime then gives what `classifier` does."""
    backend, task = classifier.backend, classifier.task
    if sum(weight.nbytes for weight in backend.tower("image").parameters()) >= MOST_BYTES:
        raise Unusable("its image tower is over 2 GB, which is more than one ONNX file holds")
    images, height, width = (torch.export.Dim(name) for name in ("images", "height", "width"))
    inputs = {"pixels": (torch.zeros(2, 45, 60, 3, dtype=torch.uint8), {0: images, 1: height, 2: width})}
    if classifier.attribute:
        inputs["group"] = torch.zeros(2, dtype=torch.int64), {0: images}
    examples, shapes = zip(*inputs.values(), strict=True)
    # The exporter remarks on its own workings, and the check below is what counts.
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                _Graph(classifier).eval(),
                examples,
                input_names=list(inputs),
                output_names=["scores", "decision", *["unfamiliar"] * bool(classifier.familiarity)],
                dynamic_shapes=shapes,
                verbose=False,
            )
    finally:
        logging.disable(level)
    assert program
    for node in program.model.graph.all_nodes():
        # Stack traces, with this machine's paths.
        node.metadata_props.clear()
    program.model.graph.metadata_props.clear()
    facts: dict[str, object] = {
        "scores": task.target_names,
        "decoding": classifier.decoding.model_dump(mode="json"),
    }
    facts |= {} if task.findings else {"classes": task.classes}
    facts |= {} if task.scores_each_class else {"thresholds": _thresholds(classifier)}
    facts |= {"groups": [*classifier.head.shifts]} if classifier.attribute else {}
    program.model.metadata_props.update({name: json.dumps(fact) for name, fact in facts.items()})
    program.model.producer_name, program.model.producer_version = "fairray", __version__
    program.model.doc_string = description
    program.save(file, external_data=False)
    if not (difference := _difference(classifier, file)) <= TOLERANCE:
        raise RunError(
            f"the ONNX file's scores differ from the model's by {difference:.2g}, so it is withheld; "
            "use the card's other example, and please report this with the job"
        )


def _difference(classifier: Classifier, file: Path) -> float:
    """Of the logits too, as a share of their size, since made-up pictures may get scores of 0 or 1."""
    session, differences = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"]), []
    for seed, (height, width) in enumerate(CHECKED_SHAPES):
        coarse = np.random.default_rng(seed).integers(0, 256, (9, 9, 3), dtype=np.uint8)
        picture, inputs = Image.fromarray(coarse).resize((width, height)), {}
        groups = [*classifier.head.shifts][:1] or None
        if groups:
            inputs["group"] = np.zeros(1, dtype=np.int64)
        found = session.run(["scores"], {"pixels": np.asarray(picture)[None], **inputs})[0].ravel()
        expected = classifier.decide(classifier.read_images([picture]), groups)[0].ravel()
        ours, theirs = (torch.tensor(of).logit(1e-12) for of in (expected, found))
        differences += [*np.abs(found - expected), *((ours - theirs).abs() / (4 + ours.abs())).tolist()]
    return float(np.max(differences))
