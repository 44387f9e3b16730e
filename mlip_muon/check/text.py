"""A report as a table."""

from collections.abc import Iterator

from mlip_muon.check.report import Report
from mlip_muon.check.vibrations import NOISE, WAVENUMBER
from mlip_muon.tables import table

DATA = {None: "unknown", False: "inside", True: "OUTSIDE"}

Row = tuple[str, str, str]  # the report's part, a name and a value


def as_text(report: Report) -> str:
    rows = [(name, DATA[report.is_outside(part)], value) for part, name, value in _rows(report)]
    if report.error_limit is None:
        bars = "With no error bars, it is unknown whether the model was inside its data."
    else:
        bars = (
            f"The greatest error bar is {max(report.error_bars.values()):.2g} eV/Å, and the "
            f"model's limit is {report.error_limit:.2g}."
        )
    lines = [title(report), *report.notes, "", table([("", "its data", ""), *rows], "<"), "", bars]
    return "\n".join([*lines, *verdict(report)])


def title(report: Report) -> str:
    atoms, lattice = report.relaxation.atoms, report.lattice
    if lattice is None:
        return f"{atoms.get_chemical_formula()}: a molecule"
    formula = atoms.get_chemical_formula("metal", empirical=True)
    return f"{formula}: {lattice.system}, {lattice.space_group} ({lattice.number})"


def verdict(report: Report) -> list[str]:
    return report.problems or ["No problem was found."]


def lattice_parameters(report: Report) -> list[str]:
    """Those that the crystal system leaves free."""
    if report.lattice is None:
        return []
    free = {"cubic": "a", "orthorhombic": "abc", "monoclinic": "abcβ", "triclinic": "abcαβγ"}
    return [
        f"{name} = {x:.4f} Å" if name in "abc" else f"{name} = {x:.2f}°"
        for name, x in zip("abcαβγ", report.lattice.parameters, strict=True)
        if name in free.get(report.lattice.system, "ac")
    ]


def _rows(report: Report) -> Iterator[Row]:
    relaxation = report.relaxation
    state = "NOT CONVERGED after" if relaxation.failure else "converged in"
    steps = f"{relaxation.steps} step{'s' * (relaxation.steps != 1)}"
    yield "relaxation", "relaxation", f"{state} {steps}, at {relaxation.energy:.4f} eV/atom"
    if relaxation.pushes:
        yield "relaxation", "", "it came to a saddle point, and was pushed off"
    yield from _crystal(report) if report.lattice else _molecule(report)
    if run := report.run:
        length = f"{run.times[-1]:g} ps of {len(run.frames[-1])} atoms"
        if run.failure:
            yield "run", "hot run", f"BLEW UP within {length}"
        else:
            mean = run.temperatures.mean()
            yield "run", "hot run", f"{length} at {mean:.0f} K, in steps of {run.timestep:g} fs"
            drift, spread = 1000 * run.drift, 1000 * run.energies.std()
            value = f"{drift:+.2g} meV/atom/ps; it fluctuates by {spread:.2g} meV/atom"
            yield "run", "energy drift", value if run.conserves_energy else f"TOO LARGE: {value}"


def _crystal(report: Report) -> Iterator[Row]:
    volume = report.relaxation.atoms.get_volume() / len(report.relaxation.atoms)
    sizes = [*lattice_parameters(report), f"{volume:.3f} Å³/atom"]
    yield from _listed("relaxation", "lattice", sizes, 3)
    if elastic := report.elasticity:
        yield "elasticity", "bulk modulus", f"{elastic.bulk_modulus:.1f} GPa"
        constants = [f"{name} = {x:.1f}" for name, x in elastic.independent.items()]
        constants[-1] += " GPa"
        yield from _listed("elasticity", "elastic constants", constants, 5)
        state = "stable" if elastic.is_stable else "UNSTABLE"
        value = f"{state}: the least eigenvalue is {elastic.least_eigenvalue:.1f} GPa"
        yield "elasticity", "elastic stability", value
    found = report.vibrations
    if found and found.bands and found.wavevector is not None and found.repeats is not None:
        where = ", ".join(f"{round(x, 3) + 0:g}" for x in found.wavevector)
        cells = "×".join(map(str, found.repeats))
        value = f"{_frequency(found.frequencies[0], 2)} THz at q = ({where}), in {cells} cells"
        yield "vibrations", "lowest phonon", value if found.is_stable else f"UNSTABLE: {value}"
        if found.is_stable and (dip := found.bands.frequencies.min()) < -NOISE:
            value = f"interpolation dips to {_frequency(dip, 2)} THz: try a larger supercell"
            yield "vibrations", "", value
        yield "vibrations", "highest phonon", f"{_frequency(found.frequencies[-1], 2)} THz"


def _molecule(report: Report) -> Iterator[Row]:
    if shape := report.geometry:
        bonds = [f"{name} {_span(x, 3)} Å" for name, x in shape.bonds.items()]
        yield from _listed("relaxation", "bonds", bonds, 3)
        if shape.changed:
            yield "relaxation", "changed bonds", f"{shape.changed} broke or formed on relaxing"
        angles = [f"{name} {_span(x, 1)}°" for name, x in shape.angles.items()]
        yield from _listed("relaxation", "angles", angles, 3)
    if found := report.vibrations:
        values = [_frequency(WAVENUMBER * x, 0) for x in found.frequencies]
        values[-1] += " cm⁻¹"
        yield from _listed("vibrations", "frequencies", values, 10)


def _listed(part: str, name: str, values: list[str], each: int) -> Iterator[Row]:
    for k in range(0, len(values), each):
        yield part, "" if k else name, ", ".join(values[k : k + each])


def _span(values: list[float], digits: int) -> str:
    return " to ".join(dict.fromkeys(f"{x:.{digits}f}" for x in (min(values), max(values))))


def _frequency(value: float, digits: int) -> str:
    return f"{abs(value):.{digits}f}{'i' if value < 0 else ''}"
