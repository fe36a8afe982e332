"""A model that is accepted works, and any other is refused before an image is read."""

import json
import shutil
from contextlib import nullcontext

import numpy as np
import open_clip
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import fairray
from fairray import UserError
from fairray.model.loading import load_backend
from fairray.model.open_clip_backend import OpenClipBackend
from fairray.model.trainable import TrainableModel
from tests.model.zoo import in_hub_cache
from tests.support import edited_manifest, predictions

PROMPTS = ["a healthy scan", "a scan with a lesion"]
TRANSFORMERS = ("clip", "plip", "siglip", "siglip2")
ONE_STEP = {"train.epochs": 1, "train.batch_size": 64, "train.label_loss": 1, "train.warmup_fraction": 0}
# One for each back end and way to train. The others cross these with more architectures.
QUICK_CASES = [
    ("clip", "all", {}),
    ("siglip", "lora", {}),
    ("siglip", 1, {"image_size": 48}),
    ("tiny-sigmoid", "projection", {}),
    ("test_vit.r160_in1k", 1, {"image_size": 32}),
]
FURTHER_CASES = [
    *(("clip", trained, {}) for trained in (1, "lora", "projection")),
    *(("siglip", trained, {}) for trained in ("all", 1, "projection")),
    *((name, 1, {}) for name in ("plip", "siglip2", "tiny-eva", "tiny-convnext", "tiny-resnet", "tiny-coca")),
    *(("tiny-sigmoid", trained, {}) for trained in (1, "lora")),
    *((name, 1, {"image_size": 48}) for name in ("clip", "tiny", "tiny-sigmoid")),
    ("tiny-eva", "projection", {"image_size": 42}),
    ("tiny-resnet", "lora", {}),
    ("siglip", "none", {"train_text": "projection"}),
    ("mobilenetv3_small_050.lamb_in1k", 1, {"image_size": 32}),
]
CASES = [*QUICK_CASES, *(pytest.param(*case, marks=pytest.mark.slow) for case in FURTHER_CASES)]


@pytest.fixture(scope="module")
def few_rows(manifest, tmp_path_factory):
    return edited_manifest(manifest, tmp_path_factory.mktemp("few") / "rows.csv", lambda rows: rows[:80])


@pytest.fixture
def job_with(make_job, few_rows, hub, monkeypatch):
    """Pages and records are slow, and the same for every model."""
    monkeypatch.setattr("fairray.experiments.stages.exporting.write_run_report", lambda *arguments: None)
    monkeypatch.setattr("fairray.experiments.lifecycle.mirrored", lambda *arguments: nullcontext())
    return lambda model, **more: fairray.override_job(
        make_job(few_rows), {"model": model, **ONE_STEP, **more}
    )


def named(zoo, name):
    if name in TRANSFORMERS:
        return {"name": f"local-dir:{zoo / name}"}
    if name.startswith("tiny"):
        return {"name": name, "pretrained": "random"}
    return {"image_tower": name, "text_tower": str(zoo / "bert"), "embedding_size": 8}


@torch.no_grad()
def plain_scores(folder, pictures):
    if (folder / "open_clip_config.json").exists():
        model, transform = open_clip.create_model_from_pretrained(f"local-dir:{folder}")
        images = model.eval().encode_image(torch.stack(list(map(transform, pictures))), normalize=True)
        texts = model.encode_text(open_clip.get_tokenizer(f"local-dir:{folder}")(PROMPTS), normalize=True)
        return (model.logit_scale.exp() * images @ texts.T).softmax(dim=1)[:, 1]
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        PROMPTS, padding="max_length", return_tensors="pt"
    )
    inputs |= transformers.AutoImageProcessor.from_pretrained(folder)(pictures, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(folder)(**inputs).logits_per_image.softmax(dim=1)[:, 1]


@pytest.mark.parametrize(("name", "trained", "more"), CASES, ids=lambda value: str(value or ""))
def test_it_trains_a_step_and_its_own_library_gives_the_scores(
    job_with, zoo, manifest, tmp_path, name, trained, more
):
    job = job_with(named(zoo, name) | {"train_image": trained, "train_text": trained} | more)
    run = fairray.train(job, tmp_path, local=True)
    judged = predictions(run)
    pictures = [Image.open(manifest.parent / image).convert("RGB") for image in judged.image]
    np.testing.assert_allclose(plain_scores(run.model_folder, pictures), judged.score, atol=1e-4)
    assert run.summary().steps == 1 and not np.array_equal(judged.score, judged.initial_score)
    assert (run.model_folder / "open_clip_config.json").exists() == (name not in TRANSFORMERS)
    assert run.summary().contrastive == ("sigmoid" if "sig" in name else "softmax")
    weights = load_file(run.checkpoint_folder / "epoch-0001.safetensors")
    assert any(key.startswith("image.") for key in weights) == (trained != "none")


@pytest.mark.parametrize(
    ("name", "last", "before"),
    [
        ("clip", ".layers.1.", ".layers.0."),
        ("siglip", ".layers.1.", ".layers.0."),
        ("tiny-sigmoid", ".blocks.5.", ".blocks.4."),
        ("tiny-eva", ".blocks.1.", ".blocks.0."),
        ("tiny-timm", ".layer4.0.", ".layer3.0."),
        ("tiny-convnext", ".stages.3.blocks.1.", ".stages.3.blocks.0."),
        ("mobilenetv3_small_050.lamb_in1k", ".blocks.5.0.", ".blocks.4.2."),
    ],
)
def test_the_last_blocks_are_counted_without_the_head(job_with, zoo, name, last, before):
    def trained(blocks):
        settings = job_with(named(zoo, name) | {"train_image": blocks, "train_text": "none"}).model
        return " ".join(TrainableModel(load_backend(settings, 0), settings).encoder.trainable())

    assert last in trained(1) and before not in trained(1) and before in trained(2)


@pytest.mark.parametrize(
    ("trunk", "last", "projected"),
    [
        ("densenet121", "denseblock4.denselayer16.", 1024),
        ("regnety_002", "s4.b7.", 368),
        ("fastvit_t8", "stages.3.blocks.1.", 768),
        ("inception_next_atto", "stages.3.blocks.1.", 960),
    ],
)
def test_timms_other_ways_to_name_blocks_and_heads(trunk, last, projected):
    config = open_clip.get_model_config("tiny-timm")
    config["vision_cfg"] |= {"timm_model_name": trunk, "timm_proj": None}
    module = open_clip.create_model("tiny-timm", force_custom_text=True, vision_cfg=config["vision_cfg"])
    backend = OpenClipBackend(module, config, None)
    names = {weight: name for name, weight in backend.tower("image").named_parameters()}
    assert any(last in names[weight] for weight in backend.blocks("image")[-1])
    assert backend.detach_projection("image", frozen=True).in_features == projected


def test_a_joined_text_tower_masks_its_tokenizers_padding(job_with, zoo):
    backend = load_backend(job_with(named(zoo, "test_vit.r160_in1k")).model, 0)
    unpadded = transformers.AutoTokenizer.from_pretrained(zoo / "bert")("a scan", return_tensors="pt")
    mean = transformers.AutoModel.from_pretrained(zoo / "bert")(**unpadded).last_hidden_state.mean(dim=1)
    expected = torch.nn.functional.normalize(backend.module.text.proj(mean))
    torch.testing.assert_close(backend.embed_texts(["a scan"]), expected)


def without(*patterns):
    return lambda folder: [file.unlink() for pattern in patterns for file in folder.glob(pattern)]


def configured(file="config.json", section=None, **changes):
    def edit(folder):
        config = json.loads((folder / file).read_text())
        (config[section] if section else config).update(changes)
        (folder / file).write_text(json.dumps(config))

    return edit


def reweighted(edit):
    def rewrite(folder):
        weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
        edit(weights)
        save_file(weights, folder / "model.safetensors")

    return rewrite


def with_own_code(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    configured(model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})(folder)


@pytest.fixture
def refusal(job_with, tmp_path, monkeypatch):
    monkeypatch.setattr("fairray.data.manifest.survey_images", lambda *_: pytest.fail("images were read"))
    monkeypatch.setattr("builtins.input", lambda question: "y")

    def refused(model, command=fairray.train):
        with pytest.raises(UserError) as raised:
            command(job_with(model), tmp_path / "run", local=True)
        return str(raised.value)

    return refused


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        *((name, without("*token*", "spiece.model"), "tokenizer files") for name in (*TRANSFORMERS, "bert")),
        ("clip", without("config.json"), "found neither open_clip_config.json nor config.json"),
        ("clip", without("model.safetensors"), "model.safetensors"),
        ("clip", without("preprocessor_config.json"), "preprocessor_config.json"),
        ("clip", reweighted(lambda weights: weights.pop("text_projection.weight")), "lacks 1 weights"),
        ("clip", reweighted(lambda weights: weights["text_projection.weight"].fill_(np.nan)), "not finite"),
        ("clip", configured(projection_dim=4), "does not describe its weights"),
        ("clip", configured(section="vision_config", num_hidden_layers=1), "does not describe its weights"),
        ("clip", configured(section="text_config", eos_token_id=60), "gives different texts one embedding"),
        ("clip", configured("preprocessor_config.json", do_center_crop=False), "all images to one size"),
        ("siglip", configured(model_type="siglip2"), "NaFlex"),
        ("siglip", configured(model_type="blip"), "describes a blip model"),
        ("siglip", with_own_code, "code of its own"),
        ("bert", with_own_code, "custom code"),
        ("distilbert", without(), "is a distilbert model"),
    ],
)
def test_a_folder_that_cannot_work_is_refused_with_the_cause(refusal, zoo, tmp_path, name, damage, cause):
    damage(folder := shutil.copytree(zoo / name, tmp_path / name))
    joined = {"image_tower": "test_vit.r160_in1k", "text_tower": str(folder)}
    assert cause in refusal(joined if "bert" in name else {"name": f"local-dir:{folder}"})
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("command", [fairray.train, fairray.study])
@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"name": "mammut2_ViT-B-32"}, "it is a mammut model"),
        ({"name": "tiny", "image_size": 8}, "model: cannot train tiny"),
        ({"name": "tiny", "train_text": 9}, "more blocks"),
    ],
)
def test_an_architecture_that_cannot_work_is_refused_with_the_cause(refusal, command, model, cause):
    assert cause in refusal(model | {"pretrained": "random"}, command)


def test_a_fault_that_would_show_only_at_export_is_found_first(refusal, monkeypatch):
    monkeypatch.setattr("fairray.model.trainable.merge_adapters", lambda tower: None)
    model = {"name": "tiny", "pretrained": "random", "train_image": "lora", "lora_rank": 64}
    assert "once exported, its embeddings would differ" in refusal(model)


def test_folders_are_found_from_the_job_file_and_an_id_needs_no_prefix(job_file, zoo, hub, tmp_path):
    def model(section):
        (tmp_path / "job.yaml").write_text(f"data: {{manifest: m.csv, attributes: [sex]}}\nmodel: {section}")
        return fairray.load_job(tmp_path / "job.yaml").model

    (tmp_path / "towers/bert").mkdir(parents=True)
    assert model("{image_tower: resnet18, text_tower: towers/bert}").text_tower == f"{tmp_path}/towers/bert"
    assert model("{image_tower: resnet18, text_tower: org/bert}").text_tower == "org/bert"
    assert model("{name: towers/bert}").name == f"local-dir:{tmp_path}/towers/bert"
    assert model("{name: ViT-B/32, pretrained: openai}").name == "ViT-B/32"
    shutil.copytree(zoo / "siglip", in_hub_cache(hub, "example/siglip"))
    for name in ("example/siglip", "hf-hub:example/siglip"):
        assert load_backend(model(f"{{name: '{name}'}}"), 0).module.logit_bias.item() == pytest.approx(-12.93)
        assert fairray.load_model(name, {"no": "dark", "yes": "bright"}).classes == ["no", "yes"]
    with pytest.raises(UserError, match="found neither"):
        load_backend(model("{name: example/absent}"), 0)
