"""Solving on the host, copies included, against solving on the device; and what either adds to a step.

    OMP_NUM_THREADS=1 python -m benchmarks.solver_cuda          # under two minutes on a large GPU
    python -m benchmarks.solver_cuda --device cpu --sizes 256 1024 --blocks 1

Three groups, standardised scores, value and gradient. The device solver is the same method with fixed
shapes and step counts, all groups in one batch, so that it never waits for the host. That favours it:
it checks neither its input nor its convergence, and refines no cells.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from fairray.objective import FairnessPenalty

GROUPS = 3
NEWTON_STEPS, SYMMETRIC_STEPS = 5, 12
WIDTH = 768


def gauss_nodes(points: Tensor, weights: Tensor, cells: int) -> tuple[Tensor, Tensor]:
    """Two nodes a cell for each row of `weights`, with no sort. Empty cells get a trace of mass."""
    low, width = points.min(), (points.max() - points.min()) / cells
    cell = ((points - low) / width).long().clamp(max=cells - 1)
    centres = low + width * (torch.arange(cells, device=points.device) + 0.5)
    offsets = points - centres[cell]
    powers = torch.stack([torch.ones_like(offsets), offsets, offsets**2, offsets**3])
    sums = points.new_zeros(4, len(weights), cells).index_add_(2, cell, powers[:, None] * weights)
    mass = sums[0] + 1e-12
    mean, square, cube = sums[1] / mass, (sums[2] + 1e-12 * width**2 / 12) / mass, sums[3] / mass
    variance = (square - mean**2).clamp(min=1e-14)
    lean = (cube - 3 * mean * square + 2 * mean**3) / (2 * variance)
    root = (lean**2 + variance).sqrt()
    nodes = (centres + mean)[..., None] + torch.stack([lean - root, lean + root], dim=-1)
    masses = (mass / (2 * root))[..., None] * torch.stack([root + lean, root - lean], dim=-1)
    return nodes.flatten(1), (masses / mass.sum(1)[:, None, None]).flatten(1).clamp(min=1e-18)


def log_kernel(x: Tensor, y: Tensor, shifts: Tensor) -> Tensor:
    return shifts[..., None, :] - (x[..., :, None] - y[..., None, :]) ** 2 / 2


def cross_potentials(x: Tensor, p: Tensor, y: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """Newton on the semi-dual from the matching of quantiles; y and q have a row for each group."""
    crossings = x[torch.searchsorted(p.cumsum(0), q.cumsum(1)[:, :-1].contiguous()).clamp(max=len(x) - 1)]
    g = nn.functional.pad((y.diff() * ((y[:, 1:] + y[:, :-1]) / 2 - crossings)).cumsum(1), (1, 0))
    base = log_kernel(x, y, q.log())
    for _ in range(NEWTON_STEPS):
        # A Sinkhorn step first settles the nearly empty cells, which Newton's method hardly sees.
        g = g + q.log() - ((base + g[:, None]).log_softmax(2) + p.log()[:, None]).logsumexp(1)
        conditional = (base + g[:, None]).softmax(2)
        plan = conditional * p[:, None]
        marginal = plan.sum(1)
        hessian = torch.diag_embed(marginal + 1e-7 * q + 1e-13) - plan.mT @ conditional
        factor = torch.linalg.cholesky_ex(hessian).L
        step = torch.linalg.solve_triangular(factor, (q - marginal)[..., None], upper=False)
        step = torch.linalg.solve_triangular(factor.mT, step, upper=True)[..., 0]
        g = g + nn.functional.pad(step.diff().clamp(-3, 3).cumsum(1), (1, 0))
    return -(base + g[:, None]).logsumexp(2), g


def solve_on_device(points: Tensor, members: Tensor, cells: int) -> tuple[Tensor, Tensor]:
    """The value and gradient for an epsilon of 1. `members` has a row of zeros and ones for each group."""
    weights = torch.cat([torch.ones_like(members[:1]), members])
    weights = weights / weights.sum(1, keepdim=True)
    nodes, masses = gauss_nodes(points, weights, cells)
    own, base = torch.zeros_like(nodes), log_kernel(nodes, nodes, masses.log())
    for _ in range(SYMMETRIC_STEPS):
        own = own.lerp(-(base + own[:, None]).logsumexp(2), 2 / 3)
    f, g = cross_potentials(nodes[0], masses[0], nodes[1:], masses[1:])
    value = (masses[0] * (f - own[0])).sum() + (masses[1:] * (g - own[1:])).sum()

    # The barycentric maps of all ten plans, on a fine grid, then interpolated at the points.
    count, low, extent = 16 * cells, points.min(), points.max() - points.min()
    grid = low + extent * torch.linspace(0, 1, count + 1, device=points.device, dtype=points.dtype)
    targets = torch.cat([nodes, nodes[1:], nodes[:1].expand(GROUPS, -1)])
    shifts = torch.cat([own + masses.log(), g + masses[1:].log(), f + masses[0].log()])
    maps = (log_kernel(grid, targets, shifts).softmax(2) @ targets[..., None])[..., 0]
    to_self, to_group, to_batch = maps.split([GROUPS + 1, GROUPS, GROUPS])
    fields = torch.cat([(to_self[:1] - to_group).sum(0, keepdim=True), to_self[1:] - to_batch])
    position = (points - low) / extent * count
    left = position.long().clamp(max=count - 1)
    return value, (weights * fields[:, left].lerp(fields[:, left + 1], position - left)).sum(0)


def device_penalty(
    scores: Tensor, groups: Tensor, epsilon: float, solve: Callable = solve_on_device
) -> Tensor:
    points = scores.double()
    points = (points - points.mean()) / (points.std(correction=0) * math.sqrt(epsilon))
    members = (groups == torch.arange(GROUPS, device=groups.device)[:, None]).double()
    # Cells half a unit wide, over the nine standard deviations that such a batch spans.
    value, gradient = solve(points.detach(), members, math.ceil(18 / math.sqrt(epsilon)))
    return epsilon * (value + ((points - points.detach()) * gradient).sum())


class CapturedSolver:
    """`solve_on_device` as a CUDA graph, which spares the launch of its several hundred small kernels."""

    graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, points: Tensor, members: Tensor, cells: int) -> tuple[Tensor, Tensor]:
        if self.graph is None:
            self.inputs, self.graph, stream = (
                (points.clone(), members.clone()),
                torch.cuda.CUDAGraph(),
                torch.cuda.Stream(),
            )
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                solve_on_device(*self.inputs, cells)
            with torch.cuda.graph(self.graph, stream=stream):
                self.outputs = solve_on_device(*self.inputs, cells)
        self.inputs[0].copy_(points)
        self.inputs[1].copy_(members)
        self.graph.replay()
        return self.outputs


def milliseconds(task: Callable[[], object], device: torch.device) -> float:
    """The median wall time of a call, from runs of three that the device may overlap, after a warm-up."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(3):
            task()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / 3)
    return 1e3 * statistics.median(times[1:])


def training_step(size: int, blocks: int, device: torch.device) -> Callable[[Callable], None]:
    """A step of a stand-in tower, far cheaper for each row than an image tower: the worst case."""
    tower = nn.ModuleList(
        nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        for _ in range(blocks)
    ).to(device)
    optimizer = torch.optim.AdamW(tower.parameters(), lr=1e-6, fused=True)
    images, texts = torch.randn(2, size, WIDTH, device=device)

    def step(penalty: Callable) -> None:
        features = images
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            for block in tower:
                features = features + block(features)
        scores = torch.cosine_similarity(features, texts)
        (penalty(scores) - scores.mean()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure(size: int, epsilon: float, blocks: int, device: torch.device, is_captured: bool) -> None:
    torch.manual_seed(0)
    groups = torch.multinomial(torch.tensor([0.08, 0.15, 0.77]), size, replacement=True).to(device)
    scores = (0.3 + 0.03 * torch.randn(size, device=device) + 0.01 * groups).requires_grad_()
    host = partial(FairnessPenalty(epsilon), groups=groups)
    solve = CapturedSolver() if is_captured else solve_on_device
    there = partial(device_penalty, groups=groups, epsilon=epsilon, solve=solve)

    def gradient(penalty: Callable) -> Tensor:
        return torch.autograd.grad(penalty(scores), scores)[0]

    difference = (gradient(there) - gradient(host)).norm() / gradient(host).norm()
    alone = [milliseconds(partial(gradient, penalty), device) for penalty in (host, there)]
    step = training_step(size, blocks, device)
    plain, *full = (milliseconds(partial(step, penalty), device) for penalty in (lambda _: 0, host, there))
    figures = " | ".join(f"{value:.1f}" for value in (*alone, plain, full[0] - plain, full[1] - plain))
    print(f"| {size:,} | {epsilon:g} | {figures} | {difference:.0e} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--sizes", type=int, nargs="+", default=[256, 1024, 4096, 16_384, 65_536])
    parser.add_argument("--epsilons", type=float, nargs="+", default=[0.1, 0.01])
    parser.add_argument("--blocks", type=int, default=6, help="depth of the stand-in tower")
    arguments = parser.parse_args()
    is_cuda = arguments.device.type == "cuda"
    print(torch.cuda.get_device_name() if is_cuda else "CPU", f"torch {torch.__version__}; times in ms")
    # Graphs come last, because a capture that fails leaves the device unusable.
    for is_captured in (False, True) if is_cuda else (False,):
        print("\nThe device solver", "as a CUDA graph" if is_captured else "in eager mode")
        print("| batch | epsilon | host | device | plain step | host adds | device adds | gradients differ |")
        print("|---" * 8 + "|")
        for epsilon in arguments.epsilons:
            for size in arguments.sizes:
                measure(size, epsilon, arguments.blocks, arguments.device, is_captured)


if __name__ == "__main__":
    main()
