"""A model's errors on labelled frames."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlip_muon.data import Dataset, Graph, Labels, ReadConfig
from mlip_muon.data.read import Sources
from mlip_muon.potential import Potential
from mlip_muon.potential.derivatives import Prediction

# Each quantity, and its unit once multiplied by 1000.
QUANTITIES = {"energy": "meV", "energy_per_atom": "meV/atom", "forces": "meV/Å", "stress": "meV/Å³"}
BATCH_FRAMES, BATCH_EDGES = 64, 8000

Metrics = dict[str, Any]
Result = tuple[Prediction, Graph, Labels]


def predictions(model: Potential, dataset: Dataset, indices: np.ndarray) -> Iterator[Result]:
    device = model.shifts.device
    for batch in dataset.partition(indices, BATCH_FRAMES, BATCH_EDGES) if len(indices) else ():
        graph, labels = dataset.batch(batch)
        graph, labels = graph.to(device), labels.to(device)
        with torch.no_grad():
            prediction = model(graph)
        yield prediction, graph, labels


def compared(result: Result) -> dict[str, tuple[Tensor, Tensor]]:
    """(predicted, reference) of each quantity, flat, where there is a label."""
    prediction, graph, labels = result
    atoms = graph.frames.bincount()
    pairs = (
        (prediction.energy, labels.energy),
        (prediction.energy / atoms, labels.energy / atoms),
        (prediction.forces, labels.forces),
        (prediction.stress, labels.stress),
    )
    return {
        name: (value[~label.isnan()].double().cpu(), label[~label.isnan()].double().cpu())
        for name, (value, label) in zip(QUANTITIES, pairs, strict=True)
    }


def error_sums(results: Iterable[Result]) -> Tensor:
    """[quantities, 3]: the number of errors, and the sums of their squares and their sizes."""
    sums = torch.zeros(len(QUANTITIES), 3, dtype=torch.float64)
    for result in results:
        for row, (value, label) in zip(sums, compared(result).values(), strict=True):
            error = value - label
            row += torch.stack(
                [error.new_tensor(len(error)), error.square().sum(), error.abs().sum()]
            )
    return sums


def as_metrics(frames: int, sums: Tensor) -> Metrics:
    metrics: Metrics = {"frames": frames}
    for name, (count, squares, sizes) in zip(QUANTITIES, sums.tolist(), strict=True):
        metrics[f"{name}_rmse"] = (squares / count) ** 0.5 if count else None
        metrics[f"{name}_mae"] = sizes / count if count else None
    return metrics


def evaluate(model: Potential, data: Sources, config: ReadConfig | None = None) -> Metrics:
    """Root-mean-square and mean absolute errors in eV and Å; None where there is no label."""
    dataset = Dataset(data, model.config.cutoff, config, model.elements, model.dtype)
    return as_metrics(
        len(dataset), error_sums(predictions(model, dataset, np.arange(len(dataset))))
    )


def error_table(columns: dict[str, Metrics]) -> str:
    rows = [["", *(f"{title} {kind}".strip() for title in columns for kind in ("RMSE", "MAE"))]]
    for name, unit in QUANTITIES.items():
        values = [
            metrics[f"{name}_{kind}"] for metrics in columns.values() for kind in ("rmse", "mae")
        ]
        if any(value is not None for value in values):
            cells = ("-" if value is None else f"{1000 * value:.2f}" for value in values)
            rows.append([f"{name.replace('_', ' ')} ({unit})", *cells])
    return "\n".join(f"{row[0]:<27}" + "".join(f"{cell:>17}" for cell in row[1:]) for row in rows)
