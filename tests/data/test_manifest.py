import tarfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fairray import UserError, check, load_job, override_job
from fairray.data.images.store import ImageStore
from fairray.data.images.survey import survey_images
from fairray.data.manifest import load_dataset
from fairray.data.row_cache import no_progress
from fairray.data.splits import clusters_of, draw_splits
from tests.support import ROOT, edited_manifest, require_real_data


def test_parquet_a_tar_and_templates_give_the_same_data(make_job, manifest, tmp_path):
    rows = pd.read_csv(manifest)
    rows.assign(file=rows.image.str.removeprefix("scans/")).to_parquet(tmp_path / "rows.parquet")
    with tarfile.open(tmp_path / "scans.tar", "w") as archive:
        archive.add(manifest.parent / "scans", "./scans")
    sources = (f"data.manifest={tmp_path}/rows.parquet", f"data.images={tmp_path}/scans.tar")
    packed = load_dataset(make_job(*sources, "data.image=scans/{file}"))
    assert packed.fingerprint() == load_dataset(make_job()).fingerprint()
    assert load_dataset(make_job("data.text={note}, {sex}")).texts[0] == f"{rows.note[0]}, {rows.sex[0]}"


def test_splits_follow_the_split_seed_alone(make_job, manifest, tmp_path):
    def splits(*overrides):
        dataset = load_dataset(make_job(*overrides))
        return dict(zip(dataset.images, dataset.splits.values(), strict=True))

    reversed_rows = edited_manifest(
        manifest, tmp_path / "rows.csv", lambda rows: rows[::-1].assign(disease="no")
    )
    assert splits() == splits("train.seed=5") == splits(reversed_rows) != splits("data.split_seed=1")
    assert load_dataset(make_job()).splits.counts() == {"train": 240, "validation": 80, "test": 80}


@given(
    st.lists(st.tuples(st.integers(0, 30), st.integers(0, 60)), min_size=1, max_size=60), st.integers(0, 9)
)
def test_no_subject_or_image_is_in_two_splits(rows, seed):
    subjects, digests = np.array(rows, dtype=np.uint64).T
    clusters = clusters_of(subjects, digests, pairs=np.empty((0, 2), dtype=int))
    codes = pd.Series(draw_splits(clusters, digests, seed).codes)
    assert codes.groupby(subjects).nunique().max() == codes.groupby(digests).nunique().max() == 1
    shares = np.bincount(codes, minlength=3) - len(rows) * np.array([0.6, 0.2, 0.2])
    assert np.abs(shares).max() <= np.bincount(clusters).max()
    backwards = clusters_of(subjects[::-1], digests[::-1], pairs=np.empty((0, 2), dtype=int))
    assert draw_splits(backwards, digests[::-1], seed).codes[::-1].tolist() == codes.tolist()


@pytest.mark.parametrize(
    ("edit", "override", "message"),
    [
        (lambda rows: rows.drop(columns="sex"), None, "no column 'sex'"),
        (
            lambda rows: rows.replace("scans/1-left.png", "gone.png"),
            None,
            r"row 4 \('gone.png'\): no such image",
        ),
        (
            lambda rows: rows.replace("scans/1-left.png", "manifest.csv"),
            None,
            r"\('manifest.csv'\): not a readable",
        ),
        (lambda rows: rows.replace("no finding", ""), "data.missing=stop", "the text is blank"),
        (lambda rows: rows.replace("yes", "maybe"), None, r"\('maybe'\).*not among \['no', 'yes'\]"),
        (lambda rows: rows.assign(disease="no"), None, "only the classes"),
        (lambda rows: rows.assign(note="same"), None, "every training text is the same"),
        (lambda rows: rows.assign(patient=""), None, "subject is missing"),
        (
            lambda rows: rows.assign(use=["train", "test"] * 200),
            "data.split=use",
            "same subject is in two splits",
        ),
        (
            lambda rows: rows.assign(use=["Training"] * 300 + ["val"] * 100),
            "data.split=use",
            "test split has no rows",
        ),
    ],
)
def test_bad_data_is_refused_with_its_place(make_job, manifest, tmp_path, edit, override, message):
    job = make_job(edited_manifest(manifest, tmp_path / "rows.csv", edit), *filter(None, [override]))
    with pytest.raises(UserError, match=message):
        check(job)


def test_counts_add_up_with_missing_values_and_intersections(make_job, manifest, tmp_path):
    blanks = edited_manifest(
        manifest, tmp_path / "rows.csv", lambda rows: rows.assign(sex=rows.sex.mask(rows.index < 7, ""))
    )
    found = check(make_job(blanks, "fairness.attributes=[clinic & sex]"))
    assert (
        len(found["attributes"]["clinic & sex"]) == 5
        and found["attributes"]["clinic & sex"]["(missing)"] == 7
    )
    for part in (found, *found["splits"].values()):
        assert {sum(counts.values()) for counts in (part["labels"], *part["attributes"].values())} == {
            part["rows"]
        }


def test_a_spreadsheets_export_gives_the_clean_files_data(make_job, manifest, tmp_path):
    rows = pd.read_csv(manifest).assign(use=["train"] * 200 + ["validation"] * 100 + ["test"] * 100)
    rows.to_csv(tmp_path / "clean.csv", index=False)
    every_third = rows.index % 3 == 0
    untidy = rows.assign(
        image=rows.image.str.replace("/", "\\"),
        patient=rows.patient.astype(float),
        disease=rows.disease.mask(every_third, rows.disease.str.title()),
        clinic=rows.clinic.mask(every_third, rows.clinic.str.upper() + " "),
        use=rows.use.mask(every_third, rows.use.replace({"train": "Training", "validation": "val"})),
    ).rename(columns=str.title)
    untidy.to_csv(tmp_path / "untidy.csv", index=False, sep=";", decimal=",", encoding="utf-16")
    untidy.to_excel(tmp_path / "untidy.xlsx", index=False, startrow=2)
    untidy.to_json(tmp_path / "untidy.jsonl", orient="records", lines=True)
    untidy.to_parquet(tmp_path / "untidy.parquet")
    jobs = [make_job(f"data.manifest={path}", "data.split=use") for path in tmp_path.iterdir()]
    assert len(jobs) == 5 and len({load_dataset(job).fingerprint() for job in jobs}) == 1


def test_a_copy_saved_as_jpeg_is_a_lookalike_and_other_scans_are_not(make_job, tmp_path):
    dataset = load_dataset(make_job())
    for row, name in enumerate(dataset.images[:100]):
        dataset.store.load(name).resize((256, 256)).save(tmp_path / f"{row}.png", compress_level=0)
    Image.open(tmp_path / "7.png").save(tmp_path / "copy.jpg", quality=98, subsampling=0)
    names, store = np.array([*(f"{row}.png" for row in range(100)), "copy.jpg"]), ImageStore(tmp_path)
    pairs = survey_images(store, names, no_progress).lookalikes
    assert {(first, second) for first, second in pairs if first < second} == {(7, 100)}


@pytest.mark.slow
def test_odir_has_its_published_counts_and_its_twin_patients_share_a_split():
    require_real_data()
    dataset = load_dataset(load_job(ROOT / "jobs/odir.yaml"))
    counts = dataset.counts()
    assert (counts["rows"], counts["subjects"], counts["labels"]["no"]) == (5117, 2686, 2331)
    assert list(counts["attributes"]["age"].values()) == [1070, 1633, 1672, 742]
    assert len(set(dataset.splits.codes[np.isin(dataset.subjects, ["2487", "3185"])])) == 1


@pytest.mark.slow
def test_odirs_own_table_gives_the_manifests_data():
    require_real_data()
    job = load_job(ROOT / "jobs/odir.yaml")
    sides = {"_left": "Left-Diagnostic Keywords", "_right": "Right-Diagnostic Keywords"}
    own = {
        "data.image": "preprocessed_images/{filename}",
        "data.text": {"by": "filename", "contains": sides},
        "data.label": {"column": "labels", "map": {"no": "['N']", "yes": [f"['{c}']" for c in "DGCAHMO"]}},
        "data.subject": "ID",
        "data.attributes.age.column": "Patient Age",
        "data.attributes.sex": "Patient Sex",
    }
    expected = load_dataset(job).fingerprint()
    assert load_dataset(override_job(job, own)).fingerprint() == expected
    plain = job.data.manifest.replace("full_df.csv", "manifest.csv")
    assert load_dataset(override_job(job, {"data.manifest": plain})).fingerprint() == expected


@pytest.mark.slow
def test_fairface_ages_merge_into_two_classes():
    require_real_data()
    counts = load_dataset(load_job(ROOT / "jobs/fairface.yaml")).counts()
    assert counts["labels"] == {
        "under 30": 131 + 756 + 729 + 1830,
        "30 or older": 1429 + 776 + 486 + 204 + 60,
    }
