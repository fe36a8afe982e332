"""Draws docs/images/transport-plan.png from simulated scores.

python -m benchmarks.solver_picture
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import norm

from fairray.objective import sinkhorn

EPSILON = 5e-5


def main() -> None:
    scores = np.linspace(0.18, 0.40, 400)
    group = 0.6 * norm.pdf(scores, 0.245, 0.013) + 0.4 * norm.pdf(scores, 0.305, 0.016)
    batch = 0.2 * group + 0.8 * norm.pdf(scores, 0.31, 0.024)
    plan = sinkhorn(scores, scores, epsilon=EPSILON, x_weights=batch, y_weights=group).plan.numpy()

    figure = Figure(figsize=(5.6, 5.6), layout="constrained")
    axes = figure.subplot_mosaic(
        [["batch", "."], ["plan", "group"]], width_ratios=[4, 1], height_ratios=[1, 4]
    )
    limits = (scores[0], scores[-1])
    axes["plan"].imshow(np.sqrt(plan.T), origin="lower", extent=limits * 2, cmap="Greys", aspect="auto")
    axes["plan"].plot(limits, limits, color="0.5", linestyle="--", linewidth=1, label="no move")
    axes["plan"].set(xlabel="score in the batch", ylabel="score in the group")
    axes["plan"].legend(loc="upper left", frameon=False, title="darker: more mass", alignment="left")
    axes["batch"].fill_between(scores, batch, color="#0072b2", linewidth=0)
    axes["batch"].text(0.02, 0.5, "batch, p", color="#0072b2", transform=axes["batch"].transAxes)
    axes["batch"].set(xlim=limits, ylim=(0, None))
    axes["group"].fill_betweenx(scores, group, color="#d55e00", linewidth=0)
    axes["group"].text(0.1, 0.85, "group, q", color="#d55e00", transform=axes["group"].transAxes)
    axes["group"].set(ylim=limits, xlim=(0, None))
    for name in ("batch", "group"):
        axes[name].set_axis_off()
    figure.savefig(Path(__file__).parents[1] / "docs/images/transport-plan.png", dpi=110)


if __name__ == "__main__":
    main()
