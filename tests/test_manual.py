"""The manual's commands run, its reference is the code's, and its links and names exist."""

import difflib
import json
import re
import shlex
import shutil
import zipfile

import pandas as pd
import pytest
import typer.main
import yaml
from PIL import Image

import fairray
from docs import generate
from fairray.cli import app
from fairray.config import flatten
from fairray.data.demo import write_simulated_data
from fairray.data.texts import text_columns
from tests.support import ROOT

WRITTEN = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
PAGES = [*WRITTEN, *sorted(generate.FOLDER.glob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
# The last test runs the commands of these pages, in this order and in one folder.
WALKED = [
    ROOT / f"docs/{name}.md" for name in ("tutorial", "studies", "evaluation", "handover", "records", "data")
]
SERVICE = "tests/cluster/test_service.py::test_the_service_runs_a_job_on_loopback"
# Commands that start servers or install, and where a test or CI runs each.
RUN_ELSEWHERE = {
    "pip install path/to/fairray": "tests/test_wheel.py::test_its_demo_shows_a_gap_falling",
    "make demo": "tests/test_wheel.py::test_its_demo_shows_a_gap_falling",
    "fairray tune job.yaml": "tests/cluster/test_train_on_ray.py::test_a_search_and_its_runs_contact_nothing",
    "fairray ui": "tests/tracking/test_mirror.py::test_a_server_that_goes_down_loses_nothing",
    "mlflow models serve --model-uri runs/first/model --env-manager local": (
        "tests/serving/test_mlflow_model.py::test_mlflow_models_serve_answers"
    ),
    "fairray service start": SERVICE,
    ". fairray-service/env": SERVICE,
    "fairray submit train job.yaml --follow": SERVICE,
    "fairray service stop": SERVICE,
    "python -m docs.generate": "tests/test_manual.py::test_the_reference_is_what_the_code_gives",
    "make test": ".ci/run::make test",
    "make test-all": ".ci/run::make test-slow",
    "make test-ray": ".ci/run::make test-ray",
    "make lint": ".ci/run::make lint",
}
NEEDS = re.compile(r"[Nn]eeds (a GPU|a cluster|a download|Docker|hours|about \d\d minutes)")
BENCHMARK = re.compile(r"(?:\w+=\S+ )*python -m benchmarks\.(\w+)")
PROGRAM = r"(?:\w+=\S+ )*(?:fairray|python|pip|pytest|make|ray|mlflow|docker|kubectl|sbatch|curl) "
FENCED = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
COMMANDS = dict(generate.every_command(typer.main.get_command(app)))


def blocks(text, language):
    return [block for kind, block in FENCED.findall(text) if kind == language]


def commands(text):
    """Each command of a page, and whether its line, or its block's first, says what it needs."""
    text = re.sub(r"\\\n *", "", text)
    for kind, block in FENCED.findall(text):
        for line in block.splitlines():
            command = re.sub(r"(^| +)#.*", "", line).strip()
            if command and (kind == "sh" or re.match(PROGRAM, command)):
                yield command, bool(NEEDS.search(line) or NEEDS.match(block.removeprefix("# ")))
    for line in FENCED.sub("", text).splitlines():
        for command in re.findall(rf"(?:^    |`)({PROGRAM}[^`#]*)", line):
            # In a sentence, `fairray check` only names a command.
            if line.startswith("    ") or not any(f"{name} ".startswith(f"{command} ") for name in COMMANDS):
                yield command.strip(), bool(NEEDS.search(line))


def walked(page):
    found = (command for command, marked in commands(page.read_text()) if not marked)
    return [command for command in found if command.startswith("fairray ") and command not in RUN_ELSEWHERE]


def unaccounted(text):
    marked = {command for page in WRITTEN for command, needs in commands(page.read_text()) if needs}
    known = {*RUN_ELSEWHERE, *marked, *(command for page in WALKED for command in walked(page))}

    def is_benchmark(command):
        return (found := BENCHMARK.match(command)) and (ROOT / f"benchmarks/{found[1]}.py").exists()

    return [
        command
        for command, needs in commands(text)
        if not (is_benchmark(command) if "benchmarks" in command else needs or command in known)
    ]


@pytest.mark.parametrize("page", WRITTEN, ids=lambda page: page.name)
def test_every_command_is_run_by_a_test_or_says_what_it_needs(page):
    assert unaccounted(page.read_text()) == []


@pytest.mark.parametrize("command", ["fairray demo --local", "python -m benchmarks.absent", "make other"])
@pytest.mark.parametrize("form", ["```sh\n{}  # quick\n```", "```\n{}\n```", "    {}", "Run `{}` first."])
def test_a_new_command_would_be_found(command, form):
    assert unaccounted(form.format(command)) == [command]


def test_what_runs_a_command_elsewhere_exists():
    documented = {command for page in WRITTEN for command, _ in commands(page.read_text())}
    for command, place in RUN_ELSEWHERE.items():
        file, name = place.split("::")
        assert command in documented
        assert re.search(rf"^(def )?{name}", (ROOT / file).read_text(), re.MULTILINE), place


def parse(words):
    """Raises on an unknown command or flag, or a missing argument."""
    command, words = typer.main.get_command(app), list(words)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    command.make_context(command.name, words)


def test_every_example_of_a_command_parses():
    texts = [command for page in WRITTEN for command, _ in commands(page.read_text())]
    texts += [command.epilog or "" for command in (typer.main.get_command(app), *COMMANDS.values())]
    texts += [path.read_text() for path in ROOT.glob("jobs/*.yaml")]
    lines = re.findall(r"^[# ]*fairray (.*)", "\n".join(texts), re.MULTILINE)
    examples = [shlex.split(re.split(r"  | > \S+\.json", line)[0]) for line in lines if "--help" not in line]
    assert len(examples) > 40
    for words in examples:
        parse(words)
    with pytest.raises(Exception, match="--lcoal"):
        parse(["train", "job.yaml", "--lcoal"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_pages_that_the_code_names_exist():
    folders = ("fairray", "jobs", "cluster", "docker", "benchmarks")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file()]
    named = {name.decode() for path in files for name in re.findall(rb"docs/[\w/]+\.md", path.read_bytes())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_reference_is_what_the_code_gives():
    stored = {path.name: path.read_text(encoding="utf-8") for path in generate.FOLDER.iterdir()}
    assert stored == generate.pages(), "run python -m docs.generate"


def test_the_examples_of_a_job_load(job_file, tmp_path):
    """One that names no data is laid over a job that does."""
    examples = [block for page in WRITTEN if page != TUTORIAL for block in blocks(page.read_text(), "yaml")]
    assert len(examples) > 5
    for example in examples:
        if "manifest:" in example or "include:" in example:
            (tmp_path / "job.yaml").write_text(example)
            fairray.load_job(tmp_path / "job.yaml")
        else:
            sections = yaml.safe_load(example).items()
            changes = {f"{name}.{key}": value for name, keys in sections for key, value in keys.items()}
            fairray.load_job(job_file, {"model.pretrained": None, "model.name": "a/b"} | changes)


def write_like_ham10000(folder, patients, seed):
    """Simulated scans, in the publisher's files and columns."""
    rows = pd.read_csv(write_simulated_data(folder / "simulated", patients, seed))
    diagnoses = {"no": ["nv", "bkl", "df", "vasc"] * 3, "yes": ["mel", "bcc", "akiec"] * 4}
    table = pd.DataFrame(
        {
            "lesion_id": [f"HAM_{seed}{patient:06}" for patient in rows.patient],
            "image_id": [f"ISIC_{seed}{row:06}" for row in rows.index],
            "dx": [diagnoses[ill][row % 12] for row, ill in enumerate(rows.disease)],
            "dx_type": "histo",
            "age": 30.0 + rows.patient % 12 * 5,
            "sex": rows.sex,
            "localization": "back",
            "dataset": rows.clinic,
        }
    )
    table.to_csv(folder / "HAM10000_metadata.csv", index=False)
    for part in (1, 2):
        with zipfile.ZipFile(folder / f"HAM10000_images_part_{part}.zip", "w") as archive:
            for name, scan in list(zip(table.image_id, rows.image, strict=True))[part - 1 :: 2]:
                with archive.open(f"{name}.jpg", "w") as file:
                    Image.open(folder / "simulated" / scan).save(file, "JPEG", quality=95)
    (folder / "simulated").rename(folder / "new-images")
    return table


def edited_as_the_tutorial_says(draft):
    """Each of its blocks replaces the lines of the keys that it holds."""
    for block in blocks(TUTORIAL.read_text(), "yaml"):
        indent = re.match(" *", block)[0]
        keys = "|".join(re.findall(rf"^{indent}(\w+):", block, re.MULTILINE))
        lines = rf"(^{indent}({keys}):.*\n({indent} .*\n)*)+"
        draft, count = re.subn(lines, block, draft, flags=re.MULTILINE)
        assert count == 1
    return draft


def lines_edited(before, after):
    changes = difflib.SequenceMatcher(None, before.splitlines(), after.splitlines()).get_opcodes()
    # A line that only loses its comment need not be touched.
    kept = sum(
        line.split("  #")[0] in after.splitlines() for line in before.splitlines() if "  #" in line[4:]
    )
    return sum(max(b - a, d - c) for kind, a, b, c, d in changes if kind != "equal") - kept


def test_the_tutorial_makes_the_shipped_job_in_five_commands_and_ten_edited_lines(tmp_path, monkeypatch):
    monkeypatch.setattr("fairray.data.drafting.FEWEST_ROWS_TO_TUNE", 0)
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: True)
    to_a_paper, hand_over = (list(commands(part)) for part in TUTORIAL.read_text().split("## 6. Hand"))
    assert len(to_a_paper) <= 5 and len(hand_over) <= 3
    write_like_ham10000(tmp_path, 150, seed=0)
    job = tmp_path / "job.yaml"
    assert fairray.init_job(tmp_path / "HAM10000_metadata.csv", job) == []
    job.write_text(edited := edited_as_the_tutorial_says(draft := job.read_text()))
    assert lines_edited(draft, edited) <= 10
    ours = fairray.load_job(job, {"comparison.folds": 5})
    assert ours.data.images == [str(path) for path in sorted(tmp_path.glob("HAM10000_images_part_?.zip"))]
    shipped = fairray.load_job(ROOT / "jobs/ham10000-finetune.yaml")
    keys = {"data": {"image", "label", "prompts", "positive", "subject", "attributes"}}
    keys |= dict.fromkeys(("model", "fairness", "train", "evaluation", "comparison"), True)
    assert ours.model_dump(include=keys) == shipped.model_dump(include=keys)
    assert text_columns(ours.data) == [shipped.data.text.by]


@pytest.mark.slow
def test_the_manuals_commands_lead_from_a_table_to_a_paper_and_a_model(command, tmp_path, monkeypatch):
    """As they are written, but in this process, with a tiny model, one seed and two folds."""
    monkeypatch.setenv("FAIRRAY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    rows = write_like_ham10000(tmp_path, 150, seed=0)
    write_like_ham10000(tmp_path / "other", 60, seed=1).to_csv("march.csv", index=False)
    for archive in tmp_path.glob("other/*.zip"):
        shutil.unpack_archive(archive, "march")
    ill = rows.dx.isin(["mel", "bcc", "akiec"]) * 1
    scores = pd.DataFrame({"scan": rows.image_id, "patient": rows.lesion_id, "sex": rows.sex, "ill": ill})
    for name, noise in (("old.csv", 0.8), ("new.csv", 0.6)):
        scores.assign(risk=ill * (1 - noise) + rows.index % 7 / 6 * noise).to_csv(name, index=False)

    def edit_the_draft():
        job = yaml.load(edited_as_the_tutorial_says((tmp_path / "job.yaml").read_text()), yaml.SafeLoader)
        job |= {"model": {"name": "tiny", "pretrained": "random"}, "evaluation": {"resamples": 100}}
        job["comparison"]["seeds"] = 1
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
        job["data"] |= {"manifest": "other/HAM10000_metadata.csv", "images": "other/*.zip"}
        (tmp_path / "other-site.yaml").write_text(yaml.safe_dump(job, sort_keys=False))

    printed = {}
    for line in (line for page in WALKED for line in walked(page)):
        words = shlex.split(line.replace("--folds 5", "--folds 2").replace("--rows 200", "--rows 60"))[1:]
        printed[line] = command(*words, *["--local"] * (words[0] in ("train", "study")))
        if words[0] == "init":
            edit_the_draft()
        if words[0] in ("study", "evaluate", "compare", "adapt"):
            assert "Verdict: " in printed[line]

    for file in ("paper/report.docx", "paper/tables/checklist.csv", "runs/job-study/report.html", "runs.csv"):
        assert (tmp_path / file).stat().st_size
    assert (tmp_path / "model.onnx").exists() and (tmp_path / "runs/job-study/private/mistakes.html").exists()
    assert "The price of a smaller gap" in (tmp_path / "runs/first/report.html").read_text()
    assert pd.read_csv("scores.csv").score.count() == len(rows)
    assert printed["fairray register runs/first skin"].strip() == "models:/skin/1"
    assert_the_reference_names_what_was_written(tmp_path / "runs/first", tmp_path / "runs/job-study")


def assert_the_reference_names_what_was_written(run, study):
    reference = "".join(generate.pages()[page] for page in ("outputs.md", "statistics.md"))
    named = set(re.findall(r"[\w.]+", " ".join(re.findall(r"`([^`]+)`", reference))))
    comparison, metrics = (
        json.loads(p.read_text()) for p in (study / "comparison.json", run / "metrics.json")
    )
    keys = {key.rpartition(".")[2] for key in flatten(metrics) if ".labels." not in key} | {*comparison}
    written = {re.sub(r"(_interval)?(_reason|_left_out)?$", "", key) for key in keys}
    written |= {path.name for folder in (run, run / "model", study) for path in folder.glob("[!.]*")}
    written |= set(pd.read_parquet(run / "predictions.parquet")) - {"age", "sex"}
    assert written - named == set()
