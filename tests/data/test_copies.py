"""A copy of a training image is never scored as unseen."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fairray import UserError, check
from fairray.data.manifest import load_dataset
from fairray.experiments.checking import check_dataset, without_seen
from fairray.storage.folder import SEEN_IMAGES_FILE
from tests.data.hospital import cycle, job_in, picture, scans
from tests.support import edited_manifest

USE = ["train"] * 40 + ["validation"] * 10 + ["test"] * 10
WAYS = {
    "lossless": (32, {"format": "BMP"}),
    "fine": (32, {"format": "JPEG", "quality": 95, "subsampling": 0}),
    "usual": (32, {"format": "JPEG"}),
    "larger": (64, {"format": "JPEG"}),
}


def copy(folder, original, row, way="usual"):
    side, options = WAYS[way]
    Image.open(folder / f"scans/{original}.png").resize((side, side)).save(
        folder / f"scans/{row}.png", **options
    )


@pytest.fixture
def job(tmp_path):
    scans(tmp_path, normal=cycle("01"), use=USE, patient=range(60), site=["a"] * 50 + ["b"] * 10)
    return lambda *overrides: job_in(tmp_path, *overrides, findings=["normal"])


@pytest.mark.parametrize("way", WAYS)
def test_one_copy_in_a_given_split_is_refused_or_skipped(job, tmp_path, way):
    copy(tmp_path, 3, 55, way)
    copy(tmp_path, 4, 5, way)
    with pytest.raises(UserError, match=r"row 57 \('scans/55.png'\): (a copy of an|the same) image"):
        check(job("data.split=use"))
    skipping = load_dataset(job("data.split=use", "data.copies=skip"))
    assert skipping.positions.tolist() == [*range(55), *range(56, 60)]
    assert skipping.reading["skipped"]["reasons"] == {"copy of a training image": 1}


def test_a_test_split_of_copies_has_each_row_named(job, tmp_path):
    for row in range(50, 60):
        copy(tmp_path, row - 50, row)
    with pytest.raises(UserError, match=r"row 52 .* rows 57-61 \(10 in all\): a copy"):
        check(job("data.split=use"))


@pytest.mark.parametrize("held_out", ["data.hold_out={site: b}", "comparison.folds=2", "name=drawn"])
def test_copies_are_not_parted_by_sites_folds_or_a_draw(job, tmp_path, held_out):
    for row in range(50, 60):
        copy(tmp_path, row - 50, row)
    with pytest.raises(UserError, match="a copy of an image"):
        load_dataset(job("data.site=site", held_out))
    kept = load_dataset(job("data.site=site", held_out, "data.copies=skip"))
    sides = kept.splits.codes if held_out == "name=drawn" else kept.clusters
    assert pd.Series(sides).groupby(kept.positions % 50).nunique().max() == 1 and len(kept) >= 50


def test_scans_that_are_merely_alike_are_no_copies(make_job, manifest, tmp_path):
    use = ["train"] * 200 + ["val"] * 100 + ["test"] * 100
    given = edited_manifest(manifest, tmp_path / "rows.csv", lambda rows: rows.assign(use=use))
    assert check(make_job(given, "data.split=use"))["rows"] == 400


@pytest.mark.parametrize("way", WAYS)
def test_one_copy_at_another_site_is_refused_or_skipped(job, tmp_path, monkeypatch, way):
    seen = load_dataset(job()).take(np.arange(40))
    monkeypatch.setattr(
        "fairray.experiments.checking.seen_by",
        lambda model, name: seen.pictures if name == SEEN_IMAGES_FILE else seen.sketches,
    )
    copy(tmp_path, 3, 55, way)
    for row in range(40):
        picture(tmp_path / f"scans/{row}.png", 100 + row)
    with pytest.raises(UserError, match=r"selected on 1 of .* such as scans/55\.png"):
        check(job("data.split=use"))
    skipping = job("data.split=use", "data.copies=skip")
    check_dataset(skipping, unseen := without_seen(skipping, load_dataset(skipping)))
    assert unseen.positions[unseen.rows_of("test")].tolist() == [50, 51, 52, 53, 54, 56, 57, 58, 59]
