"""Simulated scans with a planted disparity, for the demo and the tests.

A bright spot is the disease, and it is as visible at both clinics, but the rural clinic's camera has a tint.
The `disease` column holds the truth.
"""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from fairray.storage.cache import cached
from fairray.storage.checksums import matches_record, record_checksum

SIZE = 32
RURAL_SHARE = 0.35
HEALTHY_NOTES = ("a healthy scan", "a clear scan", "no finding")
DISEASE_NOTES = ("a scan with a lesion", "a bright lesion", "lesion seen")


@dataclass(frozen=True)
class Disparity:
    rural_prevalence: float
    urban_prevalence: float
    rural_miss_rate: float


# A model that learns from the notes overlooks disease in tinted scans. True labels alone mend that.
MISSED_IN_NOTES = Disparity(0.5, 0.5, rural_miss_rate=0.8)
# Even from true labels, a model learns to take the tint for a sign of disease.
SHORTCUT = Disparity(0.65, 0.42, rural_miss_rate=0)
# Stored jobs name these, so they never change.
SIMULATIONS = {"builtin:demo": (MISSED_IN_NOTES, 3000), "builtin:shortcut": (SHORTCUT, 6000)}


def demo_manifest(name: str) -> Path:
    """A built-in data set's manifest, which is written to the cache on first use."""
    disparity, patients = SIMULATIONS[name]

    def files(folder: Path) -> list[Path]:
        return [folder / "manifest.csv", *sorted(folder.glob("scans/*.png"))]

    def write(folder: Path) -> None:
        write_simulated_data(folder, patients, 1, disparity)
        record_checksum(files(folder), folder / ".checksum")

    folder = cached(
        "demo", [name.encode()], write, lambda path: matches_record(files(path), path / ".checksum")
    )
    return folder / "manifest.csv"


def write_simulated_data(
    folder: Path, patients: int, seed: int = 0, disparity: Disparity = MISSED_IN_NOTES
) -> Path:
    """Write two scans for each patient, and return the path of their manifest."""
    random = np.random.default_rng(seed)
    (folder / "scans").mkdir(parents=True)
    with (folder / "manifest.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "patient", "note", "disease", "clinic", "sex"])
        for patient in range(patients):
            rural, sex = random.random() < RURAL_SHARE, random.choice(["female", "male"])
            for side in ("left", "right"):
                ill = random.random() < (disparity.rural_prevalence if rural else disparity.urban_prevalence)
                noted = ill and not (rural and random.random() < disparity.rural_miss_rate)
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
