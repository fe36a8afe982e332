import pytest
import torch
from torchvision.transforms.v2 import InterpolationMode, functional

from fairray.config.training import Augment
from fairray.errors import UserError
from fairray.training.augmentation import augmented, changed
from tests.support import FROZEN, predictions, train_briefly

STILL = {"rotation": 0, "zoom": 0, "shift": 0}


@pytest.fixture(scope="module")
def levels():
    return torch.randint(256, (40, 3, 20, 30), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        ({"rotation": 25}, {"angle": -25}),
        ({"zoom": 0.2}, {"scale": 1.2}),
        ({"shift": 0.1}, {"translate": [3, 2]}),
    ],
)
def test_the_largest_change_is_torchvisions(levels, settings, reference):
    geometry = {"angle": 0, "translate": [0, 0], "scale": 1, "shear": [0, 0]} | reference
    expected = functional.affine(levels.float(), **geometry, interpolation=InterpolationMode.BILINEAR)
    found = changed(levels, Augment(**STILL | settings), torch.ones(len(levels), 9))
    assert (found - expected).abs().max() < 0.51


def test_sides_and_colours_stay_unless_asked(levels):
    assert augmented(levels, Augment(**STILL), 0, 1, len(levels)).equal(levels)
    flipped = augmented(levels, Augment(**STILL, flip="horizontal"), 0, 1, len(levels))
    kept, mirrored = ((flipped == of).flatten(1).all(dim=1) for of in (levels, levels.flip(3)))
    assert (kept ^ mirrored).all() and 10 < kept.sum() < 30
    brighter = changed(levels, Augment(**STILL, brightness=0.3), torch.ones(len(levels), 9))
    assert (brighter - functional.adjust_brightness(levels / 255, 1.3) * 255).abs().max() < 0.51


def test_each_row_step_and_seed_has_a_change_of_its_own(levels):
    copies = levels[:1].expand(8, -1, -1, -1)
    drawn = [augmented(copies, Augment(), seed, step, 8) for seed, step in ((0, 1), (0, 2), (1, 1))]
    assert len(torch.cat(drawn).unique(dim=0)) == 24
    assert augmented(copies, Augment(), 0, 1, 8).equal(drawn[0])


def test_it_changes_training_and_resuming_changes_nothing(make_job, tmp_path):
    job = make_job("train.augment=true", "train.epochs=2", "evaluation.select=last")
    whole = predictions(train_briefly(job, tmp_path / "whole"))

    def interrupt(epoch):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_briefly(job, tmp_path / "resumed", stop_after=interrupt)
    assert predictions(train_briefly(job, tmp_path / "resumed")).equals(whole)
    plain = predictions(
        train_briefly(make_job("train.epochs=2", "evaluation.select=last"), tmp_path / "plain")
    )
    assert (plain.score != whole.score).all()
    assert plain.initial_score.equals(whole.initial_score)


def test_a_frozen_image_tower_is_refused(make_job):
    with pytest.raises(UserError, match=r"train\.augment needs an image tower that trains"):
        make_job("train.augment=true", *FROZEN)
    assert make_job("train.augment=false", *FROZEN).train.augment is None
