import io
import json
import shutil
import tarfile

import numpy as np
import pandas as pd
import pytest

from fairray import UserError, check, init_job, load_job
from fairray.data.manifest import load_dataset
from tests.support import ROOT

FOLDERS = {"training": "Training", "validation": "Validation", "test": "Testing"}


@pytest.fixture
def rows(manifest):
    return pd.read_csv(manifest, dtype=str)[:30]


@pytest.fixture
def fairvlmed(tmp_path):
    """Made-up files in the layout of the download. Returns the summary."""
    random, records = np.random.default_rng(0), []
    for number in range(24):
        use, name = list(FOLDERS)[number // 8], f"data_{number + 1:05}.npz"
        codes = {"glaucoma": number % 2, "gender": number // 2 % 2, "race": number % 3}
        codes |= {"ethnicity": number % 3 - 1, "language": number // 3 % 3}
        (tmp_path / FOLDERS[use]).mkdir(exist_ok=True)
        scan = random.integers(0, 256, (66, 51), dtype=np.uint8)
        np.savez(tmp_path / FOLDERS[use] / name, slo_fundus=scan, note=f"note {number}", age=60.5, **codes)
        records.append(
            {
                "filename": name,
                "glaucoma": ["no", "yes"][codes["glaucoma"]],
                "gender": ["female", "male"][codes["gender"]],
                "race": ["asian", "black", "white"][codes["race"]],
                "ethnicity": ["non-hispanic", "hispanic", "unknown"][codes["ethnicity"]],
                "language": ["english", "spanish", "other"][codes["language"]],
                "note": f"note {number}",
                "gpt4_summary": f'summary, "{number}"',
                "use": use,
            }
        )
    summary = pd.DataFrame(records)
    summary.to_csv(tmp_path / "data_summary.csv", index=False)
    summary[["filename", "note", "gpt4_summary"]].to_csv(tmp_path / "gpt-4_summarized_notes.csv", index=False)
    return summary


def fairvlmed_job(folder):
    return load_job(ROOT / "jobs/fairvlmed.yaml", [f"data.manifest={folder}", "data.missing=overall"])


def test_fairvlmed_keeps_its_split_and_its_codes_mean_the_summarys_words(fairvlmed, tmp_path):
    dataset = load_dataset(fairvlmed_job(tmp_path))
    assert dataset.splits.values() == fairvlmed.use.replace("training", "train").tolist()
    assert dataset.texts.tolist() == fairvlmed.gpt4_summary.tolist()
    assert dataset.attributes["race"].values() == fairvlmed.race.tolist()
    assert check(fairvlmed_job(tmp_path))["attributes"]["ethnicity"]["(missing)"] == 8
    (tmp_path / "data_summary.csv").unlink()
    assert load_dataset(fairvlmed_job(tmp_path)).fingerprint() == dataset.fingerprint()


def test_the_shipped_fairvlmed_job_leaves_out_rows_with_an_unknown_attribute(fairvlmed, tmp_path):
    dataset = load_dataset(load_job(ROOT / "jobs/fairvlmed.yaml", [f"data.manifest={tmp_path}"]))
    assert dataset.texts.tolist() == fairvlmed.gpt4_summary[fairvlmed.ethnicity != "unknown"].tolist()


def test_a_fairvlmed_file_in_the_wrong_folder_or_in_no_row_is_refused(fairvlmed, tmp_path):
    shutil.move(tmp_path / "Testing/data_00024.npz", tmp_path / "Training")
    shutil.copy(tmp_path / "Training/data_00001.npz", tmp_path / "Training/data_00099.npz")
    with pytest.raises(UserError, match=r"(?s)row 25 .* another split.*no row for 1 .* data_00099\.npz"):
        load_dataset(fairvlmed_job(tmp_path))


def test_init_drafts_a_job_for_fairvlmed(fairvlmed, tmp_path):
    assert init_job(tmp_path, tmp_path / "job.yaml") == []
    found = check(load_job(tmp_path / "job.yaml"))
    assert (found["splits"]["test"]["rows"], found["labels"]) == (8, {"no": 12, "yes": 12})


@pytest.mark.parametrize("packed", ["zip", "zip of a folder", "unpacked"])
def test_fairvlmed_as_hugging_face_has_it(fairvlmed, tmp_path, monkeypatch, packed):
    expected, root = load_dataset(fairvlmed_job(tmp_path)), tmp_path / "data/fairvlmed"
    inner = root / "Dataset" if packed == "unpacked" else tmp_path / "whole/dataset"
    for folder in (inner, root / "Dataset", root / "ReadMe"):
        folder.mkdir(parents=True, exist_ok=True)
    for name in FOLDERS.values():
        shutil.move(tmp_path / name, inner)
    shutil.move(tmp_path / "data_summary.csv", root / "ReadMe")
    if packed != "unpacked":
        shutil.make_archive(root / "Dataset/dataset", "zip", inner if packed == "zip" else inner.parent)
    monkeypatch.setenv("FAIRRAY_DATA", str(root.parent))
    found = load_dataset(load_job(ROOT / "jobs/fairvlmed.yaml", ["data.missing=overall"]))
    assert (found.digests == expected.digests).all() and (found.texts == expected.texts).all()
    assert found.splits.values() == expected.splits.values()
    assert init_job(root / "ReadMe/data_summary.csv", tmp_path / "job.yaml") == []
    assert check(tmp_path / "job.yaml")["labels"] == {"no": 12, "yes": 12}


def write_tar(path, files):
    with tarfile.open(path, "w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def write_shards(folder, names, rows, images):
    """Each shard numbers its samples from 0."""
    for index, name in enumerate(names):
        files = {}
        for key, row in enumerate(rows[10 * index :][:10].to_dict("records")):
            files[f"{key:04}.png"] = (images / row.pop("image")).read_bytes()
            files[f"{key:04}.txt"] = row.pop("note").encode()
            files[f"{key:04}.json"] = json.dumps(row).encode()
        write_tar(folder / name, files)


@pytest.mark.parametrize("pattern", ["", "shard-{000..002}.tar", "*.tar"])
def test_shards_give_the_tables_data(make_job, manifest, rows, tmp_path, pattern):
    write_shards(tmp_path, [f"shard-{index:03}.tar" for index in range(3)], rows, manifest.parent)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    sharded = make_job(f"data.manifest={tmp_path / pattern}", "data.images=null", "data.text=text")
    expected = load_dataset(make_job(f"data.manifest={tmp_path}/rows.csv"))
    assert load_dataset(sharded).fingerprint() == expected.fingerprint()


def test_shards_keep_the_splits_that_they_are_named_for_and_must_be_whole(make_job, manifest, rows, tmp_path):
    write_shards(tmp_path, ["test-0.tar", "train-0.tar", "val-0.tar"], rows, manifest.parent)
    job = make_job(f"data.manifest={tmp_path}", "data.images=null", "data.text=text")
    assert load_dataset(job).splits.values() == ["test"] * 10 + ["train"] * 10 + ["validation"] * 10
    with tarfile.open(tmp_path / "val-0.tar") as archive:
        between_samples = archive.getmember("0005.png").offset
    with (tmp_path / "val-0.tar").open("r+b") as file:
        file.truncate(between_samples)
    with pytest.raises(UserError, match=r"val-0\.tar is not one whole"):
        load_dataset(job)


def test_open_clips_own_file_needs_no_column_named(make_job, manifest, rows, tmp_path):
    own = rows.assign(image=f"{manifest.parent}/" + rows.image)
    own.rename(columns={"image": "filepath", "note": "title"}).to_csv(
        tmp_path / "t.csv", sep="\t", index=False
    )
    dataset = load_dataset(make_job(f"data.manifest={tmp_path}/t.csv", "data.images=null", "data.text=text"))
    assert (dataset.images.tolist(), dataset.texts.tolist()) == (own.image.tolist(), rows.note.tolist())


def test_a_member_whose_name_leads_out_of_its_archive_is_only_read(make_job, manifest, rows, tmp_path):
    (folder := tmp_path / "deep/inside").mkdir(parents=True)
    write_tar(
        folder / "scans.tar", {f"../../{name}": (manifest.parent / name).read_bytes() for name in rows.image}
    )
    rows.to_csv(folder / "rows.csv", index=False)
    before = set(tmp_path.rglob("*"))
    sources = (f"data.manifest={folder}/rows.csv", f"data.images={folder}/scans.tar")
    assert len(load_dataset(make_job(*sources, "data.image=../../{image}"))) == 30
    assert set(tmp_path.rglob("*")) == before
