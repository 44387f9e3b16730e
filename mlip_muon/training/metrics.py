"""A model's errors on labelled frames."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlip_muon.data import Dataset, Graph, Labels
from mlip_muon.data.dataset import on_device
from mlip_muon.potential import Potential
from mlip_muon.potential.derivatives import Prediction
from mlip_muon.tables import table

# Each quantity, and its unit once multiplied by 1000.
QUANTITIES = {"energy": "meV", "energy_per_atom": "meV/atom", "forces": "meV/Å", "stress": "meV/Å³"}
BATCH_FRAMES, BATCH_EDGES = 64, 8000  # what a CPU's cache holds
GPU_EDGE_FEATURES = 30_000_000  # 100,000 edges of the default architecture

Metrics = dict[str, Any]
Result = tuple[Prediction, Graph, Labels]


def predictions(model: Potential, dataset: Dataset, indices: np.ndarray) -> Iterator[Result]:
    device, config = model.shifts.device, model.config
    frames, edges = BATCH_FRAMES, BATCH_EDGES
    if device.type == "cuda":
        features = config.width * (config.l_max + 1) ** 2
        frames, edges = 16 * frames, max(edges, GPU_EDGE_FEATURES // features)
    batches = dataset.partition(indices, frames, edges) if len(indices) else []
    for graph, labels in on_device(dataset.batch, batches, device):
        with torch.no_grad():
            prediction = model(graph)
        yield prediction, graph, labels


def _pairs(result: Result) -> list[tuple[Tensor, Tensor]]:
    """(predicted, reference) of each quantity. A missing label is NaN."""
    prediction, graph, labels = result
    ones = torch.ones_like(prediction.energies)
    atoms = torch.zeros_like(labels.energy).index_add(0, graph.frames, ones)
    return [
        (prediction.energy, labels.energy),
        (prediction.energy / atoms, labels.energy / atoms),
        (prediction.forces, labels.forces),
        (prediction.stress, labels.stress),
    ]


def compared(result: Result) -> dict[str, tuple[Tensor, Tensor]]:
    """(predicted, reference) of each quantity, flat and on the CPU, where there is a label."""
    return {
        name: (value[~label.isnan()].double().cpu(), label[~label.isnan()].double().cpu())
        for name, (value, label) in zip(QUANTITIES, _pairs(result), strict=True)
    }


def error_rows(result: Result) -> list[Tensor]:
    """For each quantity, the sums of `error_sums` for each frame or atom: [rows, 3]."""
    rows = []
    for value, label in _pairs(result):
        is_known = ~label.isnan()
        error = torch.where(is_known, value.double() - label.double(), 0)
        each = torch.stack([is_known.double(), error.square(), error.abs()], -1)
        rows.append(each.reshape(len(each), -1, 3).sum(1))
    return rows


def error_sums(results: Iterable[Result]) -> Tensor:
    """[quantities, 3] on the device: the number of errors, the sum of squares and that of sizes."""
    sums = None
    for result in results:
        found = torch.stack([rows.sum(0) for rows in error_rows(result)])
        sums = found if sums is None else sums + found
    return torch.zeros(len(QUANTITIES), 3, dtype=torch.float64) if sums is None else sums


def as_metrics(frames: int, sums: Tensor) -> Metrics:
    metrics: Metrics = {"frames": frames}
    for name, (count, squares, sizes) in zip(QUANTITIES, sums.tolist(), strict=True):
        metrics[f"{name}_rmse"] = (squares / count) ** 0.5 if count else None
        metrics[f"{name}_mae"] = sizes / count if count else None
    return metrics


def cell(error: float | None) -> str:
    return "-" if error is None else f"{1000 * error:.2f}"


def error_table(columns: dict[str, Metrics]) -> str:
    rows = [["", *(f"{title} {kind}".strip() for title in columns for kind in ("RMSE", "MAE"))]]
    for name, unit in QUANTITIES.items():
        values = [
            metrics[f"{name}_{kind}"] for metrics in columns.values() for kind in ("rmse", "mae")
        ]
        if any(value is not None for value in values):
            rows.append([f"{name.replace('_', ' ')} ({unit})", *map(cell, values)])
    return table(rows)
