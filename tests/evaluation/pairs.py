"""Pairs of simulated models whose rates in each group are known, as two tables of scores."""

import numpy as np
import pandas as pd
from scipy.special import expit, ndtri

import fairray


def pair(seed, groups, *, agreement=0.95, prevalence=0.3, women_lose=0.0):
    """`groups` has each one's patients, and its old and new (sensitivity, specificity) at 0.5."""
    random = np.random.default_rng(seed)
    group = np.repeat(list(groups), [size for size, *_ in groups.values()])
    ill, sex = random.random(len(group)) < prevalence, random.choice(["f", "m"], len(group))
    common, own = random.normal(size=(2, len(group)))
    tables = []
    for model, noise in enumerate([common, agreement * common + (1 - agreement**2) ** 0.5 * own], start=1):
        sensitivity, specificity = np.array([groups[name][model] for name in group]).T
        centres = np.where(ill, ndtri(sensitivity), -ndtri(specificity))
        centres += (model - 1) * women_lose * np.where(ill == (sex == "f"), -1, 1)
        columns = {"group": group, "sex": sex, "ill": ill * 1, "risk": expit(noise + centres)}
        tables.append(pd.DataFrame(columns).rename_axis("scan").reset_index())
    return tables


def compared(tables, attribute="group", **options):
    options = {"resamples": 200} | options
    return fairray.compare_tables(
        *tables, key="scan", label="ill", score="risk", attribute=attribute, **options
    )


def unchanged(size, *rates):
    return size, rates, rates


MENDED = {"A": unchanged(5000, 0.86, 0.79), "B": (4000, (0.66, 0.92), (0.85, 0.81))}
