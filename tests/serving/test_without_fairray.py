"""The card's programs, as they are printed, in a process that cannot import fairray."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import fairray
from tests.model.zoo import VISION, write_siglip
from tests.support import ROOT, edited_manifest, predictions, with_findings

pytestmark = pytest.mark.slow
REFIT = ("train.epochs=0", "fairness.method=refit", "fairness.lambda=1")
ONLY_ONNXRUNTIME = ("torch", "onnx", "transformers", "open_clip")


def run_as_printed(program, arguments, home, absent=()):
    """Offline, with no model cache. Returns the scores and the decisions."""
    guard = f"import sys; sys.modules.update(dict.fromkeys({('fairray', *absent)}))\n"
    settings = {"HF_HOME": str(home), "HF_HUB_CACHE": str(home), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, "-c", guard + program, *arguments],
        env=os.environ | settings,
        cwd=home,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    _, *columns = zip(*(line.split("\t") for line in done.stdout.splitlines()), strict=True)
    return (np.array([*map(json.loads, column)]) for column in columns)


def three_classes(rows):
    return rows.assign(disease=rows.disease.mask((rows.disease == "no") & (rows.clinic == "rural"), "other"))


@pytest.fixture(params=["prompts", "findings", "by group", "joined"])
def handed_over(request, make_job, manifest, tmp_path):
    """Between them, every library, kind of head and kind of label."""
    if request.param == "prompts":
        return request.getfixturevalue("run")
    if request.param == "joined":
        towers = "image_tower: resnet18.a1_in1k, text_tower: sentence-transformers/all-MiniLM-L6-v2"
        settings = f"model={{{towers}, image_size: 32, train_image: 1, train_text: 1}}", "train.epochs=1"
    elif request.param == "findings":
        # With blocks and patches enough for the head to read the image's centre.
        write_siglip(tmp_path / "siglip", vision_config=VISION | {"num_hidden_layers": 4, "patch_size": 8})
        settings = f"model={{name: {tmp_path / 'siglip'}}}", *REFIT, *with_findings(manifest, tmp_path)
    else:
        settings = (
            f"model={{name: {request.getfixturevalue('zoo') / 'clip'}}}",
            *(*REFIT, "fairness.method=group_thresholds", "fairness.head=linear"),
            edited_manifest(manifest, tmp_path / "rows.csv", three_classes),
            "data.prompts={no: one, yes: two, other: three}",
        )
    return fairray.train(make_job(*settings), tmp_path / "run", local=True)


def test_both_programs_give_the_judged_scores_and_decisions(handed_over, manifest, strangers, tmp_path):
    folder = shutil.copytree(handed_over.model_folder, tmp_path / "moved")
    for_onnx, for_library = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    model, file = fairray.load_model(folder), fairray.export(folder, tmp_path / "model.onnx")
    assert for_onnx in onnx.load(file).doc_string
    judged = predictions(handed_over).query("split == 'test' and clinic == 'rural' and not unfamiliar")[:20]
    Image.open(manifest.parent / judged.image.iloc[0]).resize((75, 51)).save(
        larger := tmp_path / "larger.png"
    )
    files = [*(manifest.parent / name for name in judged.image), larger, *strangers]
    group = ["rural"] * bool(model.attribute)
    predicted = fairray.predict(folder, files, group=next(iter(group), None))
    assert predicted.unfamiliar[-3:].all()

    for program, place, absent in ((for_onnx, file, ONLY_ONNXRUNTIME), (for_library, folder, ())):
        scores, decisions = run_as_printed(program, [place, *group, *files], tmp_path, absent)
        np.testing.assert_allclose(scores[: len(judged)], judged[model.score_columns], atol=1e-4)
        np.testing.assert_allclose(scores, predicted[model.score_columns], atol=1e-4)
        assert list((decisions == -1).all(axis=1)) == list(predicted.unfamiliar)
        decided = decisions[: len(judged)] if model.task.findings else decisions[: len(judged), 0]
        assert model.task.decision_names(decided) == list(judged.decision)

    session = onnxruntime.InferenceSession(file)
    batch = {"pixels": np.stack([Image.open(path) for path in files[:3]])}
    scores, _, unfamiliar = session.run(None, batch | {"group": np.zeros(3, int)} if group else batch)
    np.testing.assert_allclose(scores, judged[model.score_columns][:3], atol=1e-4)
    assert not unfamiliar.any()
    names = [weights.name for weights in onnx.load(file).graph.initializer]
    assert not [name for name in names if "text" in name] and str(ROOT).encode() not in file.read_bytes()


def test_a_file_that_would_give_other_scores_is_withheld(run, tmp_path, monkeypatch, command):
    from fairray.model.resizing import Resizing

    assert "choose onnx" in command("export", run.path, "--format", "pickle", status=2)
    assert "makes no decisions" in command("export", "tiny:random", status=2)
    assert "it exists" in command("export", run.path, "--out", run.job_file, status=2)
    monkeypatch.setattr(Resizing, "__call__", lambda *call, own=Resizing.__call__: own(*call).mT)
    assert "withheld" in command("export", run.path, status=1)
    assert not list(tmp_path.glob("*.onnx"))
