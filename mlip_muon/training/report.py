"""A model's errors on a file: in all, for each kind of frame and for each element."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import TextIO

import ase.io
import numpy as np
import torch
from ase.data import chemical_symbols
from ase.stress import voigt_6_to_full_3x3_stress

from mlip_muon.data import Dataset, ReadConfig
from mlip_muon.data.sources import Sources
from mlip_muon.errors import InputError
from mlip_muon.files import replacing
from mlip_muon.potential import Potential
from mlip_muon.potential.derivatives import Prediction
from mlip_muon.sensitivity.error_bars import ErrorBars
from mlip_muon.tables import table
from mlip_muon.training import metrics
from mlip_muon.training.bars import CONFIDENCE, bars_and_errors, scores, with_forces
from mlip_muon.training.metrics import QUANTITIES, Metrics, Result, as_metrics
from mlip_muon.training.plots import check_plot, plot_bars

UNTYPED = "(none)"


def evaluate(
    model: Potential,
    data: Sources,
    config: ReadConfig | None = None,
    *,
    details: bool = False,
    predictions: str | PathLike[str] | None = None,
    error_bars: ErrorBars | None = None,
    plot: str | PathLike[str] | None = None,
) -> Metrics:
    """Root-mean-square and mean absolute errors in eV and Å; None where there is no label.

    `details` adds them for each of the `config_types`, and the forces' for each of the `elements`.
    `predictions` names an extended XYZ file to write. With `error_bars`, it adds how well they
    hold on up to 200 of the frames, and draws that in `plot`.
    """
    if plot is not None:
        check_plot(Path(plot))
        if error_bars is None:
            raise InputError("the plot shows error bars, and none are given. Give error_bars too.")
    if predictions is not None and Path(predictions).exists():
        raise InputError(
            f"{predictions} exists. Remove it, or name a new file for the predictions."
        )
    dataset = Dataset(data, model.config.cutoff, config, model.elements, model.dtype)
    model = copy.deepcopy(model).fuse()
    if plot is not None and not len(with_forces(dataset, np.arange(len(dataset)))):
        raise InputError("the plot shows force errors, and no frame has forces. Leave it out.")
    names = [name or UNTYPED for name in dataset.config_types]
    types, which, frames = np.unique(names, return_inverse=True, return_counts=True)
    by_type = torch.zeros(len(types), len(QUANTITIES), 3, dtype=torch.float64)
    by_element = by_type.new_zeros(len(chemical_symbols), 3)
    with ExitStack() as stack:
        if predictions is not None:
            scratch = stack.enter_context(replacing(Path(predictions)))
            file = stack.enter_context(scratch.open("w", encoding="utf-8"))
        for batch, result in _on_cpu(metrics.predictions(model, dataset, np.arange(len(dataset)))):
            graph, own = result[1], torch.from_numpy(which[batch])
            rows = zip(QUANTITIES, metrics.error_rows(result), by_type.unbind(1), strict=True)
            for name, errors, sums in rows:
                sums.index_add_(0, own[graph.frames] if name == "forces" else own, errors)
                if name == "forces":
                    by_element.index_add_(0, graph.numbers, errors)
            if predictions is not None:
                _write(file, dataset, batch, result)
    found = as_metrics(len(dataset), by_type.sum(0))
    if details:
        groups = zip(types.tolist(), frames.tolist(), by_type, strict=True)
        found["config_types"] = {name: as_metrics(count, sums) for name, count, sums in groups}
        found["elements"] = {
            symbol: {"atoms": round(n / 3), "forces_rmse": (squares / n) ** 0.5}
            | {"forces_mae": sizes / n}
            for symbol, (n, squares, sizes) in zip(
                chemical_symbols, by_element.tolist(), strict=True
            )
            if n
        }
    if error_bars is not None and (checked := bars_and_errors(error_bars, model, dataset)):
        found["error_bars"] = scores(checked, error_bars.factor(CONFIDENCE))
        if plot is not None:
            factors = {k / 20: error_bars.factor(k / 20) for k in range(1, 20)}
            plot_bars(checked, factors, Path(plot))
    return found


def _on_cpu(results: Iterable[Result]) -> Iterator[tuple[np.ndarray, Result]]:
    """With the indices of each one's frames."""
    done = 0
    for prediction, graph, labels in results:
        prediction = Prediction(*(x.cpu() for x in prediction))
        yield done + np.arange(len(graph.volumes)), (prediction, graph.to("cpu"), labels.to("cpu"))
        done += len(graph.volumes)


def _write(file: TextIO, dataset: Dataset, batch: np.ndarray, result: Result) -> None:
    prediction, graph, labels = result
    for k, index in enumerate(batch):
        atoms = dataset.structure(index)
        if name := dataset.config_types[index]:
            atoms.info["config_type"] = name.replace("\\", "\\\\")  # ASE escapes quotes alone
        for prefix, values in ("", labels), ("predicted_", prediction):
            energy, forces, stress = values[0][k], values[1][graph.frames == k], values[2][k]
            if energy.isfinite():
                atoms.info[f"{prefix}energy"] = energy.item()
            if forces.isfinite().all():
                atoms.arrays[f"{prefix}forces"] = forces.double().numpy()
            if stress.isfinite().all() and graph.volumes[k].isfinite():
                tensor = voigt_6_to_full_3x3_stress(stress.double().numpy())
                atoms.info[f"{prefix}stress"] = tensor.ravel() if prefix else tensor
        ase.io.write(file, atoms, format="extxyz")


def detail_tables(found: Metrics) -> str:
    """Of what `evaluate` gives with `details`. A table of one row would repeat the total."""
    tables = []
    for key, title, count in (
        ("config_types", "config_type", "frames"),
        ("elements", "element", "atoms"),
    ):
        if len(groups := found[key]) < 2:
            continue
        kinds = [x for x in [*QUANTITIES][1:] if any(g.get(f"{x}_rmse") for g in groups.values())]
        rows = [[title, count, *(f"{x.partition('_')[0]} RMSE ({QUANTITIES[x]})" for x in kinds)]]
        for name, group in groups.items():
            errors = (metrics.cell(group[f"{x}_rmse"]) for x in kinds)
            rows.append([name, str(group[count]), *errors])
        tables.append(f"\n\n{table(rows)}")
    return "".join(tables)
