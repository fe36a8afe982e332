"""Reports on simulated runs, and what a reader finds in them."""

from html.parser import HTMLParser

from fairray.experiments.comparison import compare_runs
from fairray.report.pages import write_comparison_report, write_run_report
from tests.evaluation.folders import write_arm, write_run
from tests.evaluation.simulation import Method

AWKWARD_NAMES = ["<script>", "$x$", "65+", "हिन्दी"]


class Page(HTMLParser):
    """`text` has the prose and tables; `drawn` has each piece of text inside a figure."""

    def __init__(self, path):
        super().__init__()
        self.source = path.read_text(encoding="utf-8")
        self.tags, self.drawn, self._prose, self._open = [], [], [], []
        self.feed(self.source)
        self.text = " ".join(" ".join(self._prose).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        if tag in ("svg", "style"):
            self._open.append(tag)

    def handle_endtag(self, tag):
        if tag in ("svg", "style"):
            self._open.pop()

    def handle_data(self, data):
        if "style" not in self._open:
            (self.drawn if self._open else self._prose).append(data)


def run_report(path, predictions, overrides=(), **summary):
    return write_run_report(write_run(path, predictions, overrides, resamples=100, **summary))


def comparison_report(path, cohort, seeds=(0, 1), overrides=(), labelled=True, split="test"):
    overrides = dict(overrides)
    control = write_arm(
        path / "a", cohort, Method(bias=1.5), seeds, overrides | {"fairness.lambda": 0}, labelled
    )
    candidate = write_arm(path / "b", cohort, Method(), seeds, overrides, labelled)
    comparison = compare_runs(control, candidate, split)
    return comparison, write_comparison_report(comparison, control, candidate, path / "report.html")
