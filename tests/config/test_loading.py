import pytest

from fairray import UserError, load_job, override_job
from fairray.config import dump_job
from fairray.config.towers import DEFAULT_MODEL
from fairray.experiments.search.space import resolve_search
from tests.support import ROOT

JOB = """
data:
  manifest: data/rows.csv
  label: ill
  attributes: {sex: sex, age: {column: age, bins: [50, 60]}}
  prompts: {no: healthy, yes: ill}
"""


@pytest.fixture
def load(tmp_path):
    def load(text=JOB, *overrides, encoding="utf-8"):
        (tmp_path / "study.yaml").write_text(text, encoding=encoding)
        return load_job(tmp_path / "study.yaml", overrides)

    return load


def test_everything_but_data_has_a_default(load):
    job = load()
    assert (job.name, job.model.name, job.model.pretrained) == ("study", f"hf-hub:{DEFAULT_MODEL}", None)
    assert job.fairness.attributes == {"sex": 1, "age": 1}
    assert (job.comparison.attribute, job.comparison.gap, job.data.positive) == ("sex", "eodds", "yes")


def test_unquoted_words_and_numbers_mean_what_their_key_expects(load):
    job = load(JOB + "  positive: no\nname: 007\nfairness: {given_label: yes}\ntrain: {learning_rate: 1e-4}")
    assert job.data.classes == ["yes", "no"]
    assert (job.name, job.fairness.given_label, job.train.learning_rate) == ("007", True, 1e-4)


@pytest.mark.parametrize(
    ("negative", "positive"),
    [
        *(("no", "yes"), ("0", "1"), ("False", "True"), ("N", "Y"), ("-1", "1"), ("absent", "present")),
        *(("Normal", "pneumonia"), ("benign", "malignant"), ("no glaucoma", "glaucoma")),
        *(("non-melanoma", "melanoma"), ("healthy", "nodule"), ("HER2 negative", "HER2 positive")),
    ],
)
def test_the_class_that_denies_the_finding_is_negative_in_either_order(load, negative, positive):
    for first, last in (negative, positive), (positive, negative):
        assert load(JOB, f"data.prompts={{{first}: a, {last}: b}}").data.classes == [negative, positive]


def test_a_stated_positive_class_stays_and_other_classes_go_by_their_order(load):
    assert load(dump_job(load(JOB, "data.prompts={yes: a, no: b}", "data.positive=no"))).data.positive == "no"
    assert load(JOB, "data.prompts={young: a, old: b}").data.positive == "old"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same_job(load, encoding):
    assert load(JOB.replace("\n", "\r\n"), encoding=encoding) == load()


def test_a_file_copied_from_a_web_page_is_the_same_job(load):
    assert load(JOB.replace(" ", "\N{NO-BREAK SPACE}")) == load()


def test_paths_follow_the_file_and_overrides_the_working_directory(load, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    job = load(JOB + "model: {name: 'local-dir:clip'}", "data.images=scans", "tracking.uri=sqlite:///m.db")
    assert job.data.manifest == str(tmp_path / "data/rows.csv")
    assert job.model.name == f"local-dir:{tmp_path}/clip"
    assert job.data.images == str(tmp_path / "elsewhere/scans")
    assert job.tracking.uri == f"sqlite:///{tmp_path}/elsewhere/m.db"


def test_a_resolved_job_reads_back_the_same_but_for_a_password(load):
    job = load(JOB, "fairness.attributes={age&sex: 0.5}", "model.train_image=2")
    assert load(dump_job(job)) == job
    assert (job.reported_attributes, job.model.train_image) == (["sex", "age", "age & sex"], 2)
    assert "secret" not in dump_job(load(JOB, "tracking.uri=postgresql://me:secret@localhost/mlflow"))


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("fairness: {lamda: 1}", "unknown key fairness.lamda; did you mean lambda?"),
        ("trian: {epochs: 1}", "did you mean train?"),
        ("fairness: {epsilon: 0}", "fairness.epsilon is '0'; it should be greater than 0"),
        ("fairness: {lambda: .nan}", "fairness.lambda"),
        ("fairness: {attributes: [race]}", "names 'race'"),
        ("model: {name: ViT-B-32}", "name needs pretrained"),
        ("model: {train_image: some}", "choose all, projection, none"),
        ("train: {batch_size: 2}\ncluster: {workers: 3}", "global batch"),
        ("train: {seed: 1, seed: 2}", "line 7: seed is given twice"),
        ("  positive: maybe", "choose one of"),
        ("  image: {file}.jpg", "in quotes"),
        ("format_version: 2", "newer fairray"),
        ("name: !!python/object/apply:os.getcwd []", "name is"),
        ("a: &a [*a]", "levels deep"),
        pytest.param("#" * 300_000, "may hold 256 kB", id="huge"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(load, addition, message):
    with pytest.raises(UserError, match=r"study\.yaml") as raised:
        load(JOB + addition)
    assert message in str(raised.value)


def test_settings_that_need_a_label_are_refused_without_one(load):
    with pytest.raises(UserError, match=r"fairness\.given_label needs data\.label"):
        load(JOB, "data.label=null", "data.prompts={}", "fairness.given_label=true")


@pytest.mark.parametrize("path", sorted((ROOT / "jobs").glob("*.yaml")), ids=lambda path: path.name)
def test_shipped_jobs_are_valid(path):
    assert load_job(path).name == path.stem


@pytest.mark.parametrize(
    "override",
    [
        "fairness.attributes=[age]",
        "fairness.attributes.age=2",
        "data.attributes=[site]",
        "data.prompts={well: healthy, sick: ill}",
        "model.name=hf-hub:example/model",
        "model.image_size=64",
    ],
)
def test_overriding_a_job_is_the_same_as_setting_a_key(load, tmp_path, override):
    expected = load(JOB, override)
    assert override_job(override_job(load(), {"train.seed": 0}), [override]) == expected
    assert override_job(tmp_path / "study.yaml", [override]) == expected


def test_an_override_keeps_what_was_stated_or_edited_in_place(load):
    stated = override_job(load(JOB, "comparison.attribute=sex"), ["fairness.attributes=[age]"])
    assert stated.comparison.attribute == "sex"
    tagged = load(JOB + "model: {name: ViT-B-16, pretrained: openai}")
    assert override_job(tagged, ["model.name=ViT-B-32"]).model.pretrained == "openai"
    edited = load()
    edited.fairness.attributes["age"], edited.train.epochs = 3, 1
    assert override_job(edited, {}) == edited


def test_no_trial_of_a_search_changes_what_the_verdict_is_about(load):
    job = resolve_search(load(JOB, "search.space={fairness.attributes: [[age], [sex]]}"))
    assert override_job(job, ["fairness.attributes=[age]"]).comparison.attribute == "sex"
