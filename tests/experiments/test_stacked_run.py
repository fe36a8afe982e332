import json
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sklearn.metrics import balanced_accuracy_score

import fairray
from fairray import UserError
from fairray.evaluation.predictions import read_predictions
from fairray.experiments.comparison import compare_runs
from fairray.experiments.run import perform
from fairray.experiments.stages import prepare
from fairray.experiments.workspace import Run, Workspace
from fairray.model.layers import Layer
from fairray.training.loop import create_optimizer
from fairray.training.probes import kinds_of
from tests.model.zoo import VISION, write_siglip
from tests.support import FROZEN, predictions, train_briefly

STACKED = ("fairness.method=refit", "fairness.lambda=0.3", "fairness.epsilon=1")
# Of four patches by four.
CENTRE = [5, 6, 9, 10]


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    """Of four blocks and 16 tokens."""
    folder = tmp_path_factory.mktemp("models") / "siglip"
    write_siglip(folder, vision_config=VISION | {"num_hidden_layers": 4, "patch_size": 8})
    return folder


def by_the_card(model_folder, files):
    """The scores from plain transformers and fairray.json, as the model's card describes them."""
    head = json.loads((model_folder / "fairray.json").read_text())["head"]
    model = transformers.AutoModel.from_pretrained(model_folder)
    pixels = transformers.AutoImageProcessor.from_pretrained(model_folder)(
        [*map(Image.open, files)], return_tensors="pt"
    )
    with torch.no_grad():
        output = model.vision_model(pixels.pixel_values, output_hidden_states=True)
    tokens = {layer: CENTRE if layer in head["centres"] else slice(None) for layer in head["layers"]}
    means = [output.hidden_states[layer][:, own].mean(dim=1) for layer, own in tokens.items()]
    read, scores = (
        torch.cat([torch.nn.functional.normalize(output.pooler_output), *means], dim=1).double(),
        [],
    )
    for probe in head["probes"]:
        shares = (read @ read.new_tensor(probe["weights"]).T + read.new_tensor(probe["bias"])).softmax(dim=1)
        if "classes" in probe:
            shares = (shares @ torch.eye(2).double()[probe["classes"]]).log()
            shares -= shares.mean(dim=1, keepdim=True)
        scores.append(shares)
    logits = torch.cat(scores, dim=1) @ read.new_tensor(head["weights"]).T + read.new_tensor(head["bias"])
    assert head["centres"] == [2]
    return head["layers"], logits.softmax(dim=1)[:, 1].numpy()


@pytest.mark.parametrize(
    ("settings", "layers"),
    [
        (["train.epochs=0"], [1, 2, 3]),
        (["train.contrastive=notes", "train.token_dropout=0.5", "fairness.training_lambda=0.25"], [1, 2]),
    ],
    ids=["frozen", "fine-tuned"],
)
def test_the_model_gives_the_judged_scores_from_layers_that_did_not_train(
    make_job, manifest, siglip, tmp_path, settings, layers
):
    job = make_job(f"model={{name: {siglip}, train_image: 2}}", *STACKED, *settings)
    run = fairray.train(job, tmp_path / "run", local=True)
    rows = predictions(run).query("split == 'test'")
    read, scores = by_the_card(run.model_folder, [manifest.parent / name for name in rows.image])
    assert read == layers and scores == pytest.approx(rows.score.to_numpy(), abs=1e-3)
    assert run.summary().refit.rows == (80 if job.train.epochs else 320)
    assert fairray.load_model(run.path).predict([]).empty


def test_a_fine_tuned_head_learns_from_all_rows_and_is_judged_on_real_scores_alone(
    make_job, manifest, siglip, tmp_path, monkeypatch
):
    monkeypatch.setattr("fairray.training.stand_ins.FEWEST_ROWS_A_WEIGHT", 1)
    monkeypatch.setattr("fairray.training.stand_ins.FEWEST_OF_A_CLASS", 1)
    job = make_job(f"model={{name: {siglip}, train_image: 2}}", *STACKED, "train.contrastive=notes")
    run = fairray.train(job, tmp_path / "run", local=True)
    refit, rows = run.summary().refit, predictions(run).query("split == 'test'")
    validation = predictions(run).query("split == 'validation'")
    assert (refit.rows, len(validation), refit.has_stand_ins) == (320, 80, True)
    judged = balanced_accuracy_score(validation.label, validation.decision)
    assert refit.kept.balanced_accuracy == pytest.approx(judged)
    served = by_the_card(run.model_folder, [manifest.parent / name for name in rows.image])[1]
    assert served == pytest.approx(rows.score.to_numpy(), abs=1e-3)


def test_training_towards_the_notes_starts_fitted_and_lowers_their_loss(make_job, tmp_path):
    job = make_job(*STACKED, "model.train_image=1", "train.contrastive=notes", "train.epochs=5")
    losses = [
        entry.metrics["contrastive"]
        for entry in train_briefly(job, tmp_path).history()
        if entry.kind == "step"
    ]
    dataset = Workspace().dataset(job)
    untaught = np.log(len(kinds_of(dataset.take(dataset.rows_of("train")))[1]))
    assert np.mean(losses[-4:]) < np.mean(losses[:4]) and losses[0] < untaught


def distance_between_clinics(images, texts, labels, groups):
    assert len(images) == len(texts) == len(labels) == len(groups["clinic"])
    return (
        100
        * (images[groups["clinic"] == 0].mean(dim=0) - images[groups["clinic"] == 1].mean(dim=0))
        .square()
        .sum()
    )


def ignored_distance(*batch):
    return distance_between_clinics(*batch).detach()


def test_an_own_loss_gets_every_attribute_and_a_folder_refuses_its_edited_code(
    make_job, tmp_path, monkeypatch
):
    def write(attribute):
        module.write_text(
            f"def loss(images, texts, labels, groups): return images[groups[{attribute!r}] == 0].mean()"
        )
        monkeypatch.delitem(sys.modules, "edited_loss", raising=False)

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    module, job = tmp_path / "edited_loss.py", make_job(*FROZEN, "train.own_loss=edited_loss:loss")
    (unpenalised, *_) = {*job.data.attributes} - {*job.fairness.attributes}
    write(unpenalised)
    assert train_briefly(job, tmp_path / "run").finished
    write("planet")
    with pytest.raises(UserError, match="other code in the module"):
        train_briefly(job, tmp_path / "run")
    with pytest.raises(UserError, match=r"raised KeyError\('planet'\)"):
        train_briefly(job, tmp_path / "other")


def test_runs_are_not_pooled_if_a_loss_that_their_module_imports_was_edited_between_them(
    make_job, tmp_path, monkeypatch
):
    def trained(code, seed):
        (tmp_path / "defining.py").write_text(f"def loss(images, *_):\n    return {code}")
        job = make_job(*FROZEN, "train.own_loss=importing:loss", f"train.seed={seed}")
        return train_briefly(job, tmp_path / str(seed))

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "importing.py").write_text("from defining import loss")
    edited = [trained("images.mean()", 0), trained("images.sum()", 1)]
    control = train_briefly(make_job(*FROZEN, "train.epochs=0"), tmp_path / "control")
    with pytest.raises(UserError, match=r"the code of train\.own_loss changed"):
        compare_runs([control], edited)


def mean_of_nobody(images, texts, labels, groups):
    return images[groups["clinic"] == 99].mean()


def test_an_own_loss_that_is_not_a_number_is_named_as_the_cause(make_job, tmp_path):
    with pytest.raises(UserError, match=r"train\.own_loss returned nan"):
        train_briefly(make_job(*FROZEN, f"train.own_loss={__name__}:mean_of_nobody"), tmp_path)


def test_a_users_own_loss_is_recorded_and_minimised(make_job, tmp_path):
    def last(function):
        job = make_job(
            *FROZEN, f"train.own_loss={__name__}:{function}", "fairness.lambda=0", "train.epochs=6"
        )
        steps = [entry for entry in train_briefly(job, tmp_path / function).history() if entry.kind == "step"]
        return np.mean([entry.metrics["own_loss"] for entry in steps[-4:]])

    assert last("distance_between_clinics") < last("ignored_distance") / 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.own_loss=no_such_module:loss"], "PYTHONPATH"),
        (["train.contrastive=notes"], "refits"),
        ([*STACKED, "train.contrastive=notes", "model.train_text=1"], "train_text: none"),
        (["model.name=tiny-resnet", "train.token_dropout=0.5"], "plain transformer"),
    ],
)
def test_what_cannot_work_is_refused(make_job, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        train_briefly(make_job(*settings), tmp_path)


def test_each_block_learns_at_a_share_of_the_next_ones_rate(make_job, siglip):
    job = make_job(f"model={{name: {siglip}, train_text: none}}", "train.layer_decay=0.5")
    workspace = Workspace()
    optimizer = create_optimizer(prepare(job, workspace.dataset(job), workspace).encoder, job.train)
    shares = {
        name.removeprefix("image.body.tower."): group["peak_lr"] / job.train.learning_rate
        for group in optimizer.param_groups
        for name in group["param_names"]
    }
    assert [shares[f"encoder.layers.{block}.mlp.fc1.weight"] for block in range(4)] == [
        1 / 8,
        1 / 4,
        1 / 2,
        1,
    ]
    assert (shares["embeddings.patch_embedding.weight"], shares["head.probe"]) == (1 / 16, 1)


def test_a_model_is_evaluated_on_the_layers_that_its_own_head_reads(make_job, siglip, tmp_path, monkeypatch):
    job = make_job(f"model={{name: {siglip}}}", *STACKED, "train.epochs=0")
    with monkeypatch.context() as earlier:
        earlier.setattr("fairray.model.blocks.read_layers", lambda blocks: [Layer(1, True), Layer(3)])
        run = perform(Run(job, fairray.RunFolder(tmp_path / "run"), tracked=False), Workspace())
    monkeypatch.setattr("fairray.model.blocks.read_layers", lambda blocks: [Layer(2)])
    scored = make_job(f"model={{name: {run.model_folder}}}", "train.epochs=0", "fairness.method=training")
    again, before = (
        predictions(of).query("split == 'test'") for of in (train_briefly(scored, tmp_path / "again"), run)
    )
    assert again.score.to_numpy() == pytest.approx(before.score.to_numpy(), abs=1e-4)


def test_attributes_may_have_the_names_of_the_decision_and_the_flag(make_job, tmp_path):
    attributes = "data.attributes={clinic: clinic, decision: sex, unfamiliar: clinic}"
    run = train_briefly(make_job(*FROZEN, "train.epochs=1", attributes), tmp_path)
    read = read_predictions(run, "test")
    assert (
        read.unfamiliar is None
        and read.attributes["unfamiliar"].values() == read.attributes["clinic"].values()
    )
    assert set(read.attributes["decision"].values()) == set(predictions(run).decision) - {"yes", "no"}
