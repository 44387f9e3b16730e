"""The learning curve and the parity plots of a run."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from mlip_muon.files import replacing
from mlip_muon.training.metrics import Result, compared

MOST_POINTS = 20_000
PARITY = {"energy_per_atom": "eV/atom", "forces": "eV/Å", "stress": "eV/Å³"}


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


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=120)
