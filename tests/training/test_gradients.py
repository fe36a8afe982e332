import numpy as np
import open_clip
import pytest
import torch
import transformers

from fairray import override_job, sinkhorn_distance
from fairray.cluster.connection import LOOPBACK_INTERFACE
from fairray.data.manifest import load_dataset
from fairray.model.loading import load_backend
from fairray.training.batches import Batches
from fairray.training.device import Stopwatch
from fairray.training.inputs import normalized
from fairray.training.objective import FairnessTerm
from tests.support import FROZEN, edited_manifest
from tests.training.gradients import assert_same_gradients, in_groups_of_three_two_and_one, step_gradients
from tests.training.preparation import prepared

CASES = {
    "published": ("fairness.score=pair",),
    "micro-batches": ("train.micro_batch_size=7", "data.text={image}"),
    "augmented": ("train.augment={flip: both, brightness: 0.2}", "train.micro_batch_size=7"),
    "last blocks": ("model.train_image=1", "model.train_text=1", "train.micro_batch_size=7"),
    "fewer tokens": ("model.train_image=1", "train.token_dropout=0.5", "train.micro_batch_size=7"),
    "own loss": (*FROZEN, "train.own_loss=tests.training.gradients:spread_of_clinics"),
    "batch norm": ("model.name=tiny-resnet",),
    "cached with dropout": (*FROZEN, "model.dropout=0.3"),
    "siglip, repeated texts": (
        "model={name: ZOO/siglip, train_image: projection}",
        "train.micro_batch_size=7",
    ),
    "clip with a sigmoid": ("model={name: ZOO/clip, train_image: lora}", "train.contrastive=sigmoid"),
    "siglip alone": ("model={name: ZOO/siglip}", "data.text={image}", "fairness.lambda=0"),
    "every term": (
        *(
            "fairness.score=decision",
            "fairness.given_label=true",
            "fairness.attributes={clinic: 1, clinic & sex: 2}",
        ),
        *("train.label_loss=0.5", "train.group_dro=0.1", "train.sampling=balanced"),
    ),
}


@pytest.fixture(scope="module")
def cases(make_job, manifest, zoo, tmp_path_factory):
    """Batches of 61 rows, which neither 2 nor 3 divides, with one row of a rare clinic."""
    row = load_dataset(make_job()).rows_of("train")[0]
    path = tmp_path_factory.mktemp("rare") / "rows.csv"
    rare = edited_manifest(
        manifest, path, lambda rows: rows.assign(clinic=rows.clinic.mask(rows.index == row, "rare"))
    )
    return {
        name: prepared(
            make_job(rare, "fairness.lambda=3", *(each.replace("ZOO", str(zoo)) for each in overrides))
        )
        for name, overrides in CASES.items()
    }


@pytest.fixture(scope="module")
def gathered(cases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    torch.save(cases, folder / "cases")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
        # The libraries are then imported once, and not by each worker.
        torch.multiprocessing.set_forkserver_preload(["open_clip", "peft", "transformers.models.siglip"])
        torch.multiprocessing.start_processes(
            in_groups_of_three_two_and_one, (folder,), nprocs=3, start_method="forkserver"
        )
    return folder


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("case", CASES)
def test_every_worker_gets_the_single_process_gradients(cases, gathered, case, workers):
    job, *rest = cases[case]
    expected = step_gradients(override_job(job, ["train.micro_batch_size=null"]), *rest)
    for rank in range(workers):
        assert_same_gradients(torch.load(gathered / f"{workers}-{rank}")[case], expected)


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_the_sigmoid_loss_and_its_gradients_are_those_of_transformers(cases, gathered, zoo, workers):
    job, dataset, inputs, _ = cases["siglip alone"]
    batch = Batches(job, dataset, inputs).at(1)
    assert len(batch.texts) == 61 + len(inputs.prompt_ids)
    model = transformers.AutoModel.from_pretrained(zoo / "siglip").double()
    pixels = normalized(batch.images, inputs.images.mean, inputs.images.std).double()
    loss = model(batch.texts[batch.text_index], pixels, return_loss=True).loss
    loss.backward()
    expected = {"log_scale": model.logit_scale.grad[0], "bias": model.logit_bias.grad[0]}
    for side, tower in (("image", model.vision_model), ("text", model.text_model)):
        expected |= {f"{side}.body.tower.{name}": weight.grad for name, weight in tower.named_parameters()}
    expected = {name.replace("text.body.tower.head", "text.projection"): of for name, of in expected.items()}
    for rank in range(workers):
        assert_same_gradients(torch.load(gathered / f"{workers}-{rank}")["siglip alone"], expected)
        assert torch.load(gathered / f"loss-{workers}-{rank}")["siglip alone"] == pytest.approx(loss.item())


def test_the_rare_group_is_on_one_worker_only(cases):
    job, dataset, inputs, _ = cases["published"]
    clinics = Batches(job, dataset, inputs).at(1).groups["clinic"]
    assert (clinics == dataset.attributes["clinic"].names.index("rare")).sum() == 1


def test_the_step_is_the_published_objective_on_plain_open_clip(make_job):
    """No trimming, no shared texts, no detached projections: open_clip's model and loss as they come."""
    job, dataset, inputs, _ = case = prepared(
        make_job(
            "data.text={image}",
            "train.batch_size=240",
            "fairness.lambda=30",
            "fairness.standardize=false",
            "fairness.score=pair",
        )
    )
    clip, rows = load_backend(job.model, 0), dataset.rows_of("train")
    model = clip.module.double()
    images, texts, scale = model(inputs.images(rows).double(), clip.tokenizer(list(dataset.texts[rows])))
    scores, clinics = (images * texts).sum(dim=1), dataset.attributes["clinic"].codes[rows]
    penalty = sum(sinkhorn_distance(scores, scores[clinics == code], epsilon=0.05) for code in (0, 1))
    (open_clip.ClipLoss()(images, texts, scale) + 30 * penalty).backward()
    expected = {
        "log_scale": model.logit_scale.grad,
        "image.body.tower.conv1.weight": model.visual.conv1.weight.grad,
        "image.projection.weight": model.visual.proj.grad.T,
        "text.body.tower.positional_embedding": model.text.positional_embedding.grad,
    }
    found = step_gradients(*case)
    assert_same_gradients({name: found[name] for name in expected}, expected)


def test_variants_penalise_the_scores_and_rows_that_they_name(make_job, cases):
    batch = Batches(*cases["cached with dropout"][:3]).at(0)
    images, texts, classes = torch.randn(
        3, 61, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    clinics, weights = batch.groups["clinic"], torch.from_numpy(batch.weights)

    def penalty(*overrides):
        job = make_job(
            "fairness.score=pair", "fairness.standardize=false", "fairness.distance=wasserstein", *overrides
        )
        return FairnessTerm(job, Stopwatch(images.device))(images, texts, classes[:2], batch).read().value

    def reference(scores, rows):
        from scipy.stats import wasserstein_distance

        members = [rows & (clinics == code) for code in np.unique(clinics[rows])]
        return sum(wasserstein_distance(scores[rows], scores[m], weights[rows], weights[m]) for m in members)

    pair, margin, every_row = (
        (images * texts).sum(dim=1),
        images @ (classes[1] - classes[0]),
        np.ones(61, bool),
    )
    assert penalty("fairness.attributes={clinic: 3}") == pytest.approx(3 * reference(pair, every_row))
    by_label = np.mean([reference(margin, batch.labels == label) for label in (0, 1)])
    assert penalty("fairness.score=decision", "fairness.given_label=true") == pytest.approx(by_label)
    by_shard = np.mean([reference(pair, rows) for rows in (np.arange(61) < 31, np.arange(61) >= 31)])
    assert penalty("fairness.scope=shard", "cluster.workers=2") == pytest.approx(by_shard)


def test_no_decay_on_norms_biases_or_temperature(cases):
    from fairray.training.loop import create_optimizer

    job, _, _, encoder = cases["published"]
    groups = create_optimizer(
        encoder, job.train.model_copy(update={"tower_learning_rate": 1e-6})
    ).param_groups
    settings = {
        name: (group["weight_decay"], group["peak_lr"]) for group in groups for name in group["param_names"]
    }
    assert settings["log_scale"] == (0, 2e-3) and settings["image.projection.weight"] == (0.1, 2e-3)
    assert settings["image.body.tower.conv1.weight"] == (0.1, 1e-6)
    assert {decay for name, (decay, _) in settings.items() if "ln_" in name or name.endswith("bias")} == {0}
