"""What fairray finds and records, as immutable values.

Figures are fractions. Beside a metric `x` stand `x_interval`; for a gap `x_floor`; `x_left_out`, the groups
that it does not cover in full; and `x_reason` or `x_interval_reason`, which say why it is null.

An audit has the overall metrics, `threshold`, `collapsed`, `classes`, `resamples` and `attributes`, each with
its gaps and `groups`. It may have further audits under `probe`, `sites`, `splits` and `findings`, and a
run's has its `requirements`. With
findings, its own figures are means over those that are `judged`.

A comparison has:

- `verdict`; who gained and who lost, in `headline`; why, in `reason`; and further sentences in `caveats`,
  `advice` and `failure`. Its `claim` is about the `method`, or with one seed about two `models`. If it is
  about several `attributes`, `verdicts` has each one's.
- `outcomes`, by attribute and group: `gained`, `lost`, `no clear change`, `not covered`, or `traded` if it
  gave up one rate for the other and is not clearly better off.
- `harmed`, `harm_not_excluded` and `not_covered`, which list groups, those of other attributes as in
  `sex: F`; and `harmed_findings` and `finding_harm_not_excluded`. `unmoved` names two groups that may be as
  far apart as before, and `worst_served` has the groups that were furthest behind, with their `gain`.
- `control`, `candidate` and `change`, each with `gap`, `gap_by_seed`, the metrics and `groups`, among which
  `(missing)` are the rows with no group. An arm also has `gap_floor`, `name`, `runs`, `seeds`, `thresholds`,
  `collapsed`, `unconverged_steps`, `confusion` and `patients`.
- `requirements`, each with its `status` and the `control`'s; `case_mix`; and `site_auc`, that of the site
  alone.
- What else the rule asks: `too_few`, the rates of each group that are not covered; `same_ranking`;
  `gap_if_moved`, the control's at the candidate's selection rate; `one_seed`; `miss_cost_stated`; and whether
  an attribute is `guarded`.
- Its terms: `attribute`, `gap`, `margin`, `group_margin`, `miss_cost`, `split`, `folds`, `seeds`,
  `resamples`, `classes` and `simulated`.
- Its rows: `count`, `subjects`, `counts`, `missing`, `missing_labels` and `left_out`.
- Further comparisons under `other_attributes`, `sites`, `findings` and `arms`. Each arm has the `settings`
  that it changes, and `comparisons` is their number.
- Where the `report` and the `model` are, and the `model_rows` that made it.

A monitoring has `alarm`, with its `reasons`; `notes` on what it could not check; `count` and `skipped`; and
`shifts`, each with the `study`'s figure, the new `value` and the range that `chance` gives. With labels it
has an `audit`, which holds the `requirements`.
"""

from fairray.results.comparison import (
    ArmMetrics,
    CaseMix,
    Comparison,
    Contrast,
    Evidence,
    MeanMetrics,
    Outcome,
    Verdict,
    WorstServed,
)
from fairray.results.metrics import (
    AttributeMetrics,
    Audit,
    CalibrationBin,
    Estimate,
    Fulfilment,
    GroupMetrics,
    Metrics,
    NoiseFloor,
    Patients,
    Requirement,
    Result,
    Threshold,
)
from fairray.results.monitoring import Moments, Monitoring, Reference, Shift
from fairray.results.runs import HistoryEntry, Origin, RefitSummary, RunSummary, Status, Strength, TrialRow

__all__ = [
    "ArmMetrics",
    "AttributeMetrics",
    "Audit",
    "CalibrationBin",
    "CaseMix",
    "Comparison",
    "Contrast",
    "Estimate",
    "Evidence",
    "Fulfilment",
    "GroupMetrics",
    "HistoryEntry",
    "MeanMetrics",
    "Metrics",
    "Moments",
    "Monitoring",
    "NoiseFloor",
    "Origin",
    "Outcome",
    "Patients",
    "Reference",
    "RefitSummary",
    "Requirement",
    "Result",
    "RunSummary",
    "Shift",
    "Status",
    "Strength",
    "Threshold",
    "TrialRow",
    "Verdict",
    "WorstServed",
]
