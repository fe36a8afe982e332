"""Models in transformers' format, against transformers itself."""

import json
import math
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import fairray
from fairray.config.towers import Model
from fairray.model.loading import load_backend
from fairray.model.trainable import TrainableModel
from fairray.tracking.client import import_mlflow
from fairray.training.embedding import Embedder
from tests.formats.write_sample import interrupted_after
from tests.model.zoo import in_hub_cache
from tests.support import edited_manifest, predictions, train_briefly
from tests.training.preparation import prepared, started

SIGLIP = "google/siglip-base-patch16-224"


@pytest.mark.parametrize("trained", ["all", "projection"])
@pytest.mark.parametrize("name", ["clip", "plip", "siglip", pytest.param(SIGLIP, marks=pytest.mark.slow)])
def test_before_a_step_embeddings_and_logits_are_those_of_transformers(
    make_job, manifest, zoo, tmp_path, name, trained
):
    source = name if name == SIGLIP else zoo / name
    Image.effect_noise((90, 50), 60).resize((300, 170)).save(tmp_path / "wide.png")
    rows = edited_manifest(
        manifest,
        tmp_path / "rows.csv",
        lambda rows: rows[:4].assign(image=[*rows.image[:3], tmp_path / "wide.png"]),
    )
    job = make_job(rows, f"model={{name: {source}, train_image: {trained}, train_text: {trained}}}")
    _, dataset, inputs, encoder = prepared(job)
    images, texts, _ = Embedder(job, encoder, inputs).embed_rows(np.arange(4), inputs.text_ids)
    logits = encoder.log_scale.exp() * images @ texts.T + (0 if encoder.bias is None else encoder.bias)

    pictures = [Image.open(manifest.parent / image).convert("RGB") for image in dataset.images]
    given = transformers.AutoImageProcessor.from_pretrained(source)(pictures, return_tensors="pt")
    padding = {"padding": "max_length", "max_length": 64} if "siglip" in name else {"padding": True}
    tokens = transformers.AutoTokenizer.from_pretrained(source)(list(dataset.texts), **padding).input_ids
    with torch.no_grad():
        theirs = transformers.AutoModel.from_pretrained(source)(torch.tensor(tokens), **given)
    expected = (theirs.image_embeds, theirs.text_embeds, theirs.logits_per_image)
    torch.testing.assert_close((images, texts, logits), expected, atol=1e-4, rtol=0, check_dtype=False)


def test_no_service_is_asked_to_convert_pickled_weights(zoo, hub, monkeypatch):
    shutil.copytree(zoo / "plip", in_hub_cache(hub, "someone/pickled"))
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    # transformers believes that it is online, while the hub's client stays offline.
    monkeypatch.setattr("transformers.modeling_utils.is_offline_mode", lambda: False)
    monkeypatch.setattr("transformers.modeling_utils.has_file", lambda *arguments, **options: False)
    monkeypatch.setattr("transformers.modeling_utils.Thread", conversion := Mock())
    transformers.AutoModel.from_pretrained("someone/pickled")
    assert conversion.call_count == 1
    load_backend(Model(name="someone/pickled"), 0)
    assert conversion.call_count == 1


def test_siglip_2_reads_lower_case_and_so_does_its_exported_tokenizer(zoo, tmp_path):
    settings = Model(name=f"local-dir:{zoo / 'siglip2'}")
    model = TrainableModel(load_backend(settings, 0), settings)
    given = transformers.AutoTokenizer.from_pretrained(zoo / "siglip2")
    expected = given("an oct scan", padding="max_length", max_length=64, padding_side="right").input_ids
    assert model.tokenize(["An OCT scan"])[0].tolist() == [expected] != [given("An OCT scan").input_ids]
    model.save(tmp_path)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert exported("An OCT scan", padding="max_length") == {"input_ids": expected}


@pytest.mark.parametrize(("contrastive", "limit"), [("null", math.inf), ("softmax", 4.765)])
def test_only_the_softmax_loss_limits_the_temperature(make_job, zoo, contrastive, limit):
    job = make_job(f"model={{name: {zoo / 'siglip'}}}", f"train.contrastive={contrastive}")
    objective, steps = started(*prepared(job))
    encoder = objective.embedder.encoder
    encoder.log_scale.data.fill_(5)
    assert next(steps).metrics["temperature"] == pytest.approx(math.exp(-5))
    assert encoder.log_scale.item() == pytest.approx(min(5, limit), abs=0.003)
    assert (encoder.bias is None) == (contrastive == "softmax")


def test_open_clips_siglip_is_exported_with_the_bias_that_it_learnt(make_job, tmp_path):
    job = make_job(
        "model.name=tiny-sigmoid", "model.train_image=projection", "train.epochs=1", "evaluation.test=false"
    )
    run = fairray.train(job, tmp_path, local=True)
    learnt = load_file(run.checkpoint_folder / "epoch-0001.safetensors")["bias"]
    assert load_file(run.model_folder / "open_clip_model.safetensors")["logit_bias"] == learnt != -10


def test_a_comparison_says_when_its_runs_had_different_losses(make_job, zoo, tmp_path):
    model = f"model={{name: {zoo / 'siglip'}, train_image: projection, train_text: none}}"
    for loss in ("softmax", "null"):
        train_briefly(make_job(model, "train.epochs=1", f"train.contrastive={loss}"), tmp_path / loss)
    compared = fairray.compare(tmp_path / "softmax", tmp_path / "null", out=tmp_path / "compared")
    assert any("some with the sigmoid loss" in caveat for caveat in compared.caveats)


@pytest.mark.slow
def test_a_run_resumes_and_its_model_is_evaluated_served_and_loaded_by_the_pipeline(
    make_job, manifest, zoo, tmp_path, command
):
    job = make_job(f"model={{name: {zoo / 'siglip'}, train_image: 1, train_text: lora}}", "train.epochs=2")
    judged = predictions(train_briefly(job, tmp_path / "whole"))
    with interrupted_after(4):
        train_briefly(job, tmp_path / "run")
    run = fairray.train(job, tmp_path / "run", local=True)
    assert run.events()[-1].startswith("Resuming at step 4 ")
    np.testing.assert_array_equal(predictions(run).score, judged.score)

    again = fairray.evaluate(run.path, make_job(), tmp_path / "again")
    np.testing.assert_allclose(predictions(again).score, judged.score, atol=1e-4)
    files = [manifest.parent / name for name in judged.image[:4]]
    printed = json.loads(command("predict", run.path, *files, "--json"))
    np.testing.assert_allclose([row["score"] for row in printed], judged.score[:4], atol=1e-4)
    served = import_mlflow().pyfunc.load_model(fairray.register(run.path, "siglip"))
    answer = served.predict({"image": [file.read_bytes() for file in files]})
    np.testing.assert_allclose(answer.score, judged.score[:4], atol=1e-4)

    classify = transformers.pipeline("zero-shot-image-classification", model=str(run.model_folder))
    prompts = [prompt for (prompt,) in job.data.prompts.values()]
    sigmoids = {
        each["label"]: each["score"] for each in classify(str(files[0]), prompts, hypothesis_template="{}")
    }
    logits = torch.tensor([sigmoids[prompt] for prompt in prompts]).logit()
    assert logits.softmax(dim=0)[1].item() == pytest.approx(judged.score[0], abs=1e-3)
