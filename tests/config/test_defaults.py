"""A job gets what `init` would have written, unless it speaks of training."""

import pytest
import yaml

import fairray
from fairray.config import job_differences
from fairray.config.schema import CONTROL
from fairray.experiments.study import arms_of


@pytest.fixture
def bare(job_file):
    data = fairray.load_job(job_file).data.model_dump(exclude_unset=True)
    return fairray.Job.model_validate({"data": data})


def test_a_job_with_only_data_is_the_one_that_init_writes(bare, manifest, tmp_path):
    fairray.init_job(manifest, tmp_path / "job.yaml")
    drafted = yaml.safe_load((tmp_path / "job.yaml").read_text()) | {"data": bare.data.model_dump()}
    assert fairray.Job.model_validate(drafted).model_dump() == bare.model_dump()
    assert (bare.fairness.method, bare.train.epochs) == ("refit", 0)
    control = fairray.override_job(bare, CONTROL | {"train.seed": 1})
    assert (control.fairness.method, control.train.epochs, control.fairness.lambda_) == ("refit", 0, 0)


def test_neither_a_key_for_speed_nor_an_arm_nor_the_control_changes_the_recipe(bare):
    assert not job_differences(bare, fairray.override_job(bare, ["train.micro_batch_size=8"]))
    (arm,) = arms_of(
        fairray.override_job(bare, ["comparison.arms.a.fairness.method=group_thresholds"])
    ).values()
    assert list(job_differences(bare, arm)) == ["fairness.method"]
    with pytest.raises(fairray.UserError, match=r"set train\.epochs"):
        fairray.override_job(bare, ["fairness={method: refit, training_lambda: 1}"])


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("train.learning_rate=1e-4", (10, "decision", True, 1)),
        ("model.train_image=2", (10, "decision", True, 1)),
        ("fairness.method=training", (10, "decision", True, 1)),
        ("train.epochs=0", (0, "decision", True, 1)),
        ("fairness.score=pair", (10, "pair", False, 0.01)),
        ("comparison.gap=recall_gap", (10, "pair", False, 0.01)),
    ],
)
def test_one_that_speaks_of_training_aims_its_penalty_there_at_the_gap_that_is_judged(
    bare, setting, expected
):
    job = fairray.override_job(bare, [setting])
    fairness = job.fairness
    assert (job.train.epochs, fairness.score, fairness.given_label, fairness.epsilon) == expected
    assert (fairness.method, fairness.lambda_, fairness.max_loss) == ("training", 1, None)
