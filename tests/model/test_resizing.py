from functools import partial

import numpy as np
import pytest
import torch
import transformers
from open_clip.transform import PreprocessCfg, image_transform_v2
from PIL import Image
from torchvision.transforms import Compose

from fairray.model.backend import Unusable
from fairray.model.resizing import Resizing
from fairray.model.transformers_backend import _preprocessing

SHAPES = [
    (450, 600),
    (101, 37),
    (20, 25),
    (32, 32),
    (33, 32),
    (32, 35),
    (300, 301),
    (64, 48),
    (65, 48),
    (40, 20),
]


def of_open_clip(size=32, **settings):
    config = PreprocessCfg(size=size, **settings)
    resize = Compose(image_transform_v2(config, is_train=False).transforms[:-2])
    return vars(config), lambda image: np.asarray(resize(image)).transpose(2, 0, 1)


def of_transformers(name, **settings):
    preprocessing = _preprocessing(getattr(transformers, name)(**settings))
    return preprocessing.settings, preprocessing.levels


@pytest.mark.parametrize(
    "library",
    [
        of_open_clip,
        partial(of_open_clip, (24, 40)),
        partial(of_open_clip, resize_mode="squash", interpolation="bilinear"),
        partial(of_open_clip, resize_mode="longest"),
        partial(of_transformers, "SiglipImageProcessor", size={"height": 32, "width": 32}),
        partial(of_transformers, "SiglipImageProcessor", size={"height": 32, "width": 32}, resample=2),
        partial(of_transformers, "CLIPImageProcessor", size=36, crop_size=32),
    ],
)
def test_every_level_is_the_librarys_own(library):
    settings, levels = library()
    for shape in SHAPES:
        pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), dtype=np.uint8)
        ours = Resizing.of(settings)(torch.from_numpy(pixels)[None])[0]
        np.testing.assert_array_equal(ours, levels(Image.fromarray(pixels)), err_msg=str(shape))


def test_another_filter_is_refused():
    with pytest.raises(Unusable, match="filter 1"):
        Resizing.of(of_transformers("SiglipImageProcessor", resample=1)[0])
