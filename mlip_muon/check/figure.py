"""One figure of one report, or of several on the same axes."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.patches import Patch

from mlip_muon.check.report import Report
from mlip_muon.check.text import lattice_parameters, title, verdict
from mlip_muon.check.vibrations import WAVENUMBER
from mlip_muon.files import replacing


def draw(reports: Mapping[str, Report], path: str | PathLike[str] | None = None) -> Figure:
    """Reports of one structure, by the name of each calculator. It is saved if `path` is given."""
    figure = Figure(figsize=(10, 7 + 0.4 * len(reports)), layout="constrained")
    draw_into(figure, reports)
    if path is not None:
        with replacing(Path(path)) as scratch:
            figure.savefig(scratch, dpi=120)
    return figure


def draw_into(figure: FigureBase, reports: Mapping[str, Report]) -> None:
    (static, vibrations), (energy, temperature) = figure.subplots(2, 2)
    found = list(reports.values())
    is_crystal = found[0].lattice is not None
    (_elastic_constants if is_crystal else _bonds)(static, found)
    (_bands if is_crystal else _frequencies)(vibrations, found)
    for k, report in enumerate(found):
        if run := report.run:
            style = {"color": f"C{k}", "linewidth": 1, "marker": "X" if run.failure else ""}
            energy.plot(run.times, 1000 * run.energies, markevery=[-1], **style)
            temperature.plot(run.times, run.temperatures, markevery=[-1], **style)
    energy.set(xlabel="time (ps)", ylabel="change in total energy (meV/atom)")
    temperature.set(xlabel="time (ps)", ylabel="temperature (K)")
    keys = [Patch(color=f"C{k}") for k in range(len(found))]
    captions = [_caption(name, report) for name, report in reports.items()]
    for text in figure.legend(keys, captions, loc="outside upper left", frameon=False).get_texts():
        text.set_parse_math(False)  # a file's name may hold $


def _caption(name: str, report: Report) -> str:
    facts = [f"{name} on {title(report)}", *lattice_parameters(report)]
    facts += [f"B = {report.elasticity.bulk_modulus:.1f} GPa"] if report.elasticity else []
    return "\n".join(fill(x, 120) for x in (", ".join(facts), " ".join(verdict(report))))


def _elastic_constants(axes: Axes, reports: list[Report]) -> None:
    found = [x.elasticity.independent if x.elasticity else {} for x in reports]
    names, width = sorted(set().union(*found)), 0.8 / len(found)
    for k, constants in enumerate(found):
        places = [names.index(name) - 0.4 + (k + 0.5) * width for name in constants]
        axes.bar(places, list(constants.values()), width, color=f"C{k}")
    axes.set_xticks(range(len(names)), names, rotation=90 if len(names) > 9 else 0)
    axes.set(ylabel="elastic constant (GPa)")


def _bonds(axes: Axes, reports: list[Report]) -> None:
    found = [x.geometry.bonds if x.geometry else {} for x in reports]
    names = sorted(set().union(*found))
    for k, bonds in enumerate(found):
        for name, lengths in bonds.items():
            place = names.index(name) + 0.15 * (k - (len(found) - 1) / 2)
            axes.plot([place] * len(lengths), lengths, "o", color=f"C{k}", alpha=0.6)
    axes.set_xticks(range(len(names)), names)
    axes.set(ylabel="bond length (Å)")


def _bands(axes: Axes, reports: list[Report]) -> None:
    axes.set(ylabel="phonons (THz), imaginary below 0")
    found = {k: x.vibrations.bands for k, x in enumerate(reports) if x.vibrations}
    first = None
    for k, bands in found.items():
        first = first or bands
        if bands and first and bands.labels == first.labels:
            places = np.interp(bands.distances, bands.ticks, first.ticks)
            axes.plot(places, bands.frequencies, color=f"C{k}", linewidth=1)
        else:
            axes.set_title("a model that relaxed to another lattice is left out", size="small")
    if first:
        names: dict[float, str] = {}
        for tick, label in zip(first.ticks, first.labels, strict=True):  # the path may jump
            names[tick] = f"{names.get(tick, '')}|{label.replace('G', 'Γ')}".lstrip("|")
        axes.set_xticks(list(names), list(names.values()))
        axes.set_xlim(0, first.ticks[-1])
        axes.axhline(0, color="0.7", linewidth=1)
        axes.grid(axis="x")


def _frequencies(axes: Axes, reports: list[Report]) -> None:
    for k, report in enumerate(reports):
        if report.vibrations:
            values = WAVENUMBER * report.vibrations.frequencies
            axes.plot(np.arange(1, len(values) + 1), values, ".", color=f"C{k}")
    axes.axhline(0, color="0.7", linewidth=1)
    axes.set(xlabel="normal mode", ylabel="frequency (cm⁻¹), imaginary below 0")
