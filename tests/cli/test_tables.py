import re

import pytest

from fairray.cli import display
from fairray.evaluation.wording import points, span
from tests.evaluation.simulation import Cohort, Method


@pytest.mark.parametrize("width", [50, 80, 110, 200])
def test_a_comparison_fits_the_terminal_with_every_interval_whole(width, monkeypatch, capsys):
    monkeypatch.setattr("fairray.cli.tables.WIDTH_IN_A_LOG", width)
    result = Cohort(0, 200).compare(Method(bias=1.5), Method(), seeds=1, resamples=100)
    display.comparison(result)
    shown = capsys.readouterr().out
    for group in result.change.groups.values():
        assert points(group.auc, True) in shown and span(group.auc_interval, True) in shown
    rules = re.findall("\N{BOX DRAWINGS LIGHT HORIZONTAL}+", shown)
    assert rules and max(map(len, rules)) <= width
