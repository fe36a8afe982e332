import copy
import json
import pickle

import pytest
import yaml

from fairray import Audit, Comparison, Estimate, RunSummary
from tests.evaluation.simulation import Cohort, Method
from tests.evaluation.tables import audit_at, random_table


@pytest.fixture(scope="module")
def results():
    comparison = Cohort(0, subjects=200).compare(Method(bias=1.5), Method(), seeds=2)
    return {Audit: audit_at(random_table(0, classes=3), None, resamples=50), Comparison: comparison}


@pytest.mark.parametrize("kind", [Audit, Comparison])
def test_a_result_serves_wherever_its_plain_dictionary_did(results, kind):
    result = results[kind]
    plain = json.loads(json.dumps(result, allow_nan=False))
    assert type(result) is kind and isinstance(result, dict) and result == plain == kind(plain)
    assert yaml.safe_dump(result) == yaml.safe_dump(plain) and "!!python" not in yaml.dump(result)
    assert pickle.loads(pickle.dumps(result)) == copy.deepcopy(result) == plain
    with pytest.raises(KeyError):
        result["absent"]


def test_what_was_stored_reads_back_with_its_types_all_the_way_down(results):
    plain = json.loads(json.dumps(results[Audit]))
    audit, stored = Audit(plain), plain["attributes"]["a"]
    gap = audit.attributes["a"].estimate("eodds")
    assert (gap.value, gap.interval) == (stored["eodds"], stored["eodds_interval"])
    assert gap.floor.p95 == stored["eodds_floor"]["p95"]
    assert audit.attributes["a"].groups["g0"].by_class["c1"].estimate("auc").interval
    assert audit.estimate("selection_rate") == Estimate(None, reason="each class has its own: see by_class")
    assert Comparison(json.loads(json.dumps(results[Comparison]))).control.gap_floor.mean > 0


def test_an_optional_key_is_none_while_absent_and_a_misspelt_one_is_an_error():
    summary = RunSummary()
    assert summary.status is None and not summary
    with pytest.raises(AttributeError, match="statsu"):
        _ = summary.statsu
