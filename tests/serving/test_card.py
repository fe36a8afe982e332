import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from markdown_it import MarkdownIt

import fairray
from fairray.data.problems import row_list
from fairray.report.page import markdown, without_row_numbers
from tests.support import predictions

SCORE = """
import json, sys, torch
from PIL import Image
usage = json.load(open(FOLDER + "/fairray.json"))
pixels = torch.stack([preprocess(Image.open(path)) for path in sys.argv[1:]])
texts = model.encode_text(tokenizer([texts[0] for texts in usage["prompts"].values()]), normalize=True)
logits = model.logit_scale.exp() * model.encode_image(pixels, normalize=True) @ texts.T
assert "fairray" not in sys.modules
print(logits.softmax(dim=1)[:, 1].tolist())
"""


def offline(program, files, home):
    """In a fresh process, with no model cache."""
    settings = {"HF_HOME": str(home), "HF_HUB_CACHE": str(home), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, "-c", program, *files], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_card_gives_each_groups_result(run):
    card = (run.model_folder / "README.md").read_text()
    for name, group in run.metrics()["test"].attributes["clinic"].groups.items():
        assert f"| {name} | {group.count} | {100 * group.auc:.1f} (" in card
    assert f"exceeds {run.summary().threshold}." in card and "## Limits" in card
    assert MarkdownIt().enable("table").render(card).count("<table>") == 3


@pytest.mark.parametrize(
    ("warning", "rows", "shown"),
    [
        ("Odd", [7], "Odd (1 row)."),
        ("Odd (very)", [2, 3, 4, 9], "Odd (very) (4 rows)."),
        ("Odd", range(2, 5000, 2), "Odd (2,499 rows)."),
        ("Odd, 2,499 in all", range(2, 5000, 2), "Odd, 2,499 in all."),
    ],
)
def test_a_warnings_rows_are_counted_and_not_listed(warning, rows, shown):
    assert without_row_numbers(f"{warning} ({row_list(rows, 10)}).") == shown


@pytest.mark.parametrize("name", ["<script>", "a|b", "[x](y)", "$x$ *y* `z`", "a &amp; b\\"])
def test_a_groups_name_stays_text(name):
    tokens = MarkdownIt().enable("table").parse(f"| group |\n|---|\n| {markdown(name)} |")
    cell = [token for token in tokens if token.type == "inline"][1]
    assert [(child.type, child.content) for child in cell.children] == [("text", name)]


@pytest.mark.slow
@pytest.mark.parametrize("joined", [False, True], ids=["native", "joined"])
def test_the_cards_example_gives_the_runs_scores_offline(run, joined, make_job, manifest, tmp_path):
    if joined:
        towers = "image_tower: resnet18.a1_in1k, text_tower: sentence-transformers/all-MiniLM-L6-v2"
        job = make_job(f"model={{{towers}, image_size: 32, train_image: 1, train_text: 1}}", "train.epochs=1")
        run = fairray.train(job, tmp_path / "run", local=True)
    moved = f"FOLDER = {str(shutil.copytree(run.model_folder, tmp_path / 'moved'))!r}\n"
    judged = predictions(run)[:4]
    files = [manifest.parent / name for name in judged.image]
    (example,) = re.findall(r"```python\n(.*?)```", (run.model_folder / "README.md").read_text(), re.DOTALL)
    np.testing.assert_allclose(offline(moved + example + SCORE, files, tmp_path), judged.score, atol=1e-4)
    if joined:
        own = moved + "import sys, fairray; print(fairray.predict(FOLDER, sys.argv[1:]).score.tolist())"
        np.testing.assert_allclose(offline(own, files, tmp_path), judged.score, atol=1e-4)
