"""Simulated scans with a planted disparity, for the demo and the tests.

A bright spot is the disease, and it is as common and as visible at both clinics. But the rural clinic's
camera has a tint, and its notes miss most cases. A model that learns from the notes therefore learns to
overlook disease in tinted scans. The `disease` column holds the truth.
"""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

from fairray.data.cache import cached

# Raise it when the simulation changes.
VERSION = b"1"
SIZE = 32
RURAL_SHARE = 0.35
RURAL_MISS_RATE = 0.8
HEALTHY_NOTES = ("a healthy scan", "a clear scan", "no finding")
DISEASE_NOTES = ("a scan with a lesion", "a bright lesion", "lesion seen")


def demo_manifest() -> Path:
    """The demo's manifest, which is written to the cache on first use."""
    folder = cached(
        "demo", [VERSION], lambda path: write_simulated_data(path, patients=3000, seed=1), Path.exists
    )
    return folder / "manifest.csv"


def write_simulated_data(folder: Path, patients: int, seed: int = 0) -> Path:
    """Write two scans for each patient, and return the path of their manifest."""
    random = np.random.default_rng(seed)
    (folder / "scans").mkdir(parents=True)
    with (folder / "manifest.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "patient", "note", "disease", "clinic", "sex"])
        for patient in range(patients):
            rural, sex = random.random() < RURAL_SHARE, random.choice(["female", "male"])
            for side in ("left", "right"):
                ill = random.random() < 0.5
                noted = ill and not (rural and random.random() < RURAL_MISS_RATE)
                note = random.choice(DISEASE_NOTES if noted else HEALTHY_NOTES)
                name = f"scans/{patient}-{side}.png"
                _scan(random, ill, rural).save(folder / name)
                writer.writerow(
                    [name, patient, note, "yes" if ill else "no", "rural" if rural else "urban", sex]
                )
    return folder / "manifest.csv"


def _scan(random: np.random.Generator, ill: bool, tinted: bool) -> Image.Image:
    y, x = np.mgrid[:SIZE, :SIZE] - (SIZE - 1) / 2
    centre_x, centre_y = random.uniform(-2, 2, size=2)
    # Healthy scans have a faint spot too, so that no model can be perfect.
    brightness = random.normal(0.35 if ill else 0.15, 0.08)
    spot = brightness * np.exp(-((x - centre_x) ** 2 + (y - centre_y) ** 2) / 40)
    colour = np.array([0.45, 0.3, 0.4] if tinted else [0.5, 0.3, 0.2])
    pixels = (np.hypot(x, y) < 15)[..., None] * (colour + spot[..., None])
    pixels += random.normal(0, 0.03, pixels.shape)
    return Image.fromarray((pixels.clip(0, 1) * 255).astype(np.uint8))
