"""The next trial's settings: a function of the seed and the trials so far, which a resume leaves as is."""

from itertools import islice, product
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from fairray.config import Job, override_job
from fairray.config.schema import CONTROL
from fairray.config.search import Range
from fairray.experiments.search.ranking import WORST_FITNESS, Ranking
from fairray.experiments.search.space import takes_whole_numbers, value_at
from fairray.experiments.search.trials import ENDED, Search

# Optuna's model needs a few results before it does better than chance.
OPENING_TRIALS = 6


def propose(search: Search) -> dict[str, Any]:
    job, settings, trials = search.job, search.settings, search.trials()
    if not trials:
        return CONTROL
    # A job file's scalars arrive as text, so each choice is taken as the schema reads it.
    choices = {
        key: [value_at(override_job(job, {key: value}), key) for value in values.choice]
        for key, values in settings.space.items()
        if values.choice
    }
    if settings.algorithm == "grid":
        return dict(
            zip(choices, next(islice(product(*choices.values()), len(trials) - 1, None)), strict=True)
        )

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions = {key: _distribution(job, key, values) for key, values in settings.space.items()}
    seed = int(np.random.default_rng([settings.seed, len(trials)]).integers(2**32))
    if settings.algorithm == "random":
        drawn = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed)).ask(distributions).params
    elif len(trials) <= OPENING_TRIALS:
        # So that tuning cannot do worse, on these rows, than the job as it was written.
        own = {key: value_at(job, key) for key in distributions}
        tries_own = all(_holds(settings.space[key], choices.get(key), value) for key, value in own.items())
        if tries_own and len(trials) == 1:
            return own
        count = min(OPENING_TRIALS, (settings.trials or 2) - 1) - tries_own
        drawn = _spread_out(distributions, len(trials) - 1 - tries_own, count, settings.seed)
    else:
        study = optuna.create_study(
            direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=1)
        )
        for trial in (trial for trial in trials[1:] if trial.status in ENDED):
            values = {
                key: choices[key].index(value) if key in choices else value
                for key, value in trial.settings.items()
            }
            audit, control = trial.validation(), trials[0].validation()
            fitness = WORST_FITNESS
            if audit and control and trial.converged():
                fitness = Ranking(job).fitness(audit, control)
            study.add_trial(optuna.create_trial(params=values, distributions=distributions, value=fitness))
        drawn = study.ask(distributions).params
    return {
        key: choices[key][value] if key in choices else _rounded(value, distributions[key])
        for key, value in drawn.items()
    }


def _holds(values: Range, choices: list[Any] | None, value: Any) -> bool:
    if bounds := values.uniform or values.log_uniform:
        return isinstance(value, int | float) and bounds[0] <= value <= bounds[1]
    return value in (choices or ())


def _spread_out(
    distributions: dict[str, BaseDistribution], index: int, count: int, seed: int
) -> dict[str, Any]:
    """A point of a Latin hypercube: unlike a few random points, these cover every range."""
    from scipy.stats.qmc import LatinHypercube

    shares, drawn = LatinHypercube(len(distributions), seed=seed).random(count)[index], {}
    for (key, distribution), share in zip(distributions.items(), shares.tolist(), strict=True):
        if isinstance(distribution, FloatDistribution | IntDistribution):
            low, high = distribution.low, distribution.high
            drawn[key] = low * (high / low) ** share if distribution.log else low + (high - low) * share
        else:
            drawn[key] = int(share * len(distribution.choices))
    return drawn


def _distribution(job: Job, key: str, values: Range) -> BaseDistribution:
    if not (bounds := values.uniform or values.log_uniform):
        # By position, since a choice may be a list or a mapping.
        return CategoricalDistribution(list(range(len(values.choice or []))))
    if takes_whole_numbers(job, key, values):
        return IntDistribution(int(bounds[0]), int(bounds[1]), log=bool(values.log_uniform))
    return FloatDistribution(*bounds, log=bool(values.log_uniform))


def _rounded(value: float, distribution: Any) -> float:
    """Three digits are all that matter, and all that a reader wants to copy."""
    if isinstance(distribution, IntDistribution):
        return round(value)
    return min(max(float(f"{value:.3g}"), distribution.low), distribution.high)
