import pytest

from fairray import UserError, load_job, override_job
from fairray.config import dump_job
from fairray.config.includes import BUILT_IN
from fairray.config.training import Train

BASE = """
name: base
data:
  manifest: rows.csv
  label: ill
  attributes: [sex, site]
  prompts: {no: healthy, yes: ill}
train: {epochs: 3, batch_size: 8}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parts").mkdir()

    def load(text, *overrides, base=BASE, **others):
        for name, content in {"base": base, **others}.items():
            (tmp_path / f"parts/{name}.yaml").write_text(content)
        (tmp_path / "job.yaml").write_text(text)
        return load_job("job.yaml", overrides)

    return load


def test_a_key_replaces_the_included_one_whole_and_leaves_the_rest_of_its_section(load):
    job = load("include: parts/base.yaml\ndata: {prompts: {well: healthy, sick: ill}}\ntrain: {epochs: 1}")
    assert (job.data.classes, job.data.label.column) == (["well", "sick"], "ill")
    assert (job.train.epochs, job.train.batch_size, job.name) == (1, 8, "job")


def test_a_later_file_wins_and_set_wins_over_all(load):
    text, more = "include: [parts/base.yaml, parts/more.yaml]", "train: {epochs: 5, seed: 2}"
    train = load(text, "train.seed=7", more=more).train
    assert (train.batch_size, train.epochs, train.seed) == (8, 5, 7)
    assert list(load(text, "data.attributes=[sex]").fairness.attributes) == ["sex"]


def test_paths_start_from_the_file_that_gives_them(load, tmp_path):
    data = load("include: parts/more.yaml\ndata: {images: scans}", more="include: base.yaml").data
    assert (data.manifest, data.images) == (str(tmp_path / "parts/rows.csv"), str(tmp_path / "scans"))


def test_a_stored_job_needs_none_of_its_files(load, tmp_path):
    job = load("include: parts/base.yaml")
    (tmp_path / "parts/base.yaml").unlink()
    (tmp_path / "stored.yaml").write_text(dump_job(job))
    assert load_job("stored.yaml") == job


def test_a_base_that_two_files_share_undoes_the_changes_of_neither(load):
    a, b = "include: base.yaml\ntrain: {epochs: 9}", "include: ../parts/base.yaml\ntrain: {seed: 4}"
    train = load("include: [parts/a.yaml, parts/b.yaml]", a=a, b=b).train
    assert (train.epochs, train.seed, train.batch_size) == (9, 4, 8)


def test_an_included_mapping_can_be_emptied(load):
    assert load("include: builtin:chexpert").data.where
    assert not load("include: builtin:chexpert\ndata: {where: {}}").data.where


FILTERED = BASE.replace(
    "  label:", "  where: {view: [PA], age: {at_least: 18}, ward: {exclude: A}}\n  label:"
)
FILTERS = {"view": {"keep": ["PA"]}, "age": {"at_least": 18}, "ward": {"exclude": ["A"]}}


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("{sex: F}", FILTERS | {"sex": {"keep": ["F"]}}),
        ("{age: {below: 65}}", FILTERS | {"age": {"at_least": 18, "below": 65}}),
        ("{ward: {exclude: [B]}}", FILTERS | {"ward": {"exclude": ["A", "B"]}}),
        ("{view: [AP]}", FILTERS | {"view": {"keep": ["AP"]}}),
        ("{view: null, ward: null}", {"age": {"at_least": 18}}),
        ("null", {}),
    ],
)
def test_filters_add_up(load, where, expected):
    in_a_file = load(f"include: parts/base.yaml\ndata: {{where: {where}}}", base=FILTERED)
    assert in_a_file == load("include: parts/base.yaml", f"data.where={where}", base=FILTERED)
    assert in_a_file.data.model_dump(exclude_none=True)["where"] == expected


def test_null_removes_an_included_key_or_section_and_a_blank_section_does_not(load):
    usual = load(BASE.partition("train:")[0]).train
    train = load("include: parts/base.yaml\ntrain: {epochs: null}").train
    assert (train.epochs, train.batch_size) == (Train().epochs, 8)
    assert load("include: parts/base.yaml\ntrain: null").train == usual
    assert load("include: parts/base.yaml\ntrain:\n  # epochs: 1").train.epochs == 3
    data = load("include: builtin:odir5k\ndata: {text: null, subject: null}").data
    assert (data.text, data.model_dump()["subject"]) == (None, None)


@pytest.mark.parametrize("weights", ["openai", "random", "mine.pt"])
def test_included_weights_do_not_outlive_a_new_name(load, weights):
    text, base = "include: parts/base.yaml", BASE + f"model: {{name: ViT-B-32, pretrained: {weights}}}"

    def models(name):
        yield lambda: load(f"{text}\nmodel: {{name: {name}}}", base=base).model
        yield lambda: load(text, f"model.name={name}", base=base).model

    for on_the_hub, other, same in zip(*map(models, ["org/clip", "ViT-B-16", "ViT-B-32"]), strict=True):
        assert (on_the_hub().name, on_the_hub().pretrained) == ("hf-hub:org/clip", None)
        assert same().pretrained.endswith(weights)
        with pytest.raises(UserError, match="name needs pretrained"):
            other()
    assert load(text, "model.pretrained=dfn2b", "model.name=ViT-B-16", base=base).model.pretrained == "dfn2b"
    assert load(base, "model.name=org/clip").model.pretrained is None


@pytest.mark.parametrize("name", ["$FAIRRAY_DATA/rows.csv", "${HOME}/rows.csv", "share$/rows.csv"])
def test_a_dollar_in_a_path_is_a_letter(load, tmp_path, monkeypatch, name):
    monkeypatch.setenv("FAIRRAY_DATA", "/elsewhere")
    assert load(BASE.replace("rows.csv", name)).data.manifest == str(tmp_path / name)


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_built_in_data_set_is_a_job_by_itself(load, name):
    job = load(f"include: {name}")
    assert job.data.labelled and override_job(job, {}) == job


@pytest.mark.parametrize(
    ("text", "more", "message"),
    [
        ("include: job.yaml", "", "job.yaml: the includes form a circle: job.yaml includes job.yaml"),
        ("include: parts/more.yaml", "include: ../job.yaml", "parts/more.yaml: the includes form a circle"),
        ("include: parts/more.yaml", "include: gone.yaml", "parts/more.yaml: include names gone.yaml, but"),
        ("include: parts", "", "job.yaml: include names parts, but there is no file"),
        ("include: ham10000", "", "job.yaml: include .* did you mean builtin:ham10000"),
        ("include: builtin:ham", "", "job.yaml: include names builtin:ham; choose one of .*builtin:ham10000"),
        ("include: [builtin: ham10000]", "", "job.yaml: include takes .* no space after builtin:"),
        ("include: s3://bucket/base.yaml", "", "job.yaml: include takes a file's path"),
        ("include: parts/more.yaml", "- a", "parts/more.yaml: an included file is a YAML mapping"),
        ("include: parts/more.yaml", "a: [", "parts/more.yaml, line 1: not valid YAML"),
        ("include: parts/more.yaml", "format_version: 99", "parts/more.yaml: format version 99"),
        (f"include: [{'parts/base.yaml, ' * 60}]", "", "job.yaml: a job may be made of 50 files"),
        (BASE + "includes: x", "", "job.yaml: unknown key includes; did you mean include"),
    ],
)
def test_a_wrong_include_names_the_file_that_has_it(load, text, more, message):
    with pytest.raises(UserError, match=f"^{message}"):
        load(text, more=more)


def test_a_wrong_key_names_the_file_that_gave_it(load):
    text = "include: parts/base.yaml\ntrain: {seed: few}"
    with pytest.raises(UserError) as raised:
        load(text, "train.batch_size=1", base=BASE.replace("epochs", "epoch"))
    assert [line.split(";")[0] for line in str(raised.value).splitlines()] == [
        "job.yaml: train.batch_size is '1'",
        "job.yaml: train.seed is 'few'",
        "parts/base.yaml, which job.yaml includes: unknown key train.epoch",
    ]


def test_set_cannot_include(load):
    with pytest.raises(UserError, match="only a job's file can include"):
        load(BASE, "include=builtin:odir5k")
