"""A tower's frozen first blocks run once, and that changes no result."""

import errno
import json
import shutil
from collections import namedtuple

import numpy as np
import open_clip
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fairray import Listener, RunFolder, clear_cache, list_cache, override_job
from fairray.data import row_cache
from fairray.data.manifest import load_dataset
from fairray.experiments import stages
from fairray.experiments.executor import Executor
from fairray.experiments.run import perform
from fairray.experiments.workspace import Run, Workspace
from fairray.model.open_clip_bodies import TimmVitBody
from fairray.storage.files import cache_folder
from fairray.training.batches import Batches
from fairray.training.embedding import Embedder
from fairray.training.inputs import HiddenStates, Pixels, Tokens
from tests.support import cut, edited_manifest, predictions, train_briefly, zeroed
from tests.training.gradients import assert_same_gradients, step_gradients
from tests.training.preparation import prepared, started

LAST = ("model.train_image=1", "model.train_text=1")
# Of the tiny model: five positions of 32 floats.
IMAGE_BYTES = 5 * 32 * 4


class Told(Listener):
    def __init__(self):
        self.lines, self.totals = [], {}

    def say(self, message):
        self.lines.append(message)

    def stage(self, name, total, done=0):
        self.totals[name] = total
        return super().stage(name, total, done)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FAIRRAY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def prepare(job):
    return stages.prepare(job, load_dataset(job), Workspace(None, told := Told())).inputs, told


def with_free_bytes(monkeypatch, free):
    monkeypatch.setattr("shutil.disk_usage", lambda path: namedtuple("Usage", "free")(free))


def assert_same_without_the_cache(job, dataset, inputs, encoder):
    """The cache is in float32, and both steps are in float64."""
    plain = inputs.without_hidden_states()
    assert (type(inputs.images), type(inputs.texts)) == (HiddenStates, HiddenStates)
    found, expected = (step_gradients(job, dataset, each, encoder) for each in (inputs, plain))
    assert found.keys() == expected.keys()
    whole = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= 1e-4 * gradient.norm() + 1e-7 * whole, name
    rows = np.arange(0, len(dataset), 7)
    scored = (Embedder(job, encoder, each).embed_rows(rows, each.text_ids[rows]) for each in (inputs, plain))
    torch.testing.assert_close(*scored, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["tiny", "tiny-sigmoid", "clip", "plip", "siglip"])
def test_gradients_and_embeddings_are_those_of_the_whole_towers(make_job, zoo, name):
    model = f"model.name={name}" if "tiny" in name else f"model={{name: {zoo / name}}}"
    job, *rest = prepared(make_job(model, *LAST, "data.text={note} of {patient}", "train.batch_size=23"))
    assert_same_without_the_cache(job, *rest)
    saving = ["train.micro_batch_size=8", "train.activation_checkpointing=true", "model.dropout=0.2"]
    assert_same_without_the_cache(override_job(job, saving), *rest)


@pytest.fixture
def variant(tmp_path):
    def named(name, vision, text):
        config = open_clip.get_model_config("tiny")
        config["vision_cfg"] |= vision
        config["text_cfg"] |= text
        (tmp_path / f"{name}.json").write_text(json.dumps(config))
        open_clip.add_model_config(tmp_path / f"{name}.json")
        return f"model.name={name}"

    return named


def test_so_are_those_of_open_clips_other_poolings_and_blocks(make_job, variant):
    model = variant("tiny-averaged", {"pool_type": "avg", "layers": 4}, {"qk_norm": True, "layers": 4})
    job = make_job(model, "model.train_image=2", "model.train_text=2", "train.activation_checkpointing=true")
    assert_same_without_the_cache(*prepared(job))


def test_so_are_those_of_windows_unless_there_are_more_than_training_reads(make_job, manifest, tmp_path):
    notes = edited_manifest(
        manifest, tmp_path / "rows.csv", lambda rows: rows.assign(note="seen again " * 9 + rows.note)
    )
    job = make_job(notes, *LAST, "data.long_texts=window", "train.epochs=20")
    assert_same_without_the_cache(*prepared(job))
    assert type(prepare(override_job(job, ["train.epochs=1"]))[0].texts) is Tokens


@pytest.mark.slow
@pytest.mark.parametrize("model", ["model.name=tiny", "model.name=tiny-sigmoid", "model={name: ZOO/clip}"])
def test_the_last_blocks_compile(make_job, zoo, model):
    job, *rest = prepared(make_job(model.replace("ZOO", str(zoo)), *LAST, "train.batch_size=24"))
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        compiled = step_gradients(override_job(job, ["train.compile=true"]), *rest)
    assert_same_gradients(compiled, step_gradients(job, *rest))


def test_a_step_computes_none_of_the_frozen_blocks(make_job):
    job, dataset, inputs, encoder = prepared(make_job("model.train_image=1", "model.train_text=none"))

    def flops(inputs):
        batch = Batches(job, dataset, inputs).at(0)
        with FlopCounterMode(display=False) as counter:
            Embedder(job, encoder, inputs)(batch)
        return counter.get_flop_counts()["Global"][torch.ops.aten.addmm] / len(batch.images)

    # The linear maps of one block, on five positions.
    assert flops(inputs.without_hidden_states()) - flops(inputs) == 2 * 5 * 12 * 32 * 32


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precisions_start_from_the_same_float32_states(make_job, precision):
    job, dataset, inputs, encoder = prepared(make_job(*LAST, f"train.precision={precision}"))
    assert inputs.files() == prepare(make_job(*LAST))[0].files()
    cached, plain = (
        next(started(job, dataset, each, encoder)[1]).metrics["loss"]
        for each in (inputs, inputs.without_hidden_states())
    )
    assert cached == pytest.approx(plain, rel=0.01)


@pytest.mark.parametrize(
    "reason",
    [
        "train.augment=true",
        "model.train_image=2",
        "model.train_image=lora",
        "model.name=tiny-resnet",
        "model.name=tiny-eva",
    ],
)
def test_other_image_towers_read_pixels(make_job, reason):
    assert type(prepare(make_job(*LAST, reason))[0].images) is Pixels


def test_so_does_one_that_drops_patches(make_job, variant):
    inputs, _ = prepare(make_job(*LAST, variant("tiny-dropping", {"patch_dropout": 0.5}, {})))
    assert (type(inputs.images), type(inputs.texts)) == (Pixels, HiddenStates)


@pytest.mark.parametrize(
    "block", [lambda body, block, hidden: hidden, lambda body: body.renamed], ids=["wrong", "failing"]
)
def test_so_does_one_whose_parts_do_not_give_its_librarys_features(make_job, monkeypatch, block):
    monkeypatch.setattr(TimmVitBody, "_block", block)
    assert type(prepare(make_job(*LAST, "model.name=tiny-sigmoid"))[0].images) is Pixels


def test_workers_with_gpus_run_the_blocks_themselves(make_job):
    class OnGpus(Executor):
        def device(self, job):
            return "cuda"

    job = make_job(*LAST)
    assert type(stages.prepare(job, load_dataset(job), Workspace(OnGpus())).inputs.images) is Pixels


def test_trials_share_inputs_only_if_they_augment_alike(make_job, tmp_path):
    workspace = Workspace()
    for augment in ("false", "true"):
        job = make_job(*LAST, "train.epochs=1", f"train.augment={augment}")
        assert perform(
            Run(job, RunFolder(tmp_path / augment), last_stage="score", tracked=False), workspace
        ).finished


def test_folds_share_the_states_and_other_weights_do_not(make_job, cache):
    inner, told = prepare(make_job(*LAST, "data.inner_hold_out={fold: 1, of: 3}"))
    assert told.totals["Encoding images"] == len(inner.images.cached) == 320
    whole, told = prepare(make_job(*LAST))
    assert told.totals["Encoding images"] == 80
    assert told.lines[0] == "The image tower's first block ran once; the cache holds 256.0 kB for 400 images."
    fold, told = prepare(make_job(*LAST, "data.hold_out={fold: 2, of: 3}", "fairness.lambda=0"))
    assert fold.files() == whole.files() and not any("Encoding" in stage for stage in told.totals)
    assert not set(prepare(make_job(*LAST, "train.seed=1"))[0].files()) & set(whole.files())
    assert (
        2 * 400 * IMAGE_BYTES < list_cache()["kinds"]["blocks"]["bytes"] == clear_cache(["blocks"])["bytes"]
    )


@pytest.mark.parametrize("damage", [cut, zeroed])
def test_damage_costs_one_file(make_job, cache, damage):
    images, rows = prepare(make_job(*LAST))[0].images, np.arange(400)
    expected = images(rows)
    damage(max(images.cached.paths, key=lambda path: path.stat().st_size))
    inputs, told = prepare(make_job(*LAST))
    assert told.totals["Encoding images"] == 128 and inputs.images(rows).equal(expected)


def failing_at_the_third_file(monkeypatch, error):
    seal, sealed = row_cache.seal, []

    def failing(path):
        sealed.extend([path] * (path.parents[1].name == "blocks"))
        if len(sealed) == 3:
            raise error
        seal(path)

    monkeypatch.setattr(row_cache, "seal", failing)


def test_encoding_goes_on_after_an_interruption(make_job, cache, monkeypatch):
    failing_at_the_third_file(monkeypatch, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        prepare(make_job(*LAST))
    assert prepare(make_job(*LAST))[1].totals["Encoding images"] == 400 - 2 * 128


def test_a_quota_that_ends_midway_gets_its_room_back(make_job, cache, monkeypatch):
    failing_at_the_third_file(monkeypatch, OSError(errno.EDQUOT, "Disk quota exceeded"))
    inputs, told = prepare(make_job("model.train_image=1"))
    assert type(inputs.images) is Pixels and "no room" in told.lines[0]
    assert not list_cache()["kinds"]["blocks"]["bytes"]


def test_without_room_a_run_says_so_and_resumes_to_the_same_result(make_job, cache, tmp_path, monkeypatch):
    def interrupt(epoch):
        raise KeyboardInterrupt

    job = make_job("model.train_image=1", "train.epochs=2", "evaluation.select=last")
    whole = train_briefly(job, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        train_briefly(job, tmp_path / "cut", stop_after=interrupt)
    shutil.rmtree(cache / "blocks")
    with_free_bytes(monkeypatch, 2 * 400 * IMAGE_BYTES - 1)
    resumed = train_briefly(job, tmp_path / "cut", told := Told())
    assert f"will run in every step: {cache} has no room to spare for 256.0 kB" in " ".join(told.lines)
    np.testing.assert_allclose(predictions(resumed).score, predictions(whole).score, atol=1e-4)


@pytest.mark.parametrize("free", [10**9, 1000])
def test_a_node_copies_the_states_or_without_room_the_pixels(make_job, tmp_path, monkeypatch, free):
    ray = pytest.importorskip("ray")
    from fairray.cluster import relay
    from fairray.training.worker import TrainingTask

    job, dataset, inputs, encoder = prepared(make_job(*LAST))
    wanted = inputs if free > 1000 else inputs.without_hidden_states()
    task = TrainingTask(job, RunFolder(tmp_path), None, dataset, inputs, encoder)
    shards = relay._Shards(cache_folder())
    monkeypatch.setenv("FAIRRAY_CACHE", str(node := tmp_path / "node"))
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    with_free_bytes(monkeypatch, free)
    received = relay._receive(task, shards).inputs
    assert (
        sorted(received.files()) == sorted(node.glob("*/*/*.arrow")) == sorted(wanted.relocated(node).files())
    )
    assert received.images(np.arange(400)).equal(wanted.images(np.arange(400)))
    assert ["has no room" in event for event in task.folder.events()] == [True] * (wanted is not inputs)
