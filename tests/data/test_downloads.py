"""The shipped jobs and `init`, on made-up files in the layouts of public data sets."""

import shutil
import zipfile

import pytest

from fairray import UserError, check, init_job, load_job
from fairray.data.manifest import load_dataset
from tests.data.hospital import cycle, picture, table
from tests.support import ROOT, require_real_data

ROWS = range(120)


@pytest.fixture(autouse=True)
def data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FAIRRAY_DATA", str(tmp_path / "data"))


def shipped(name):
    """Its files are found when it is used."""
    return load_job(ROOT / f"jobs/{name}.yaml")


def marked(job, rows):
    """Half are blank, a quarter 1, and an eighth each 0 and -1."""
    marks = ["", "1.0", "", "-1.0", "", "1.0", "", "0.0"]
    return {name: cycle(marks[n % 8 :] + marks[: n % 8], rows) for n, name in enumerate(job.data.findings)}


def chexpert(folder):
    job = shipped("chexpert")
    paths = [
        f"CheXpert-v1.0-small/train/patient{row // 3:05}/study{row % 3 + 1}/view1_frontal.jpg" for row in ROWS
    ]
    for row, path in enumerate(paths):
        picture(folder / "data/chexpert" / path, row)
    views = {"Frontal/Lateral": ["Frontal"] * 112 + ["Lateral"] * 8, "AP/PA": ["AP"] * 112 + [""] * 8}
    people = {"Sex": cycle(["Female"] * 3 + ["Male"] * 3, 120), "Age": [20 + 2 * (row // 3) for row in ROWS]}
    return job, table(
        folder / "data/chexpert/CheXpert-v1.0-small/train.csv",
        Path=paths,
        **people,
        **views,
        **marked(job, 120),
    )


def chestxray14(folder):
    job, root = shipped("chestxray14"), folder / "data/chestxray14"
    names = [name.replace(" ", "_") for name in job.data.findings][1:]
    lists = ["No Finding", "|".join(names[::2]), "|".join(names)]
    lines = [
        "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,View Position,"
        "OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y],"
    ]
    for row in ROWS:
        picture(file := root / f"images_{row // 10 + 1:03}/images/{row // 3:08}_{row % 3:03}.png", row)
        person = f"{row // 3},{20 + 2 * (row // 3):03}Y,{'FM'[row // 3 % 2]}"
        lines.append(f"{file.name},{lists[row % 3]},{row % 3},{person},PA,2500,2048,0.143,0.143,")
    (root / "Data_Entry_2017.csv").write_text("\n".join(lines) + "\n")
    return job, root / "Data_Entry_2017.csv"


def test_chexpert(tmp_path):
    found = check(chexpert(tmp_path)[0])
    assert (found["rows"], found["subjects"], found["skipped"]["rows"]) == (112, 38, 8)
    assert list(found["findings"].values()) == [{"negative": 70, "positive": 28, "(missing)": 14}] * 14


def test_chestxray14(tmp_path):
    found = check(chestxray14(tmp_path)[0])
    assert (found["rows"], found["subjects"]) == (120, 40)
    assert [of["positive"] for of in found["findings"].values()] == [40, *[80, 40] * 7]
    assert list(found["attributes"]["age"].values()) == [30] * 4


def test_mimic_cxr(tmp_path):
    job, root = shipped("mimic-cxr"), tmp_path / "data/mimic-cxr/mimic-cxr-jpg/2.1.0"
    ids = {
        "dicom_id": [f"02aa804e-{row:08x}" for row in ROWS],
        "subject_id": [10000000 + 250000 * (row // 3) for row in ROWS],
        "study_id": [50000000 + row for row in ROWS],
    }
    (tmp_path / "data/mimic-cxr").mkdir(parents=True)
    with zipfile.ZipFile(tmp_path / "data/mimic-cxr/mimic-cxr-reports.zip", "w") as reports:
        for image, subject, study in zip(*ids.values(), strict=True):
            place = f"files/p{subject // 10**6}/p{subject}/s{study}"
            picture(root / f"{place}/{image}.jpg", study)
            reports.writestr(f"{place}.txt", f" FINAL REPORT\n HISTORY: ___\n\n IMPRESSION: Study {study}.\n")
    table(
        root / "mimic-cxr-2.0.0-metadata.csv.gz",
        **ids,
        ViewPosition=["LATERAL", "", *cycle(["PA", "AP"], 118)],
    )
    table(
        root / "mimic-cxr-2.0.0-split.csv.gz", **ids, split=["train"] * 72 + ["validate"] * 24 + ["test"] * 24
    )
    studies = {name: ids[name][:-1] for name in ("subject_id", "study_id")}
    table(root / "mimic-cxr-2.0.0-chexpert.csv.gz", **studies, **marked(job, 119))
    people = ids["subject_id"][::3]
    table(
        tmp_path / "data/mimic-cxr/physionet.org/files/mimiciv/3.1/hosp/patients.csv.gz",
        subject_id=people,
        gender=cycle("FM", 40),
        anchor_age=range(40, 80),
    )
    races = cycle(["WHITE - RUSSIAN", "BLACK/AFRICAN AMERICAN", "ASIAN", "UNABLE TO OBTAIN"], 36)
    table(
        tmp_path / "data/mimic-cxr/physionet.org/files/mimiciv/3.1/hosp/admissions.csv.gz",
        subject_id=people[:36] * 3,
        race=["OTHER"] * 36 + races * 2,
    )
    found = check(job)
    assert found["skipped"]["reasons"] == {
        "filter on ViewPosition": 2,
        "key that mimic-cxr-2.0.0-chexpert.csv.gz lacks": 1,
    }
    assert [split["rows"] for split in found["splits"].values()] == [70, 24, 23]
    assert found["attributes"]["race"] == {
        "Asian": 27,
        "Black": 27,
        "Hispanic": 0,
        "White": 25,
        "Other": 0,
        "(missing)": 38,
    }
    assert load_dataset(shipped("mimic-cxr")).texts[0] == "Study 50000002."


def test_init_finds_the_patient_in_the_path_and_asks_about_marks(tmp_path):
    expected, manifest = chexpert(tmp_path)
    to_do = init_job(manifest, tmp_path / "job.yaml")
    assert [line.split()[1] for line in to_do] == ["data.uncertain", "data.unmentioned"]
    with pytest.raises(UserError, match="what -1 and a blank mean"):
        check(tmp_path / "job.yaml")
    assert '# where: {"Frontal/Lateral": [Frontal]}' in (tmp_path / "job.yaml").read_text()
    settings = [
        "data.uncertain=left_out",
        "data.unmentioned=negative",
        "data.where={Frontal/Lateral: Frontal}",
    ]
    found, right = check(load_job(tmp_path / "job.yaml", settings)), check(expected)
    assert (found["findings"], found["subjects"]) == (right["findings"], right["subjects"])


def test_init_finds_findings_in_a_cell_and_images_in_many_folders(tmp_path):
    assert init_job(chestxray14(tmp_path)[1], tmp_path / "job.yaml") == []
    found = check(tmp_path / "job.yaml")
    assert (found["rows"], found["subjects"], len(found["findings"])) == (120, 40, 15)
    assert list(found["attributes"]["Patient Age"]) == ["<40", "40 to <60", "60 to <80", "80+"]


@pytest.mark.parametrize("packed", ["folders", "zips", "one zip"])
def test_init_finds_images_by_an_id_without_its_suffix(tmp_path, packed):
    ids = [f"ISIC_{row:07}" for row in range(60)]
    for row, name in enumerate(ids):
        picture(tmp_path / f"images_part_{1 + row // 30 * (packed != 'one zip')}/{name}.jpg", row)
    for folder in list(tmp_path.iterdir()) if packed != "folders" else ():
        shutil.make_archive(folder, "zip", tmp_path, folder.name)
        shutil.rmtree(folder)
    lesions = [f"HAM_{row // 2}" for row in range(60)]
    columns = {
        "dx": cycle(["nv", "mel", "bcc"]),
        "dx_type": cycle(["histo", "consensus"]),
        "sex": cycle("FFMM"),
    }
    assert (
        init_job(table(tmp_path / "t.csv", lesion_id=lesions, image_id=ids, **columns), tmp_path / "job.yaml")
        == []
    )
    found = check(tmp_path / "job.yaml")
    assert (found["subjects"], found["labels"]) == (30, {"bcc": 20, "mel": 20, "nv": 20})


def test_init_on_ham10000(tmp_path):
    require_real_data()
    assert init_job(ROOT.parent / "shared/data/ham10000/HAM10000_metadata.csv", tmp_path / "job.yaml") == []
    data = load_job(tmp_path / "job.yaml").data
    assert (data.image, data.label.column, data.subject) == ("{image_id}.jpg", "dx", "lesion_id")
    assert data.images.endswith("images.tar") and list(data.attributes) == ["age", "sex"]


def test_init_on_odirs_own_table(tmp_path):
    require_real_data()
    init_job(ROOT.parent / "shared/data/odir5k/full_df.csv", tmp_path / "job.yaml")
    data = load_job(tmp_path / "job.yaml").data
    assert (list(data.findings), data.subject) == (list("NDGCAHMO"), "ID")
    assert data.image == "preprocessed_images/{filename}"


def test_chestxray14s_table_of_2020(tmp_path):
    job, old = chestxray14(tmp_path)
    old.with_stem("Data_Entry_2017_v2020").write_text(old.read_text().replace("Gender", "Sex"))
    old.unlink()
    assert check(job)["attributes"]["sex"] == {"F": 60, "M": 60}


@pytest.mark.parametrize("packed", ["folders", "zips", "zips of folders"])
def test_chexpert_in_the_batches_of_stanford_aimi(tmp_path, packed):
    old = chexpert(tmp_path)[1]
    expected, root = load_dataset(shipped("chexpert")).fingerprint(), old.parents[1] / "chexpertchestxrays"
    (first := root / "CheXpert-v1.0 batch 1 (validate & csv)").mkdir(parents=True)
    (first / "train.csv").write_text(old.read_text().replace("-small", ""))
    for n in range(3):
        (batch := root / f"CheXpert-v1.0 batch {n + 2} (train {n + 1})").mkdir()
        for patient in sorted(old.parent.glob("train/*"))[:14]:
            shutil.move(patient, batch)
        if packed != "folders":
            shutil.make_archive(batch, "zip", *([batch] if packed == "zips" else [root, batch.name]))
            shutil.rmtree(batch)
    shutil.rmtree(old.parent)
    assert load_dataset(shipped("chexpert")).fingerprint() == expected
    init_job(first / "train.csv", tmp_path / "job.yaml")
    settings = ["data.uncertain=left_out", "data.unmentioned=negative"]
    assert check(load_job(tmp_path / "job.yaml", settings))["rows"] == 120


def test_init_on_the_columns_of_pad_ufes_20(tmp_path):
    names = [f"PAT_{row // 2}_{row}_7.png" for row in range(60)]
    for row, name in enumerate(names):
        picture(tmp_path / f"images/imgs_part_{1 + row // 20}/{name}", row)
    columns = {
        "patient_id": [f"PAT_{row // 2}" for row in range(60)],
        "genero": cycle(["FEMALE", "FEMALE", "MALE", "MALE"]),
        "skin_cancer_history": cycle(["True", "False"]),
        "fitspatrick": cycle(["1.0", "1.0", "3.0", "3.0", "", ""]),
        "diagnostic": cycle(["NEV", "BCC", "ACK"]),
    }
    assert init_job(table(tmp_path / "metadata.csv", **columns, img_id=names), tmp_path / "job.yaml") == []
    found = check(tmp_path / "job.yaml")
    assert found["labels"] == {"ACK": 20, "BCC": 20, "NEV": 20}
    assert list(found["attributes"]) == ["genero", "fitspatrick"]


def test_init_takes_the_column_whose_files_exist_and_never_an_address(tmp_path):
    hashes = [f"{row * 7919:032x}" for row in range(60)]
    columns = {"md5hash": hashes, "fitzpatrick_scale": cycle([1, 2, -1]), "label": cycle(["acne", "eczema"])}
    columns["url"] = [f"https://example.org/{row}.jpg" for row in range(60)]
    columns["url_alphanum"] = [f"httpsexampleorg{row}.jpg" for row in range(60)]
    manifest = table(tmp_path / "fitzpatrick17k.csv", **columns)
    assert any("set data.image to" in each for each in init_job(manifest, tmp_path / "without.yaml"))
    for row, name in enumerate(hashes):
        picture(tmp_path / f"data/finalfitz17k/{name}.jpg", row)
    init_job(manifest, tmp_path / "job.yaml")
    assert load_job(tmp_path / "job.yaml").data.image == "data/finalfitz17k/{md5hash}.jpg"
