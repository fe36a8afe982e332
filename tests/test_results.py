import copy
import json
import pickle
import tarfile
from pathlib import Path

import pytest
from pydantic import ValidationError

from fairray import Audit, Comparison, Estimate, RunSummary
from fairray.results import HistoryEntry, Metrics
from tests.evaluation.simulation import Cohort, Method
from tests.evaluation.tables import audit_at, random_table
from tests.support import ROOT


@pytest.fixture(scope="module")
def results():
    comparison = Cohort(0, subjects=200).compare(Method(bias=1.5), Method(), seeds=2)
    return {Audit: audit_at(random_table(0, classes=3), None, resamples=50), Comparison: comparison}


@pytest.mark.parametrize("kind", [Audit, Comparison])
def test_a_result_is_an_immutable_value_that_its_json_gives_back(results, kind):
    result = results[kind]
    plain = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert type(result) is kind and result.to_dict() == plain and kind(**plain) == result
    assert pickle.loads(pickle.dumps(result)) == copy.deepcopy(result) == result
    with pytest.raises(ValidationError, match="frozen"):
        result.resamples = 1
    with pytest.raises(ValidationError, match="resamples"):
        kind(**plain | {"resamples": "many"})


@pytest.mark.parametrize("archive", sorted(ROOT.glob("tests/formats/*.tar.*")), ids=lambda path: path.name)
def test_all_that_a_release_stored_is_read_and_written_back_whole(archive):
    with tarfile.open(archive) as opened:
        files = [(Path(each.name).name, opened.extractfile(each).read()) for each in opened if each.isfile()]
    readers = {
        "run.json": lambda text: [(RunSummary, json.loads(text))],
        "comparison.json": lambda text: [(Comparison, json.loads(text))],
        "metrics.json": lambda text: [(Audit, audit) for audit in json.loads(text).values()],
        "history.jsonl": lambda text: [(HistoryEntry, json.loads(line)) for line in text.splitlines()],
    }
    stored = [pair for name, text in files if name in readers for pair in readers[name](text)]
    assert {kind for kind, _ in stored} >= {RunSummary, Audit, HistoryEntry}
    for kind, plain in stored:
        assert kind(**plain).to_dict() == plain


def test_what_was_stored_reads_back_with_its_types_all_the_way_down(results):
    plain = results[Audit].to_dict()
    audit, stored = Audit(**plain), plain["attributes"]["a"]
    gap = audit.attributes["a"].estimate("eodds")
    assert (gap.value, gap.interval) == (stored["eodds"], stored["eodds_interval"])
    assert gap.floor.p95 == stored["eodds_floor"]["p95"]
    assert audit.attributes["a"].groups["g0"].by_class["c1"].estimate("auc").interval
    assert audit.estimate("selection_rate") == Estimate(None, reason="each class has its own: see by_class")
    assert Comparison(**results[Comparison].to_dict()).control.gap_floor.mean > 0


def test_an_optional_key_is_none_while_absent_and_a_misspelt_one_is_an_error():
    summary = RunSummary()
    assert summary.status is None and not summary
    with pytest.raises(AttributeError, match="statsu"):
        _ = summary.statsu
    with pytest.raises(AttributeError, match="auk"):
        _ = Metrics().auk
