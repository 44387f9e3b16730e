"""The learning curve and the parity plots of a run."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from mlip_muon.errors import InputError
from mlip_muon.files import replacing
from mlip_muon.training.metrics import Result, compared

MOST_POINTS = 20_000
PARITY = {"energy_per_atom": "eV/atom", "forces": "eV/Å", "stress": "eV/Å³"}

Curve = list[tuple[float, float]]  # seconds, and the force error in meV/Å


def check_plot(path: Path) -> None:
    """Before the work that it will show."""
    if path.suffix not in (".png", ".pdf", ".svg"):
        raise InputError(f"{path} is no picture. End the plot's name in .png, .pdf or .svg.")
    if not path.parent.is_dir():
        raise InputError(f"{path.parent} is not a directory. Create it first.")


def plot_curve(history: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for key, label in ("train_loss", "training"), ("val_loss", "validation, averaged weights"):
        axes.semilogy(
            [row["epoch"] for row in history], [row[key] for row in history], ".-", label=label
        )
    axes.set(xlabel="epoch", ylabel="loss")
    axes.legend()
    _save(figure, path)


def plot_parity(results: Iterable[Result], path: Path) -> None:
    points = {name: torch.empty(2, 0) for name in PARITY}
    for result in results:
        values = compared(result)
        for name, known in points.items():
            points[name] = torch.cat([known, torch.stack(values[name])], 1)[:, :MOST_POINTS]
    shown = {name: xy for name, xy in points.items() if xy.numel()}
    figure = Figure(figsize=(4 * len(shown), 4), layout="constrained")
    panels = figure.subplots(1, len(shown), squeeze=False)[0]
    for axes, (name, (predicted, reference)) in zip(panels, shown.items(), strict=True):
        axes.axline((reference[0].item(),) * 2, slope=1, color="0.7", linewidth=1)
        axes.plot(reference, predicted, ".", markersize=3)
        axes.set(
            title=f"{name.replace('_', ' ')} ({PARITY[name]})",
            xlabel="reference",
            ylabel="predicted",
        )
    _save(figure, path)


def plot_bars(frames: list[np.ndarray], factors: dict[float, float], path: Path) -> None:
    """`frames` are [2, atoms]: bars and errors. `factors` give the bound of each confidence."""
    bars, errors = 1000 * np.concatenate(frames, 1)
    figure = Figure(figsize=(9, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    every, ends = -(-len(bars) // MOST_POINTS), np.array([bars.min(), bars.max()])
    left.loglog(bars[::every], errors[::every], ".", markersize=2, alpha=0.5, label="atoms")
    left.plot(ends, factors[0.9] * ends, "k", linewidth=1, label="90% bound")
    left.set(xlabel="error bar (meV/Å)", ylabel="force error (meV/Å)")
    left.set_ylim(bottom=bars.min() / 10)  # symmetry makes some errors zero
    left.legend()
    right.axline((0, 0), slope=1, color="0.7", linewidth=1)
    right.plot(list(factors), [(errors <= x * bars).mean() for x in factors.values()], ".-")
    right.set(xlabel="stated confidence", ylabel="share of errors inside the bound")
    _save(figure, path)


def plot_comparison(curves: dict[str, Curve], path: Path) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for k, (name, curve) in enumerate(curves.items()):
        axes.semilogy(*zip(*curve, strict=True), ".--" if k else "o-", label=name)
    axes.set(xlabel="seconds of training", ylabel="validation force RMSE (meV/Å)")
    axes.legend()
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=120)
