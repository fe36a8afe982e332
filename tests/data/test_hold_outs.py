import numpy as np
import pandas as pd
import pytest

from fairray import UserError, check
from fairray.data.hold_outs import inner_folds
from fairray.data.manifest import load_dataset
from tests.support import edited_manifest, sets


@pytest.fixture(scope="module")
def tangled(manifest, tmp_path_factory):
    """Three hospitals. Patient 0 was at two, and patient 1's first scan is also filed under patient 2."""

    def edit(rows):
        rows["hospital"] = ["abc"[int(patient) % 3] for patient in rows.patient]
        rows.loc[0, "hospital"], rows.loc[4, "image"] = "b", rows.image[2]
        return rows

    rows = edited_manifest(manifest, tmp_path_factory.mktemp("rows") / "rows.csv", edit)
    return rows, "data.site=hospital", "data.merge=never"


@pytest.mark.parametrize(
    "hold_outs",
    [
        *([f"{{fold: {fold}, of: {count}}}" for fold in range(1, count + 1)] for count in (2, 5)),
        [f"{{site: {site}}}" for site in "abc"],
    ],
)
def test_every_row_is_tested_once_and_never_with_its_subject_or_picture_seen(make_job, tangled, hold_outs):
    tested = []
    for hold_out in hold_outs:
        dataset = load_dataset(make_job(*tangled, f"data.hold_out={hold_out}", "data.validation=random"))
        train, validation, test = (dataset.take(dataset.rows_of(name)) for name in dataset.splits.names)
        tested += test.positions.tolist()
        for first, second in (train, validation), (train, test), (validation, test):
            assert not set(first.subjects) & set(second.subjects)
            assert not set(first.pictures) & set(second.pictures)
        assert len(validation) / (len(train) + len(validation)) == pytest.approx(0.25, abs=0.02)
        skipped = dataset.counts()["skipped"]
        assert len(dataset) + skipped["rows"] == 400 and sum(skipped["reasons"].values()) == skipped["rows"]
    assert sorted(tested) == list(range(400))


def test_the_last_of_five_folds_is_the_usual_split(make_job):
    assert (
        load_dataset(make_job("data.hold_out={fold: 5, of: 5}")).fingerprint()
        == load_dataset(make_job()).fingerprint()
    )


def test_inner_folds_cover_all_but_the_test_split(make_job):
    whole = load_dataset(make_job())
    folds = [load_dataset(make_job(f"data.inner_hold_out={{fold: {fold}, of: 2}}")) for fold in (1, 2)]
    tested = np.concatenate([fold.positions[fold.rows_of("test")] for fold in folds])
    assert sorted(tested) == folds[0].positions.tolist() == whole.rows_of("train", "validation").tolist()
    assert folds[0].counts()["skipped"]["reasons"] == {"closed test split": 80}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["data.hold_out={site: a}"], "name the sites' column"),
        (["data.site=clinic", "data.hold_out={site: Rome}"], "no site 'Rome'.*rural"),
        (["data.hold_out={fold: 6, of: 5}"], "one of several folds"),
        (["comparison.folds=1"], "from 2 to 20, or site"),
        (["comparison.folds=site"], "needs the sites' column"),
        (["data.site=patient", "comparison.folds=site"], "2 to 20 sites"),
        (["data.site=ward"], "ward"),
        (["comparison.group_margin=0.05"], "above margin"),
    ],
)
def test_what_cannot_be_held_out_is_refused(make_job, settings, message):
    with pytest.raises(UserError, match=message):
        check(make_job(*settings))


def test_rows_without_a_site_would_be_in_no_fold(make_job, manifest, tmp_path):
    rows = edited_manifest(
        manifest, tmp_path / "rows.csv", lambda rows: rows.assign(sex=rows.sex.mask(rows.index < 2, ""))
    )
    settings = (rows, "data.site=sex", "comparison.folds=site")
    with pytest.raises(UserError, match="2 rows have no sex"):
        check(make_job(*settings))
    with pytest.raises(UserError, match="too few for a fold"):
        check(make_job(*settings, "data.missing=group"))
    assert check(make_job(*settings, "data.missing=group", "tracking.smallest_group=1"))["rows"] == 400


def test_check_warns_of_a_site_that_predicts_the_label_with_its_auc(make_job, manifest, tmp_path):
    def edit(rows):
        return rows.assign(
            ward=np.where((rows.disease == "yes") & (rows.index % 2 == 0), "cancer", "general")
        )

    job = make_job(edited_manifest(manifest, tmp_path / "rows.csv", edit), "data.site=ward")
    (warning,), dataset = [text for text in check(job)["warnings"] if "predicts" in text], load_dataset(job)
    share = np.mean(dataset.attributes["ward"].codes[dataset.labels.codes == 1] == 0)
    assert f"AUC of {50 + 50 * share:.1f}" in warning
    assert not any("predicts" in text for text in check(make_job("data.site=sex"))["warnings"])


def test_check_says_what_a_study_could_detect_and_warns_of_two_seeds(make_job, command, job_file):
    found, dataset = check(make_job("comparison.seeds=2")), load_dataset(make_job())
    cells = [
        [
            len(
                set(
                    dataset.subjects[
                        (dataset.labels.codes == label) & (dataset.attributes["clinic"].codes == code)
                    ]
                )
            )
            for code in (0, 1)
        ]
        for label in (0, 1)
    ]
    change = found["detectable_change"]
    assert change["folds"] == pytest.approx(
        2.8016 * max(0.1 / a + 0.1 / b for a, b in cells) ** 0.5, rel=1e-4
    )
    assert change["split"] > 2 * change["folds"] and change["recommended"] == "folds"
    assert "very wide intervals" in found["warnings"][-1]
    assert "Use folds" in (printed := command("check", job_file)) and "seeds" not in printed


def test_check_does_not_recommend_folds_that_could_show_nothing(job_file, manifest, tmp_path, command):
    def lonely(rows):
        return rows.assign(clinic=rows.clinic.mask(rows.index == 0, "remote"))

    settings = edited_manifest(manifest, tmp_path / "rows.csv", lonely), "fairness.lambda=0"
    assert "No study can show" in command("check", job_file, *sets(*settings))


def test_with_a_site_held_out_validation_and_inner_folds_are_whole_sites(make_job, manifest, tmp_path):
    def with_sites(rows):
        return rows.assign(site=[f"site {code % 5}" for code in rows.patient.factorize()[0]])

    settings = edited_manifest(manifest, tmp_path / "rows.csv", with_sites), "data.site=site"
    job = make_job(*settings, "data.hold_out={site: site 0}")
    dataset = load_dataset(job)
    sites = pd.Series(dataset.attributes["site"].values())
    assert sites.groupby(dataset.splits.codes).nunique().tolist() == [3, 1, 1]
    others = dataset.take(dataset.rows_of("train", "validation"))
    assert pd.crosstab(inner_folds(others, job, 5), others.attributes["site"].codes).gt(0).sum().eq(1).all()
    for reason in (["data.validation=random"], ["fairness.method=refit", "train.epochs=1"]):
        mixed = load_dataset(make_job(*settings, "data.hold_out={site: site 0}", *reason))
        assert sites.groupby(mixed.splits.codes).nunique().tolist() == [4, 4, 1]
