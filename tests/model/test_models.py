import shutil

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from fairray import UserError
from fairray.config.towers import Model
from fairray.model.loading import load_backend
from fairray.model.trainable import TrainableModel, export_model
from tests.model.zoo import in_hub_cache

TEXTS = ["a lesion", "a healthy scan of the left eye"]
IMAGES = [
    Image.fromarray(np.random.default_rng(seed).integers(0, 255, (40, 50, 3), dtype="uint8"))
    for seed in (0, 1)
]
JOINED = {
    "image_tower": "resnet18.a1_in1k",
    "text_tower": "sentence-transformers/all-MiniLM-L6-v2",
    "image_size": 64,
}


def trainable_of(**settings):
    return TrainableModel(load_backend(Model(**settings), seed=0), Model(**settings))


def random_model(name="tiny", **settings):
    return trainable_of(name=name, pretrained="random", **settings)


def export(trainable, folder):
    export_model(trainable, folder, {})
    return f"local-dir:{folder}"


@torch.no_grad()
def embed(trainable):
    tokens, lengths = trainable.tokenize(TEXTS)
    pixels = trainable.backend.preprocessing.pixels(IMAGES)
    encoder = trainable.encoder.eval()
    return encoder.image.project(trainable.image_body(pixels)), encoder.text.project(
        trainable.text_body(tokens[:, : lengths.max()])
    )


@pytest.mark.parametrize(
    "settings",
    [
        *(
            {"name": name, "pretrained": "random"}
            for name in ("tiny", "tiny-resnet", "tiny-timm", "tiny-sigmoid", "tiny-coca")
        ),
        pytest.param(JOINED, marks=pytest.mark.slow),
    ],
    ids=lambda settings: settings.get("name", "joined"),
)
def test_plain_open_clip_computes_the_same_from_the_exported_model(settings, tmp_path):
    trainable = trainable_of(**settings, train_image=1, train_text=1)
    torch.manual_seed(0)
    trainable.encoder.load_trainable(
        {k: v + 0.01 * torch.randn_like(v) for k, v in trainable.encoder.trainable().items()}
    )
    name = export(trainable, tmp_path / "model")
    model, transform = open_clip.create_model_from_pretrained(name)
    with torch.no_grad():
        images = model.eval().encode_image(
            torch.stack([transform(image) for image in IMAGES]), normalize=True
        )
        texts = model.encode_text(open_clip.get_tokenizer(name)(TEXTS), normalize=True)
    torch.testing.assert_close(embed(trainable), (images, texts))
    torch.testing.assert_close(embed(trainable_of(name=name)), (images, texts))


def test_towers_train_wholly_in_part_or_not_at_all():
    def trained(**settings):
        return set(random_model(**settings).encoder.trainable())

    projections = {"image.projection.weight", "text.projection.weight", "log_scale"}
    assert trained(train_image="projection", train_text="projection") == projections
    assert trained(train_image="projection", train_text="none", train_temperature=False) == {
        "image.projection.weight"
    }
    last_block = trained(train_image=1, train_text="projection") - projections
    assert last_block and all(".resblocks.1." in name or ".ln_post." in name for name in last_block)
    assert trained() == set(dict(random_model().encoder.named_parameters()))
    with pytest.raises(UserError, match="more blocks"):
        trained(train_image=9)


def test_a_weights_file_loads_under_its_model_name(tmp_path):
    trainable = TrainableModel(load_backend(Model(name="tiny", pretrained="random"), seed=7), Model())
    export(trainable, tmp_path / "model")
    loaded = trainable_of(name="tiny", pretrained=str(tmp_path / "model/open_clip_model.safetensors"))
    torch.testing.assert_close(embed(loaded), embed(trainable))


def test_a_weights_file_gets_the_preprocessing_beside_it_or_else_that_of_its_names_tags(
    tmp_path, monkeypatch
):
    def loaded(file, *tags):
        monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "tiny", dict(zip("abc", tags, strict=False)))
        backend = load_backend(Model(name="tiny", pretrained=str(file)), seed=0)
        return backend.preprocessing.mean, backend.preprocessing.settings["resize_mode"], backend.warnings

    export(random_model(), tmp_path / "model")
    alone = shutil.copy(weights := tmp_path / "model/open_clip_model.safetensors", tmp_path)
    siglips, openais = {"mean": (0.5,) * 3, "resize_mode": "squash"}, {"url": "unused"}
    assert loaded(alone, siglips, siglips) == ([0.5] * 3, "squash", [])
    assert loaded(weights, siglips) == (list(open_clip.OPENAI_DATASET_MEAN), "shortest", [])
    mean, _, (warning,) = loaded(alone, openais, siglips, siglips)
    assert mean == [0.5] * 3 and "differ in their preprocessing" in warning


@pytest.mark.parametrize("damage", ["absent", "truncated", "incomplete"])
def test_weights_that_do_not_load_are_an_error(tmp_path, damage):
    name, weights = export(random_model(), tmp_path / "model"), tmp_path / "model/open_clip_model.safetensors"
    if damage == "absent":
        weights.unlink()
    elif damage == "truncated":
        weights.write_bytes(weights.read_bytes()[:1000])
    else:
        save_file({k: v.clone() for k, v in load_file(weights).items() if k != "visual.proj"}, weights)
    with pytest.raises(UserError, match="cannot load"):
        load_backend(Model(name=name), seed=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "ViT-X", "pretrained": "openai"}, "open_clip has no 'ViT-X'"),
        ({"name": "ViT-B-32", "pretrained": "opnai"}, "nor one of ViT-B-32's tags"),
        ({**JOINED, "image_tower": "resnet19"}, "timm has no 'resnet19'"),
        ({**JOINED, "text_tower": "./nowhere"}, "there is no folder ./nowhere"),
    ],
)
def test_an_unknown_name_is_an_error(settings, message):
    with pytest.raises(UserError, match=message):
        load_backend(Model(**settings), seed=0)


def test_hub_names_and_tags_load_from_the_hub_cache_and_a_tag_brings_its_activation(tmp_path, monkeypatch):
    original = random_model(train_image="projection")
    export(original, in_hub_cache(tmp_path, "example/tiny"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    torch.testing.assert_close(embed(trainable_of(name="hf-hub:example/tiny")), embed(original))

    tag = {"hf_hub": "example/tiny/", "url": "", "quick_gelu": True}
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "tiny", {"example": tag})
    exported = open_clip.create_model(
        export(trainable_of(name="tiny", pretrained="example"), tmp_path / "out")
    )
    assert type(exported.visual.transformer.resblocks[0].mlp.gelu).__name__ == "QuickGELU"
    assert torch.equal(exported.visual.proj, original.state["visual.proj"])


@pytest.mark.slow
def test_joined_towers_have_their_published_weights_and_normalisation():
    import timm

    trainable = trainable_of(**JOINED)
    reference = timm.create_model(JOINED["image_tower"], pretrained=True)
    assert torch.equal(trainable.state["visual.trunk.conv1.weight"], reference.conv1.weight)
    assert trainable.backend.preprocessing.mean == list(reference.pretrained_cfg["mean"])
    tokens, lengths = trainable.tokenize(["a dog", "a puppy", "income tax"])
    with torch.no_grad():
        dog, puppy, tax = torch.nn.functional.normalize(trainable.text_body(tokens[:, : lengths.max()]))
    assert dog @ puppy > dog @ tax + 0.3
