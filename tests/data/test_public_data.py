"""HAM10000, FairFace and ODIR-5K in FAIRRAY_DATA: made-up files, as their publishers lay them out."""

import csv
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

import fairray
from fairray import UserError, check, init_job, load_job
from fairray.config.public_data import DATA_SETS
from fairray.data.manifest import load_dataset
from tests.data.hospital import cycle, picture, table
from tests.support import ROOT, require_real_data

ROWS = range(60)
HAM, FACES, ODIR = (ROOT / f"jobs/{name}-siglip.yaml" for name in ("ham10000", "fairface", "odir"))


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("FAIRRAY_DATA", str(tmp_path / "data"))
    return tmp_path / "data"


def zipped(folder):
    shutil.make_archive(folder, "zip", folder)
    shutil.rmtree(folder)


def ham10000(folder, name="HAM10000_metadata", packed="zips"):
    ids = [f"ISIC_{24306 + row:07}" for row in ROWS]
    for row, image in enumerate(ids):
        half = "" if packed == "flat" else f"HAM10000_images_part_{1 + row // 30}"
        picture(folder / half / f"{image}.jpg", row)
        picture(folder / f"HAM10000_segmentations_lesion_tschandl/{image}_segmentation.png", 100 + row)
    for each in list(folder.iterdir()) if packed == "zips" else ():
        zipped(each)
    if packed == "twice":
        for half in list(folder.glob("HAM10000_images*")):
            shutil.copytree(half, half.with_name(half.name.lower()), dirs_exist_ok=True)
    columns = {
        "lesion_id": [f"HAM_{row // 2:07}" for row in ROWS],
        "image_id": ids,
        "dx": [["nv", "mel", "bkl", "bcc", "df", "akiec", "vasc"][row // 2 % 7] for row in ROWS],
        "dx_type": cycle(["histo", "consensus"]),
        "age": [25.0 + row // 2 * 2 for row in ROWS],
        "sex": cycle(["male"] * 2 + ["female"] * 2),
    }
    style = {"sep": "\t", "quoting": csv.QUOTE_NONNUMERIC} if name.endswith(".tab") else {}
    pd.DataFrame(columns).to_csv(folder / name, index=False, **style)
    return folder / name


HAM_LAYOUTS = [
    ("", "HAM10000_metadata", "zips"),
    ("dataverse_files", "HAM10000_metadata.tab", "folders"),
    ("", "HAM10000_metadata.csv", "flat"),
    ("", "HAM10000_metadata.csv", "twice"),
]


@pytest.mark.parametrize(("below", "name", "packed"), HAM_LAYOUTS)
def test_ham10000(data, below, name, packed):
    ham10000(data / "ham10000" / below, name, packed)
    found = check(HAM)
    assert (found["subjects"], found["labels"]) == (30, {"benign": 34, "malignant": 26})


@pytest.mark.parametrize(("below", "name", "packed"), HAM_LAYOUTS)
def test_init_needs_only_ham10000s_label_and_prompts_edited(tmp_path, below, name, packed):
    file = tmp_path / "job.yaml"
    assert init_job(ham10000(tmp_path / below, name, packed), file) == []
    label = "label: {column: dx, map: {benign: [nv, bkl, df, vasc], malignant: [mel, bcc, akiec]}}"
    text = file.read_text().replace("label: dx", label)
    file.write_text(
        re.sub(r'(    \w+: "a photo of .*\n){7}', "    benign: a mole\n    malignant: a cancer\n", text)
    )
    found = check(file)
    assert (found["subjects"], found["labels"]) == (30, {"benign": 34, "malignant": 26})


@pytest.mark.parametrize("packed", ["zip", "its folder", "train"])
def test_fairface(data, packed):
    images = data / "fairface" / ("" if packed == "train" else "fairface-img-margin025-trainval")
    for row in ROWS:
        picture(images / f"train/{row + 1}.jpg", row)
        picture(images / f"val/{row + 1}.jpg", 100 + row)
    if packed == "zip":
        zipped(images)
    people = {"age": cycle(["3-9", "20-29", "more than 70"]), "gender": cycle(["Male", "Female"])}
    files = [f"train/{row + 1}.jpg" for row in ROWS]
    table(data / "fairface/fairface_label_train.csv", file=files, race=cycle(["Black", "Indian"]), **people)
    assert check(FACES)["labels"] == {"under 30": 40, "30 or older": 20}


def odir(folder, **changed):
    files = [f"{row // 2}_{('left', 'right')[row % 2]}.jpg" for row in ROWS]
    for row, file in enumerate(files):
        picture(folder / "preprocessed_images" / file, row)
        picture(folder / "ODIR-5K/ODIR-5K/Training Images" / file, 100 + row)
    columns = {
        "ID": [row // 2 for row in ROWS],
        "Patient Age": [45 + row // 2 for row in ROWS],
        "Patient Sex": cycle(["Male"] * 2 + ["Female"] * 2),
        "Left-Diagnostic Keywords": "cataract",
        "Right-Diagnostic Keywords": "normal fundus",
        **dict.fromkeys("NDGCAHMO", cycle([0, 0, 1, 1])),
        "labels": cycle(["['C']", "['N']"]),
        "filename": files,
    }
    return table(folder / "full_df.csv", **columns | changed)


def test_odirs_kaggle_edition_gives_each_eye_its_own_note_and_label(data):
    odir(data / "odir5k")
    dataset = load_dataset(load_job(ODIR))
    assert dataset.texts.tolist() == cycle(["cataract", "normal fundus"])
    assert dataset.labels.values() == cycle(["yes", "no"])
    assert dataset.subjects.tolist() == [str(row // 2) for row in ROWS]
    assert list(dataset.attributes["age"].counts().values()) == [10, 20, 20, 10]
    assert len(check(ROOT / "jobs/odir-findings.yaml")["findings"]) == 8


def test_odirs_table_takes_a_join_whose_own_columns_win(data):
    odir(data / "odir5k")
    (data / "sexes.csv").write_text("patient,sex\n" + "".join(f"{n},{'ab'[n % 2]}\n" for n in range(30)))
    dataset = load_dataset(
        load_job(ODIR, {"data.join": {"table": str(data / "sexes.csv"), "keys": "patient"}})
    )
    assert dataset.labels.values() == cycle(["yes", "no"])
    assert dataset.attributes["sex"].counts() == {"a": 30, "b": 30}


def test_an_unknown_label_of_odirs_is_not_taken_for_abnormal(data):
    odir(data / "odir5k", labels=["N", *cycle(["['C']", "['N']"], 59)])
    with pytest.raises(UserError, match="column labels, row 2 "):
        check(ODIR)


def test_a_column_that_the_user_added_to_odirs_table_is_kept(data):
    odir(data / "odir5k", note="my own")
    assert set(load_dataset(load_job(ODIR)).texts) == {"my own"}


def test_what_is_missing_is_named_with_the_source_the_licence_and_the_layout(data, monkeypatch, tmp_path):
    def problem(job=HAM):
        with pytest.raises(UserError) as raised:
            check(job)
        first, rest = str(raised.value).split("\n", 1)
        assert all(words in rest for words in ("10.7910/DVN/DBW86T", "CC BY-NC 4.0", "part_2.zip"))
        return first

    assert "has no folder ham10000" in problem()
    ham10000(data / "ham10000/old")
    shutil.copytree(data / "ham10000/old", data / "ham10000/new")
    assert "keep one" in problem()
    shutil.rmtree(data / "ham10000/old")
    (data / "ham10000/new/HAM10000_images_part_2.zip").unlink()
    assert "lacks HAM10000_images_part_1.zip and" in problem()
    monkeypatch.delenv("FAIRRAY_DATA")
    assert "FAIRRAY_DATA is not set" in problem(shutil.copy(HAM, tmp_path))


@pytest.mark.parametrize("name", DATA_SETS)
def test_each_data_set_says_where_it_is_obtained(data, tmp_path, name):
    (tmp_path / "job.yaml").write_text(f"include: builtin:{name}")
    with pytest.raises(UserError, match=rf"(?s)Obtain it from https://.*Licence: .*/{name} should hold"):
        check(tmp_path / "job.yaml")


@pytest.mark.parametrize("has_data", [True, False])
def test_a_submitted_job_is_whole_and_reads_the_clusters_folder(
    data, tmp_path, monkeypatch, command, has_data
):
    class Client:
        def __init__(self, address): ...

        def require_our_ray(self): ...

        def send(self, identity, words, folder, metadata):
            shutil.copytree(folder, tmp_path / "sent")

    monkeypatch.setattr(fairray, "JobsClient", Client)
    if has_data:
        ham10000(data / "ham10000")
    Path("short.yaml").write_text("train: {epochs: 7}")
    Path("job.yaml").write_text("include: [builtin:ham10000, short.yaml]")
    command("submit", "train", "job.yaml", "--no-wait")
    Path("short.yaml").unlink()
    theirs = ham10000(tmp_path / "cluster/ham10000", "HAM10000_metadata.csv", "folders")
    monkeypatch.setenv("FAIRRAY_DATA", str(tmp_path / "cluster"))
    job = load_job("sent/job.yaml")
    assert (job.train.epochs, job.data.manifest, check(job)["rows"]) == (7, str(theirs), 60)


@pytest.mark.parametrize(
    "path", [HAM, FACES, ODIR, ROOT / "jobs/odir-findings.yaml"], ids=lambda path: path.stem
)
def test_the_real_data_is_found(path):
    require_real_data()
    assert all(map(Path.is_file, map(Path, load_job(path).data.locations)))
