import numpy as np
import pytest
import torch

from fairray import FairnessPenalty
from fairray.training.penalty import JobPenalty


@pytest.mark.parametrize(("over_groups", "divisors"), [("sum", (1, 1)), ("mean", (3, 2))])
def test_each_attributes_distances_are_summed_or_averaged_over_the_groups_that_it_has(
    make_job, over_groups, divisors
):
    settings = "fairness.attributes={clinic: 1, sex: 0.5}", "fairness.given_label=false", "fairness.epsilon=1"
    penalty = JobPenalty(make_job(*settings, f"fairness.over_groups={over_groups}"))
    random = np.random.default_rng(0)
    groups = {"clinic": random.choice([-1, 0, 1, 4], 90), "sex": random.choice([0, 1], 90)}
    scores = torch.from_numpy(random.normal(size=90) + groups["clinic"] / 3).requires_grad_()
    clinic, sex = (FairnessPenalty(epsilon=1)(scores, torch.from_numpy(of)) for of in groups.values())
    (wanted := clinic / divisors[0] + 0.5 * sex / divisors[1]).backward()

    cases = penalty.cases([np.zeros(90, int)], groups, np.ones(90))
    solved, gradient = penalty.solve(cases, scores.detach().numpy()[:, None])
    assert solved.value == pytest.approx(wanted.item())
    assert gradient[:, 0] == pytest.approx(scores.grad.numpy())
