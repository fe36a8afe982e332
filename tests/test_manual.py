"""The manual's examples run, and its links and names exist."""

import re
import shlex
import shutil

import pandas as pd
import pytest
import typer.main
import yaml

import fairray
from fairray.cli import app
from fairray.config import flatten
from tests import support
from tests.support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(text):
    lines = re.findall(r"^[# ]*fairray (.*)", text.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(re.split(r"  | > \S+\.json", line)[0], comments=True) for line in lines]


def every_command(group):
    yield group
    for command in getattr(group, "commands", {}).values():
        yield from every_command(command)


def parse(words):
    """Raises on an unknown command or flag, or a missing argument."""
    command, words = typer.main.get_command(app), list(words)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    command.make_context(command.name, words)


def test_every_example_of_a_command_parses():
    texts = [block for page in PAGES for block in blocks(page, "sh")]
    texts += [command.epilog or "" for command in every_command(typer.main.get_command(app))]
    texts += [path.read_text() for path in ROOT.glob("jobs/*.yaml")]
    examples = [words for text in texts for words in commands(text) if "--help" not in words]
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


def test_the_api_page_lists_exactly_the_public_names():
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", " ".join(cells))) == fairray.__all__
    assert all(getattr(fairray, name).__doc__ for name in fairray.__all__)


def test_every_key_of_a_job_is_described(make_job):
    described = " ".join(re.findall(r"`[^`\n]+`", " ".join(page.read_text() for page in PAGES)))
    keys = {key.split(".")[1] for key in flatten(make_job("search.seed=0").model_dump()) if "." in key}
    assert {key for key in keys if not re.search(rf"\b{key}\b", described)} == set()


def test_the_examples_of_a_job_load(tmp_path):
    jobs = [block for page in PAGES for block in blocks(page, "yaml") if "  attributes:" in block]
    assert len(jobs) >= 2
    for job in jobs:
        (tmp_path / "job.yaml").write_text(job)
        fairray.load_job(tmp_path / "job.yaml")


@pytest.mark.slow
def test_the_tutorial_leads_from_a_table_to_a_verdict_and_scores(manifest, tmp_path):
    """As it is written, but for a tiny model and a short study."""
    shutil.copy(manifest, tmp_path / "scans.csv")
    shutil.copytree(manifest.with_name("scans"), tmp_path / "scans")
    page = ROOT / "docs/tutorial.md"
    init, *others = commands("".join(blocks(page, "sh")))
    support.fairray(*init, cwd=tmp_path)
    guessed = fairray.load_job(tmp_path / "job.yaml").data
    assert (guessed.text, guessed.label.column, guessed.subject) == ("note", "disease", "patient")

    (job,) = (yaml.load(block, yaml.BaseLoader) for block in blocks(page, "yaml"))
    drafted = yaml.load((tmp_path / "job.yaml").read_text(), yaml.BaseLoader)
    assert all(drafted[part].items() <= job[part].items() for part in ("model", "fairness", "train"))
    job["model"] = {"name": "tiny", "pretrained": "random"}
    job["comparison"] |= {"seeds": 1, "folds": 2}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    printed = {words[0]: support.fairray(*words, cwd=tmp_path).stdout for words in others}
    assert "Verdict: " in printed["study"] and "finished" in printed["runs"]
    assert (tmp_path / "runs/first/report.html").exists()
    assert pd.read_csv(tmp_path / "scores.csv").score.count() == 400
