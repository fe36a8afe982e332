"""The items of two reporting guidelines on fairness and external testing, and who answers them."""

from collections.abc import Sequence

from fairray.evaluation.wording import listing
from fairray.report.export.methods import how_divided
from fairray.report.export.source import Source
from fairray.report.tables.table import Table

NOTE = (
    "Items are numbered as in TRIPOD+AI (Collins et al., 2024) and the 2024 update of CLAIM (Tejani et al., "
    "2024), and put in our own words. The authors must answer all the other items of both, such as those on "
    "the data's source, the reference standard, the sample size, ethics and funding."
)
CLINICAL = "Dates, settings, treatments, and the clinical characteristics that are not attributes of the job."


def checklist(source: Source, tables: Sequence[str]) -> Table:
    """`tables` are the names of the export's others, in their order."""

    def places(*names: str) -> str:
        numbers = [number for number, table in enumerate(tables, start=1) if table in names]
        return f"Table{'s' * (len(numbers) > 1)} {listing(numbers)}." if numbers else "Nothing."

    earlier = "How the model was made: export the folder that trained it. " * bool(source.summaries[0].origin)
    decides = source.task.has_threshold or bool(source.task.findings)
    output = (
        "Why this threshold suits the intended use." if decides else "Why this output suits the intended use."
    )
    tested = source.split == "test"
    level = "by subject" if source.job.data.subject else "by image only"
    disjoint = (
        "That a subject is a patient, and not a lesion or a visit."
        if source.job.data.subject
        else "Whether a patient can have several images. If so, set data.subject and run it again."
    )
    if source.summaries[0].origin:
        disjoint += " That none of these patients was among those that made the model."
    flow = places("flow"), "Whoever was left out before the manifest was made, and why."
    cohort = places("cohort", "labels-by-group"), CLINICAL
    tripod = {
        "14": (
            "What was done about fairness, and why",
            "Methods.",
            f"{earlier}Why these groups, this gap and this method were chosen.",
        ),
        "15": (
            "The model's output, and how thresholds were found",
            f"Methods. {places('thresholds') * (decides and bool(source.runs))}",
            output,
        ),
        "20a": ("The flow of participants", *flow),
        "20b": ("Who took part, their outcomes, missing data, and differences between groups", *cohort),
        "23a": (
            "Performance with intervals, also in subgroups",
            places("arms", "comparison", "performance", "predictive-values", "gaps", "classes"),
            "Any key subgroup that the job does not name."
            if tested
            else "Results on a test split: there are none here.",
        ),
    }
    claim = {
        "20": (
            "The level at which partitions are disjoint",
            f"Methods: {level}.",
            disjoint + " How the rows were assigned to splits." * (not how_divided(source)),
        ),
        "33": ("Testing on external data", *_external(source, places("comparison", "performance", "sites"))),
        "35": ("The numbers included and excluded", *flow),
        "36": ("Demographic and clinical characteristics in each partition", *cohort),
    }
    rows = [
        [guideline, item, *answers]
        for guideline, items in (("TRIPOD+AI", tripod), ("CLAIM 2024", claim))
        for item, answers in items.items()
    ]
    columns = ["Guideline", "Item", "It asks for", "Given here", "You must supply"]
    return Table("Reporting items, and what the authors must still supply", columns, rows, [NOTE], 1)


def _external(source: Source, results: str) -> tuple[str, str]:
    held_out = source.job.data.held_out
    if source.split == "test" and held_out and held_out.site and not source.summaries[0].origin:
        return (
            f"Testing at a site that was left out. {results}",
            "Whether the sites are separate institutions.",
        )
    if source.split == "test" and not source.job.learns:
        return (
            f"A finished model on this job's data. {results}",
            "Whether the data is from another source than the model's, and how the two differ. "
            "If it is not, this is no external test.",
        )
    return (
        "None was done here.",
        "Run fairray evaluate with --all-rows on data from another source, and export that too; "
        "or state the lack as a limitation.",
    )
