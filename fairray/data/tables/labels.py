"""Labels and findings, with what their uncertain (-1) and unmentioned (blank) cells count as."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fairray.config.data import SIDES, Column, Finding, Meaning
from fairray.data.groups import Groups
from fairray.data.tables.columns import read_groups
from fairray.data.tables.missing import SIGNS, missing_among
from fairray.data.tables.spelling import canonical
from fairray.data.tables.table import InputTable
from fairray.errors import quoted, shown

ANSWERS = {
    "negative": ["0", "no", "n", "false", "negative", "absent"],
    "positive": ["1", "yes", "y", "true", "positive", "present"],
}
MARKS = {
    "uncertain": ("-1", "uncertain"),
    # A blank, and what pandas, R and databases write for one.
    "unmentioned": ("", "nan", "na", "<na>", "null", "\\n"),
}
SHOWN_AS = {"uncertain": "-1", "unmentioned": "a blank"}
CODES = {"negative": 0, "positive": 1, "left_out": -1}
_BETWEEN_ITEMS, _AROUND_AN_ITEM = r"""[|;\n]|['"][\s,]+['"]""", " '\""
# 1, -1 and 0, as NumPy and a spreadsheet's scientific format write them.
_SCIENTIFIC = r"^(?:(-?1)(?:[.,]0*)?[eE]\+?0+|(0)(?:[.,]0*)?[eE][+-]?[0-9]+)$"
ITEMS_SHOWN, LONGEST_ITEM = 20, 40


@dataclass(frozen=True)
class LabelRules:
    """What the user has said. `prefix` leads the options' names in messages: `data.` or `--`."""

    uncertain: Meaning | None = None
    unmentioned: Meaning | None = None
    also_missing: Sequence[str] = ()
    required: bool = False
    prefix: str = "data."

    def with_those_of(self, finding: Finding) -> "LabelRules":
        return replace(self, **finding.model_dump(include=set(MARKS), exclude_none=True))

    def for_column(self, keys: set[str]) -> "LabelRules":
        """Among labels that are all 1 and -1, the latter is the negative one."""
        return replace(self, uncertain=self.uncertain or "negative") if keys == SIGNS else self

    def settled(self) -> dict[str, int]:
        """The code of each cell whose meaning is stated."""
        return {
            key: CODES[meaning]
            for kind, keys in MARKS.items()
            if (meaning := getattr(self, kind))
            for key in keys
            if key not in map(canonical, self.also_missing)
        }

    def unsaid(self, keys: set[str]) -> list[str]:
        """The kinds of mark among `keys` that have no stated meaning."""
        keys = keys - {*map(canonical, self.also_missing), *self.for_column(keys).settled()}
        return [kind for kind, marks in MARKS.items() if keys & set(marks)]

    def question(self, kinds: list[str]) -> str:
        marks = " and ".join(SHOWN_AS[kind] for kind in kinds)
        options = " and ".join(self.prefix + kind for kind in kinds)
        return (
            f"say with {options} what {marks} mean{'s' * (len(kinds) == 1)}: negative, positive or left_out"
        )


def read_label(table: InputTable, source: Column, classes: Sequence[str], rules: LabelRules) -> Groups:
    """With two classes, it asks what a mark means; but a blank beside `benign` and `malignant` is missing."""
    members = source.map or {name: [name] for name in classes}
    listed = {canonical(value) for values in members.values() for value in values}
    keys = set(map(canonical, table.cells[source.column].unique()))
    rules = rules.for_column(keys) if len(classes) == 2 else rules
    marks, answers = keys - listed, keys - (missing_among(source.column, keys, ["-1"]) - listed)
    answers -= set(map(canonical, rules.also_missing))
    answers -= set(rules.settled()) - listed
    if not source.bins and len(classes) == 2 and (kinds := rules.unsaid(marks)):
        are_answers = answers <= {*ANSWERS["negative"], *ANSWERS["positive"]}
        if len(answers) < 2 or are_answers or "uncertain" in kinds:
            table.problems.add(f"{table.path}, column {source.column}: {rules.question(kinds)}")
    settled = rules.settled()
    if classes and set(map(canonical, members.get(classes[0], ()))) & set(ANSWERS["positive"]):
        # The job made 0 or "no" the class that is scored, but a negative label still means that answer.
        settled = {key: code if code < 0 else 1 - code for key, code in settled.items()}
    return read_groups(
        table, source, classes, also_missing=rules.also_missing, required=rules.required, settled=settled
    )


def read_findings(table: InputTable, findings: Mapping[str, tuple[str, LabelRules]]) -> dict[str, Groups]:
    """Each from a column of its own, by its rules. It asks once for all."""
    found, unclear = {}, {}
    for name, (column, rules) in findings.items():
        of_row, cells = table.cells[column].factorize()
        cells = cells.str.replace(_SCIENTIFIC, r"\1\2", regex=True)
        table.cells[column] = cells.take(of_row)
        if kinds := rules.unsaid(keys := set(map(canonical, cells))):
            unclear[column] = kinds
        found[name] = read_groups(
            table,
            Column(column=column, map=ANSWERS),
            SIDES,
            also_missing=[*rules.also_missing, *MARKS["uncertain"]],
            required=rules.required,
            settled=rules.for_column(keys).settled(),
        )
    if unclear:
        kinds = [kind for kind in MARKS if any(kind in own for own in unclear.values())]
        table.problems.add(f"{table.path}, in {', '.join(unclear)}: {rules.question(kinds)}")
    return found


def items_of(cells: Sequence[str], whole: Collection[str] = ()) -> list[list[str]]:
    """What each cell lists, as in `A|B`, `A; B`, `A, B` or `['A' 'B']`. Keys in `whole` may hold a comma."""

    def items(cell: str) -> Iterator[str]:
        inner = re.sub(r"^\[(.*)\]$|^\{(.*)\}$", r"\1\2", cell, flags=re.DOTALL)
        for part in re.split(_BETWEEN_ITEMS, inner):
            yield from [part] if _item_key(part.strip(_AROUND_AN_ITEM)) in whole else part.split(",")

    return [[item for part in items(cell) if (item := part.strip(_AROUND_AN_ITEM))] for cell in cells]


def read_listed(
    table: InputTable, column: str, findings: Mapping[str, tuple[str, LabelRules]]
) -> dict[str, Groups]:
    """From one column that lists each row's findings. Each finding has its name there, and its rules."""
    of_row, cells = table.cells[column].factorize()
    named = {_item_key(source) for source, _ in findings.values()}
    items = [{_item_key(item): item for item in each} for each in items_of(cells.tolist(), named)]
    # An empty list is as good as a blank: nobody has graded the case.
    cells = cells.where([bool(each) for each in items], "")
    keys, found = cells.map(canonical), dict[str, Groups]()
    missing = missing_among(column, keys, MARKS["uncertain"]) - named
    known = {key: item for each in items for key, item in each.items() if canonical(item) not in missing}
    for name, (source, rules) in findings.items():
        if (key := _item_key(source)) not in known:
            table.problems.add(
                f"{table.path}: column {column} never lists {source!r}; it has {_some(known.values())}"
            )
        # The finding's own column: yes or no, or the cell itself where that is a mark or is missing.
        is_mark = keys.isin({*missing, *map(canonical, rules.also_missing)})
        own = cells.where(is_mark, ["yes" if key in each else "no" for each in items])[of_row]
        alone = replace(table, cells=own.to_frame(name=column).set_axis(table.cells.index))
        lacking = [*rules.also_missing, *missing.difference(*MARKS.values())]
        found |= read_findings(alone, {name: (column, replace(rules, also_missing=lacking))})
    if unused := [item for key, item in known.items() if key not in named]:
        table.warnings.append(
            shown(f"Column {column} also lists {_some(unused)}, which no finding stands for.")
        )
    return found


def _some(items: Collection[str]) -> str:
    # A column of notes, named by mistake, is not to be quoted.
    few = sorted(item for item in items if len(item) <= LONGEST_ITEM)[:ITEMS_SHOWN]
    return quoted(", ".join([*few, *[f"{len(items) - len(few):,} more"] * (len(items) > len(few))]))


def _item_key(item: str) -> str:
    return canonical(item.replace("_", " "))
