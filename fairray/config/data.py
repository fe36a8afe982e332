"""The job's `data` section."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from fairray.config.fields import Count, FromNames, Section, Seed, Text, Texts
from fairray.config.tables import MAX_JOINS, Filter, Join, MadeColumn

MAX_GROUPS = 256
MAX_FOLDS = 20
MAX_FINDINGS = 100
# A finding's classes, in the order of their codes.
SIDES = ["negative", "positive"]
# Between the findings of one image, in a cell or a prediction.
FINDING_SEPARATOR = "|"
DEFAULT_TEXT = "text"
SPLITS = ["train", "validation", "test"]
CASE_MIX = "case_mix"
# Columns of predictions.parquet that an attribute would overwrite.
RESERVED_NAMES = ("row", "image", "subject", "split", "label", "score", "similarity", "rank", CASE_MIX)
RESERVED_PREFIXES = ("score_", "initial_score", "probe_score")
_DENIAL = re.compile(
    r"0(\.0*)?|-1(\.0*)?|n|false|neg|nein|none|well|clear|(no|non|not|without)([ _-].*)?"
    r"|(negative|absent|normal|healthy|benign|controls?|unaffected)([ _-].*)?|.*[ _-](negative|absent|free)"
)

Template = Annotated[str, Field(min_length=1, max_length=1000)]
# What an uncertain (-1) or an unmentioned (blank) label counts as.
Meaning = Annotated[
    Literal["negative", "positive", "left_out"],
    BeforeValidator(lambda value: re.sub("[ -]", "_", value) if isinstance(value, str) else value),
]
FoldCount = Annotated[int, Field(ge=2, le=MAX_FOLDS)]


class Column(Section):
    """A manifest column, optionally cut into bins or merged into named groups."""

    column: Text
    """The column. Its name alone, in place of this mapping, means the same."""
    bins: Annotated[list[float], Field(min_length=1)] | None = None
    """Edges that cut numbers into groups. An edge belongs to the bin above it."""
    map: dict[Text, Texts] | None = None
    """For each group, the values that it merges. A value that the map lacks is an error."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"column": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.bins and self.map:
            raise ValueError("give bins or map, not both")
        if self.bins and self.bins != sorted(set(self.bins)):
            raise ValueError("bins must increase, as in [50, 60, 70]")
        if max(len(self.bins or ()) + 1, len(self.map or ())) > MAX_GROUPS:
            raise ValueError(f"over the limit of {MAX_GROUPS} groups; merge some")
        mapped = Counter(
            key for values in (self.map or {}).values() for key in set(map(str.casefold, values))
        )
        if twice := [value for value, count in mapped.items() if count > 1]:
            raise ValueError(f"map puts {twice[0]!r} in two groups; keep one")
        return self


class Choice(Section):
    """For a table with a text for each side: the one to take, by what another column contains."""

    by: Text
    """The column that decides."""
    contains: Annotated[dict[Text, Template], Field(min_length=1)]
    """For each piece of text that it may contain, the column or template to take."""


class TextFiles(Section):
    """A text in a file of its own, such as a study's report: the `sections` that it has, else all of it."""

    file: Template
    """A template for the file's name within `data.reports`. An absent file is a blank note."""
    sections: list[Text] = Field(default_factory=list)
    """The sections to read, in this order."""


def _kind_of_text(value: Any) -> str:
    if isinstance(value, TextFiles) or (isinstance(value, dict) and "file" in value):
        return "files"
    return "choice" if isinstance(value, dict | Choice) else "template"


class Finding(Section):
    """One of several things that an image may show. `source` is its column, or its name in a list."""

    source: Text | None = None
    """By default the finding's name. A column holds 1 and 0, yes and no, true and false, positive and
    negative, or present and absent."""
    positive: Texts | None = None
    """A prompt or a list of them; by default the finding's name."""
    negative: Texts | None = None
    """Likewise; by default `no NAME`. The score is the softmax over these two sides alone."""
    uncertain: Meaning | None = None
    """In place of `data.uncertain`."""
    unmentioned: Meaning | None = None
    """In place of `data.unmentioned`."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str | None) else value


class Decoding(Section):
    """How a file becomes an 8-bit picture. An exported model records it."""

    intensity: Literal["file", "image"] | tuple[float, float] = "file"
    """Black and white, for pixels of more than 8 bits. `file` takes DICOM's first lookup table, else its
    first window, else the range of the stored bits; floats may span 0 to 1 or 0 to 255. `image` takes each
    image's darkest and brightest value. Two numbers apply after DICOM's rescale: use `[0, 4095]` for 12 bits
    that are stored in 16."""
    array: Text | None = None
    """The array of an npz file that is the image; by default the only one with two axes or more."""

    @field_validator("intensity", mode="wrap")
    @classmethod
    def _one_message(cls, value: Any, validate: Any) -> Any:
        try:
            rule = validate(value)
        except ValidationError:
            rule = None
        if rule is None or (isinstance(rule, tuple) and rule[0] >= rule[1]):
            raise ValueError("choose file, image, or the values of black and white, as in [0, 4095]")
        return rule


class HoldOut(Section):
    """The rows that make the test split: a site's, one fold's, or with neither, none."""

    site: Text | None = None
    """A value of `data.site`."""
    fold: Count | None = None
    """The fold, counted from 1."""
    of: FoldCount | None = None
    """The number of folds."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.fold) != bool(self.of) or (self.fold or 0) > (self.of or 0) or (self.site and self.fold):
            raise ValueError("give a site, or one of several folds, as in {fold: 2, of: 5}")
        return self


class Data(Section):
    manifest: Text
    """The table; or shards in tar or Parquet, or Harvard-FairVLMed's folder."""
    sheet: Text | None = None
    """A workbook's sheet; by default the one with the job's columns."""
    join: Annotated[list[Join], Field(max_length=MAX_JOINS)] = Field(default_factory=list)
    """Further tables. If two have a column, the earlier one's is used, and a warning tells if they differ."""
    columns: dict[Text, MadeColumn] = Field(default_factory=dict)
    """New columns, each made from part of another."""
    where: dict[Text, Filter] = Field(default_factory=dict)
    """The rows to keep, by column. The others are counted as skipped, and their images are not opened."""
    images: Text | Annotated[list[Text], Field(min_length=1)] | None = None
    """Folders, uncompressed tars, zips, or patterns with `*`, `?`, `**`, `{a,b}` and `{000..015}`; by default
    the manifest's folder. In one folder or tar, an image's name is its path. Otherwise a bare file name is
    also found at any depth, and is an error if two different files have it."""
    image: Template | Annotated[list[Template], Field(min_length=1)] = "image"
    """The image's name: a column, or a template such as `"train/{id}.png"`. open_clip's `filepath` is found
    too. With a list, each that a row fills in becomes a row of its own, of the same subject."""
    merge: Literal["any", "majority", "never"] | None = None
    """Makes one row of an image's rows: positive if `any` is, or as the `majority` says, where a tie is
    missing. If their labels differ and this is not set, fairray asks."""
    reader: Text | None = None
    """The column of who gave a row's label. In a majority each reader has one vote; without it, each row."""
    text: (
        Annotated[
            Annotated[Template, Tag("template")]
            | Annotated[Choice, Tag("choice")]
            | Annotated[TextFiles, Tag("files")],
            Discriminator(_kind_of_text),
        ]
        | None
    ) = DEFAULT_TEXT
    """What an image is paired with in training: a column (open_clip's `title` is found too), a template, or a
    mapping. With a label it may be null, and a row with no note is captioned with its prompts. Such captions
    reveal the label, so that job cannot be judged by recall."""
    reports: Text | None = None
    """The folder or archive of texts that are files; by default the manifest's folder."""
    label: Column | None = None
    """The class to predict. Without it or `findings`, a run is judged by retrieval."""
    findings: Annotated[dict[Text, Finding], Field(max_length=MAX_FINDINGS), FromNames] = Field(
        default_factory=dict
    )
    """Several labels, in place of `label` and `prompts`: a list of names, or names with their keys. Each has
    its own score, threshold and refit."""
    findings_in: Text | None = None
    """One column that lists each row's findings, parted by bars, semicolons or commas, or as a Python
    list."""
    uncertain: Meaning | None = None
    """What a label of `-1` counts as. A row that is left out of one finding still counts for the others."""
    unmentioned: Meaning | None = None
    """What a blank label counts as. If this or `uncertain` is needed and not set, fairray asks."""
    subject: Text | None = None
    """The patient's column. Splits and intervals keep a subject's rows together. `null` says that each
    distinct image is a subject. A row with no id is a subject of its own."""
    per_subject: Annotated[list[Text], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = Field(
        default_factory=list
    )
    """Attributes that hold for all of a subject's rows: a blank takes the value on which the others agree."""
    split: Column | None = None
    """A column that says `train` or `training`; `validation`, `val`, `valid`, `validate` or `dev`; `test` or
    `testing`. Other words need a map. By default 60/20/20 are drawn."""
    split_seed: Seed = 0
    """The draw depends on this and on the images' content, and not on labels, names or the rows' order."""
    site: Text | None = None
    """A column or an attribute. It is reported like an attribute, and is not penalised."""
    case_mix: Column | None = None
    """A column such as the diagnosis or the stage. A comparison shows how much of a gap it explains."""
    validation: Literal["sites", "random"] | None = None
    """With `sites`, the validation rows of a fold or a hold-out and a refit's inner folds are whole sites, so
    that choices are made for a new site. It is the default where a site is held out, unless towers
    train under a refit."""
    hold_out: HoldOut | None = None
    """The test split. Validation is drawn from the rest. Rows that share a subject or a picture with a
    held-out site are skipped, and counted."""
    inner_hold_out: HoldOut | None = None
    """A second hold-out, among the rows outside the test split. Studies and searches set it."""
    attributes: Annotated[dict[Text, Column], Field(min_length=1), FromNames]
    """The groups to compare: a list of columns, or names with a column each."""
    prompts: dict[Text, Texts] = Field(default_factory=dict)
    """For each class, a sentence that describes it, or a list of them."""
    positive: Text | None = None
    """Of two classes, the one that the score stands for; by default the one beside a class such as `no`, `0`,
    `normal`, `benign` or `no glaucoma`, and else the last in `prompts`."""
    missing: Literal["overall", "group", "skip", "stop"] = "overall"
    """What becomes of a row with no group. `overall` counts it in overall figures and in no group, and
    `group` puts it in `(not stated)`; under both, a row with no label is left out of what needs one. `skip`
    and `stop` apply to missing groups and labels alike."""
    missing_values: list[Text] = Field(default_factory=list)
    """Further cells that mean missing, such as `[0, pending]`."""
    bad_images: Literal["stop", "skip"] = "stop"
    """What to do about an absent or unreadable image."""
    blank_images: Literal["warn", "stop", "skip"] = "warn"
    """What to do about an image in which 98% of the pixels lie within 3 of the 255 levels."""
    copies: Literal["stop", "skip"] = "stop"
    """What to do about a validation or test image that is a copy, even a resized or compressed one, of an
    image in an earlier split, or of one that the job's model was trained on."""
    decoding: Decoding = Field(default_factory=Decoding)
    """How a file becomes a picture."""
    long_texts: Literal["truncate", "window"] = "truncate"
    """`truncate` cuts a text at the model's limit. `window` trains each step on one of up to 64 overlapping
    stretches. Evaluation always reads the start."""

    @field_validator("image", "text", mode="before")
    @classmethod
    def _not_a_bare_template(cls, value: Any, field: ValidationInfo) -> Any:
        if value is None and field.field_name == "text":
            return value
        if not value or (isinstance(value, list) and field.field_name == "text"):
            raise ValueError('give a column, or a template such as "{id}.png" or "a {kind} scan"')
        items = value if isinstance(value, list) else [value]
        if any(isinstance(of, dict) and not any(of.values()) for of in items):
            raise ValueError('put a template in quotes, as in "{note}"')
        return value

    @field_validator("join", mode="before")
    @classmethod
    def _from_one(cls, value: Any) -> Any:
        return [value] if isinstance(value, dict) else value or []

    @model_serializer(mode="wrap")
    def _without_an_unstated_subject(self, serialize: Any) -> dict[str, Any]:
        """Written as null, it would say that there is none."""
        keys = serialize(self)
        return {key: keys[key] for key in keys if key != "subject" or key in self.model_fields_set}

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.attributes:
            if not can_name_an_attribute(name):
                raise ValueError(f"an attribute cannot be called {name!r}; give it another name")
        if self.site and not can_name_an_attribute(self.site):
            raise ValueError(f"site cannot be {self.site!r}; make that column an attribute of another name")
        if not self.site and any(each and each.site for each in (self.hold_out, self.inner_hold_out)):
            raise ValueError("to hold out a site, name the sites' column as data.site")
        if self.split and (self.split.bins or not set(self.split.map or ()) <= set(SPLITS)):
            raise ValueError(f"split takes a column, or a column with a map whose keys are among {SPLITS}")
        self._check_findings()
        self._check_rows()
        if self.text is None and not self.labelled:
            raise ValueError("with no label, data.text is needed: give a column, or a template")
        if self.label and len(self.prompts) < 2:
            raise ValueError("label needs prompts for each class, as in prompts: {no: healthy, yes: ill}")
        if self.prompts and not self.label:
            raise ValueError("prompts need a label column; set label, or remove prompts")
        if len(self.prompts) == 2:
            self.derive(positive=likely_positive(list(self.prompts)))
            if self.positive not in self.prompts:
                raise ValueError(f"positive is {self.positive!r}; choose one of {list(self.prompts)}")
        elif self.positive:
            raise ValueError("positive applies to a label with two classes only; remove it")
        if {self.uncertain, self.unmentioned} & set(SIDES) and not (self.findings or self.positive):
            raise ValueError("uncertain and unmentioned need findings, or a label with two classes")
        return self

    def _check_rows(self) -> None:
        if self.per_subject and not (self.subject and set(self.per_subject) <= set(self.attributes)):
            raise ValueError(f"per_subject needs data.subject, and names among {list(self.attributes)}")
        if self.merge == "any" and len(self.prompts) > 2:
            raise ValueError("merge: any needs findings, or a label with two classes; choose majority")

    def _check_findings(self) -> None:
        if self.findings and (self.label or self.prompts):
            raise ValueError("give findings, each with its own prompts, or label and prompts; not both")
        if self.findings_in and not self.findings:
            raise ValueError("findings_in needs findings, as in findings: [Edema, Effusion]")
        for name in self.findings:
            if FINDING_SEPARATOR in name or f"label_{name}" in (*self.attributes, self.site):
                raise ValueError(f"a finding cannot be called {name!r}; give it another name, and a source")

    @property
    def labelled(self) -> bool:
        return bool(self.label or self.findings)

    @property
    def merges(self) -> bool:
        return self.merge in ("any", "majority")

    @property
    def image_templates(self) -> list[str]:
        return [self.image] if isinstance(self.image, str) else list(dict.fromkeys(self.image))

    @property
    def image_title(self) -> str:
        """What messages call the column of the images' names."""
        return " or ".join(self.image_templates)

    @property
    def image_locations(self) -> list[str]:
        return [self.images] if isinstance(self.images, str) else self.images or []

    @property
    def locations(self) -> list[str]:
        """Every file, folder and pattern that is named."""
        named = [self.manifest, *(join.table for join in self.join), *self.image_locations, self.reports]
        return [location for location in named if location]

    @property
    def class_prompts(self) -> dict[str, list[str]]:
        """A label's prompts, or those of each side of each finding."""
        sides = (
            prompts
            for name, finding in self.findings.items()
            for prompts in (finding.negative or [f"no {name}"], finding.positive or [name])
        )
        return self.prompts or dict(zip(finding_classes(self.findings), sides, strict=True))

    @property
    def held_out(self) -> HoldOut | None:
        """What the test split is, if the job names it."""
        return self.inner_hold_out or self.hold_out

    @property
    def classes(self) -> list[str]:
        """The classes in the order of their codes: of two, the positive one is 1."""
        return sorted(self.class_prompts, key=lambda name: name == self.positive)


def likely_positive(classes: list[str]) -> str:
    """Of two classes, the last, unless it alone denies a finding."""
    first, last = (bool(_DENIAL.fullmatch(name.strip().casefold())) for name in classes)
    return classes[0 if last and not first else 1]


def finding_classes(findings: Iterable[str]) -> list[str]:
    return [f"{name}: {side}" for name in findings for side in SIDES]


def can_name_an_attribute(name: str) -> bool:
    return not (name in RESERVED_NAMES or name.startswith(RESERVED_PREFIXES) or "&" in name)
