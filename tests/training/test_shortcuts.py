"""Whatever saves time or memory gives the plain path's gradients."""

from dataclasses import replace

import numpy as np
import open_clip
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fairray import override_job
from fairray.model.loading import load_backend
from fairray.model.open_clip_bodies import ClipBody, NativeBody, OpenClipBody
from fairray.training.batches import Batches
from fairray.training.embedding import Embedder
from fairray.training.inputs import normalized
from tests.training.gradients import assert_same_gradients, step_gradients
from tests.training.preparation import prepared, started

EVERY_TERM = ("fairness.score=decision", "train.label_loss=0.5", "train.group_dro=0.1", "model.dropout=0.2")


@pytest.fixture(scope="module")
def tiny(make_job):
    return prepared(make_job("data.text={note} of {patient}", "train.batch_size=23"))


def changed(case, *overrides):
    return override_job(case[0], overrides), *case[1:]


@pytest.mark.parametrize("terms", [("fairness.score=pair",), EVERY_TERM], ids=["published", "every term"])
@pytest.mark.parametrize(
    "shortcut",
    [
        ("train.micro_batch_size=11",),
        ("train.activation_checkpointing=true",),
        ("train.micro_batch_size=8", "train.activation_checkpointing=true"),
    ],
    ids=" ".join,
)
def test_a_setting_that_saves_memory_changes_no_gradient(tiny, terms, shortcut):
    assert_same_gradients(
        step_gradients(*changed(tiny, *terms, *shortcut)), step_gradients(*changed(tiny, *terms))
    )


@pytest.mark.parametrize(
    "model",
    [
        ("model.name=tiny-coca",),
        ("model.train_image=lora", "model.train_text=1"),
        ("model={name: ZOO/clip}",),
        ("model={name: ZOO/siglip, train_image: lora, train_text: 1}",),
    ],
)
def test_they_change_none_in_other_towers(make_job, zoo, model):
    case = prepared(make_job(*(each.replace("ZOO", str(zoo)) for each in model), "train.batch_size=23"))
    saving = changed(case, "train.micro_batch_size=8", "train.activation_checkpointing=true")
    assert_same_gradients(step_gradients(*saving), step_gradients(*case))


def test_micro_batches_replay_the_dropout_inside_a_tower(tiny):
    job, dataset, inputs, encoder = changed(tiny, "train.micro_batch_size=8")
    encoder, seen = encoder.copy_to(torch.device("cpu")), []
    dropout = encoder.image.body.tower.patch_dropout = torch.nn.Dropout(0.5)
    dropout.register_forward_hook(lambda module, _, output: seen.append(output == 0))
    Embedder(job, encoder, inputs).train()(Batches(job, dataset, inputs).at(0)).images.sum().backward()
    second, third, first, third_again, second_again = seen
    assert torch.equal(second, second_again) and torch.equal(third, third_again)
    assert not torch.equal(first, second)


def test_the_settings_that_save_memory_keep_less_for_the_backward_pass(tiny):
    def kept(*overrides):
        job, dataset, inputs, encoder = changed(tiny, *overrides)
        embedder, sizes = Embedder(job, encoder.copy_to(torch.device("cpu")), inputs).train(), {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        batch = Batches(job, dataset, inputs).at(0)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            embedder(batch)
        given = {tensor.data_ptr() for tensor in (batch.images, *embedder.parameters())}
        return sum(size for address, size in sizes.items() if address not in given)

    assert kept("train.micro_batch_size=4") < kept() / 3
    assert kept("train.activation_checkpointing=true") < 0.7 * kept()


def test_trimmed_shared_texts_and_a_last_block_of_one_token_give_open_clips_gradients(make_job):
    job, dataset, inputs, encoder = prepared(make_job("train.batch_size=23"))
    assert isinstance(encoder.image.body, ClipBody) and isinstance(encoder.text.body, ClipBody)
    batch, clip = Batches(job, dataset, inputs).at(0), load_backend(job.model, 0)
    tokens = torch.zeros(23, 16, dtype=torch.long)
    tokens[:, : batch.texts.shape[1]] = batch.texts[batch.text_index]
    assert len(batch.texts) < 10 and len(set(tokens.argmax(dim=1).tolist())) > 1 and batch.texts.shape[1] < 16

    model, encoder = clip.module.double(), encoder.double()
    pixels = normalized(batch.images, inputs.images.mean, inputs.images.std)
    open_clip.ClipLoss()(*model(pixels.double(), tokens)).backward()
    images, texts, _ = Embedder(job, encoder, inputs)(batch)
    open_clip.ClipLoss()(images, texts, encoder.log_scale.exp()).backward()
    expected = {
        "log_scale": model.logit_scale.grad,
        "image.projection.weight": model.visual.proj.grad.T,
        "text.projection.weight": model.text.text_projection.grad.T,
    }
    for side, tower in (("image", model.visual), ("text", model.text)):
        for name, weight in tower.named_parameters():
            if name not in ("proj", "text_projection"):
                expected[f"{side}.body.tower.{name}"] = weight.grad
    assert_same_gradients({name: weight.grad for name, weight in encoder.trainable().items()}, expected)


def test_a_tower_that_reads_every_token_keeps_open_clips_pass(make_job):
    encoder = prepared(make_job("model.name=tiny-coca"))[3]
    assert (type(encoder.image.body), type(encoder.text.body)) == (NativeBody, OpenClipBody)


def test_no_backward_pass_runs_through_frozen_blocks(make_job):
    def backward_flops(trained):
        encoder = prepared(make_job(f"model.train_image={trained}"))[3]
        body = encoder.image.body
        features = body(torch.randn(2, 3, 32, 32))
        with FlopCounterMode(display=False) as counter:
            features.sum().backward()
        return counter.get_total_flops()

    # Of the last block: keys and values of 5 tokens, and the rest of one; then both of their gradients.
    assert backward_flops(1) == 2 * 2 * 2 * 32 * 32 * (5 * 2 + 10) < backward_flops("all") / 4


@pytest.mark.slow
@pytest.mark.parametrize(("model", "lengths"), [("tiny", (9, 13, 16)), ("tiny-coca", (16, 16, 16))])
def test_compiling_changes_no_gradient_and_happens_once_for_all_texts(make_job, model, lengths):
    """CoCa's texts are never trimmed, so only their number varies."""
    plain = prepared(make_job(f"model.name={model}", "train.batch_size=24"))
    compiled = changed(plain, "train.compile=true", "train.micro_batch_size=12")
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        assert_same_gradients(step_gradients(*compiled), step_gradients(*plain))
    objective, batch = started(*compiled)[0].train(), Batches(*compiled[:3]).at(0)
    with torch.compiler.set_stance(force_backend="aot_eager"):
        objective(batch).total.backward()
        compilations = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        for count, length in zip((9, 10, 11), lengths, strict=True):
            texts = torch.from_numpy(np.random.default_rng(0).integers(1, 1000, (count, length)))
            objective(replace(batch, texts=texts)).total.backward()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == compilations > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_transformers_towers_compile_and_take_half_precision(make_job, zoo, name):
    plain = prepared(make_job(f"model={{name: {zoo / name}}}", "train.batch_size=24"))
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        assert_same_gradients(step_gradients(*changed(plain, "train.compile=true")), step_gradients(*plain))
    half, whole = (
        next(started(*case)[1]).metrics["loss"]
        for case in (changed(plain, "train.precision=bfloat16"), plain)
    )
    assert half == pytest.approx(whole, rel=0.05) and half != whole
