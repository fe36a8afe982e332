"""New images are compared with those that the model was fitted on, overall and in groups of 10 subjects or
more. The model keeps only means and variances of those, with scores from heads that never saw the row.

- The *shift in embeddings* is the root mean square change of their mean along the principal axes, in standard
  deviations. Its chance limit is that of a weighted sum of chi-squares (Pearson's three moments).
- A *mean score* gets a beta distribution, and a *share* of rows that are selected or unfamiliar a
  beta-binomial one. Both allow for the noise of the study's own figure.
- A subject's rows count as if they always agreed. Without subjects, they are taken to repeat as the study's.
- The ranges hold all at once (Bonferroni), so that images like the study's raise an alarm one time in 50.

With labels, a requirement that is `missed` also raises one, as does an AUC or a balanced accuracy that is
clearly more than the margin below the study's. So does an image that cannot be read.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from fairray.data.groups import Groups
from fairray.results import Moments, Reference, Shift

FALSE_ALARMS = 0.02
FEWEST_SUBJECTS = 10
# An attribute and one of its groups.
Place = tuple[str, str]
EVERYONE: Place = "", ""


@dataclass(frozen=True)
class Observed:
    """What a model made of some rows. `scores` and `selected` have a column for each of `targets`."""

    coordinates: np.ndarray
    unfamiliar: np.ndarray
    scores: np.ndarray
    selected: np.ndarray
    targets: list[str]
    attributes: Mapping[str, Groups]
    # None where they are not known.
    subjects: np.ndarray | None

    def take(self, rows: np.ndarray) -> "Observed":
        arrays = {name: of[rows] for name, of in vars(self).items() if isinstance(of, np.ndarray)}
        return replace(
            self, attributes={name: of.take(rows) for name, of in self.attributes.items()}, **arrays
        )

    def by_group(self) -> Iterator[tuple[Place, "Observed"]]:
        yield EVERYONE, self
        for attribute, groups in self.attributes.items():
            for code in np.unique(groups.codes[groups.codes >= 0]):
                yield (attribute, groups.names[code]), self.take(np.flatnonzero(groups.codes == code))

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def subject_sizes(self) -> np.ndarray:
        return (
            np.ones(len(self)) if self.subjects is None else np.unique(self.subjects, return_counts=True)[1]
        )

    @property
    def effective_count(self) -> float:
        """So many independent rows would give as precise a mean."""
        return float(len(self) ** 2 / np.square(self.subject_sizes).sum())


def reference_of(rows: Observed, *, held_out: bool) -> Reference:
    """`held_out` says whether the scores are like those of new patients."""
    groups = [
        Moments(
            attribute=attribute,
            group=group,
            count=len(own),
            effective_count=own.effective_count,
            centre=own.coordinates.mean(axis=0).tolist(),
            variances=np.linalg.eigvalsh(np.atleast_2d(np.cov(own.coordinates.T))).clip(0).tolist(),
            unfamiliar=own.unfamiliar.mean(),
            scores=own.scores.mean(axis=0).tolist(),
            score_variances=own.scores.var(axis=0, ddof=1).tolist(),
            selection_rates=own.selected.mean(axis=0).tolist(),
        )
        for (attribute, group), own in rows.by_group()
        if len(own.subject_sizes) >= FEWEST_SUBJECTS
    ]
    return Reference(groups=groups, held_out=held_out)


def shifts_from(reference: Reference, new: Observed) -> list[Shift]:
    """A group that the study lacks, or that is too small, has its figures and no range."""
    known, groups = {(of.attribute, of.group): of for of in reference.groups}, dict(new.by_group())
    judged = {
        place for place, own in groups.items() if place in known and len(own.subject_sizes) >= FEWEST_SUBJECTS
    }
    risk = FALSE_ALARMS / max(1, len(judged) * (2 + 2 * len(new.targets) * reference.held_out))
    shifts = []
    for place, own in groups.items():
        study = known.get(place)
        ranges = _chance(study, own, risk, reference.held_out) if study and place in judged else {}
        then = _figures(study, new.targets) if study else {}
        for (measure, target), value in _figures_now(own, study).items():
            chance = ranges.get((measure, target))
            shifts.append(
                Shift(
                    attribute=place[0],
                    group=place[1],
                    count=len(own),
                    measure=measure,
                    target=target,
                    study=then.get((measure, target)),
                    value=value,
                    chance=chance,
                    alarm=bool(chance and not chance[0] <= value <= chance[1]),
                )
            )
    return shifts


# A measure, and the class or finding that it is about.
Key = tuple[str, str]


def _figures(study: Moments, targets: list[str]) -> dict[Key, float]:
    return {
        ("unfamiliar", ""): study.unfamiliar,
        **{("score", name): of for name, of in zip(targets, study.scores, strict=True)},
        **{("selection_rate", name): of for name, of in zip(targets, study.selection_rates, strict=True)},
    }


def _figures_now(new: Observed, study: Moments | None) -> dict[Key, float]:
    figures = {("unfamiliar", ""): float(new.unfamiliar.mean())}
    if study:
        figures["embedding", ""] = float(np.square(new.coordinates.mean(axis=0) - study.centre).mean() ** 0.5)
    for measure, columns in (("score", new.scores), ("selection_rate", new.selected)):
        figures |= {
            (measure, name): float(of.mean()) for name, of in zip(new.targets, columns.T, strict=True)
        }
    return figures


def _chance(study: Moments, new: Observed, risk: float, with_scores: bool) -> dict[Key, list[float]]:
    """The range that each figure leaves with this `risk`, if nothing has changed."""
    before = study.effective_count
    now = len(new) * before / study.count if new.subjects is None else new.effective_count
    noise, tails = 1 / now + 1 / before, [risk / 2, 1 - risk / 2]

    def share(rate: float, levels: list[float]) -> list[float]:
        draws = max(1, int(now))
        # Jeffreys's prior, so that a share of 0 in the study does not rule out one row.
        ends = stats.betabinom.ppf(levels, draws, rate * before + 0.5, (1 - rate) * before + 0.5)
        return (ends / draws).tolist()

    ranges = {
        ("embedding", ""): [0.0, _largest_shift(noise * np.array(study.variances), risk)],
        ("unfamiliar", ""): [0.0, *share(study.unfamiliar, [1 - risk])],
    }
    for column, target in enumerate(new.targets if with_scores else ()):
        ranges["score", target] = _beta(study.scores[column], noise * study.score_variances[column], tails)
        ranges["selection_rate", target] = share(study.selection_rates[column], tails)
    return ranges


def _largest_shift(variances: np.ndarray, risk: float) -> float:
    first, second, third = (np.sum(variances.clip(1e-12) ** power) for power in (1, 2, 3))
    degrees = second**3 / third**2
    return float(
        ((first + third / second * (stats.chi2.isf(risk, degrees) - degrees)) / len(variances)) ** 0.5
    )


def _beta(mean: float, variance: float, levels: list[float]) -> list[float]:
    # The floors are for a model that gives every row one score.
    mean = float(np.clip(mean, 1e-9, 1 - 1e-9))
    size = max(mean * (1 - mean) / max(variance, 1e-12) - 1, 1e-3)
    return stats.beta.ppf(levels, mean * size, (1 - mean) * size).tolist()
