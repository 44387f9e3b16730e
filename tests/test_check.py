"""`mlip-muon check`, against energies alone, ASE's own tools and closed forms."""

import shutil

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, fcc111, graphene, molecule, nanotube
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.constraints import FixAtoms
from ase.eos import calculate_eos
from ase.optimize import BFGS
from ase.spacegroup import crystal
from ase.vibrations import Vibrations

from mlip_muon.check import as_text, check, draw, relaxation
from mlip_muon.check.elasticity import Elasticity
from mlip_muon.check.structure import prepared
from mlip_muon.cli import main
from mlip_muon.errors import InputError
from tests.conftest import ROOT

SILICON = str(ROOT / "models/silicon.safetensors")
QUICK = ["--steps", "10", "--supercell", "3"]
CIF = """data_copper
_cell_length_a 3.615(2)
_cell_length_b 3.615(2)
_cell_length_c 3.615(2)
_cell_angle_alpha 90
_cell_angle_beta 90
_cell_angle_gamma 90
_symmetry_space_group_name_H-M 'F m -3 m'
loop_
_atom_site_label
_atom_site_fract_x
_atom_site_fract_y
_atom_site_fract_z
_atom_site_occupancy
"""


def quick(structure, calculator=None, **options):
    return check(structure, calculator or EMT(), **{"steps": 10, "supercell": 4} | options)


@pytest.fixture(scope="module")
def copper():
    return check(bulk("Cu", a=3.7), EMT(), steps=100)


@pytest.fixture(scope="module")
def bcc():
    return quick(bulk("Cu", "bcc", a=2.9))


def stiffness(atoms, strain, relax=True, step=0.003):
    """strain · C · strain in GPa, from energies alone."""
    xx, yy, zz, yz, xz, xy = strain
    tensor = np.array([[xx, xy / 2, xz / 2], [xy / 2, yy, yz / 2], [xz / 2, yz / 2, zz]])
    energies = []
    for size in -step, 0, step:
        moved = atoms.copy()
        moved.set_cell(atoms.cell @ (np.eye(3) + size * tensor), scale_atoms=True)
        moved.calc = EMT()
        if relax:
            BFGS(moved, logfile=None).run(fmax=1e-5)
        energies.append(moved.get_potential_energy())
    return np.diff(energies, 2)[0] / step**2 / atoms.get_volume() / units.GPa


def ase_frequencies(atoms, folder):
    """In THz, with imaginary ones negative."""
    atoms = atoms.copy()
    atoms.calc = EMT()
    vibrations = Vibrations(atoms, name=str(folder / "vibrations"))
    vibrations.run()
    found = vibrations.get_frequencies() * 0.0299792458
    return found.real - found.imag


def test_copper_has_the_lattice_and_modulus_of_its_equation_of_state(copper):
    atoms = bulk("Cu", a=3.59)
    atoms.calc = EMT()
    volume, energy, modulus = calculate_eos(atoms, npoints=9, eps=0.02).fit()
    assert copper.lattice.parameters == pytest.approx(
        [(4 * volume) ** (1 / 3)] * 3 + [90] * 3, 1e-4
    )
    assert copper.relaxation.energy == pytest.approx(energy, abs=1e-5)
    assert copper.elasticity.bulk_modulus == pytest.approx(modulus / units.GPa, rel=0.005)
    assert copper.lattice.space_group == "Fm-3m" and copper.problems == []
    assert "a = 3.5898 Å" in as_text(copper) and "No problem" in as_text(copper)


def test_copper_has_the_elastic_constants_of_its_energies(copper):
    atoms = bulk("Cu", a=copper.lattice.parameters[0])
    c11, c44 = (stiffness(atoms, np.eye(6)[k]) for k in (0, 3))
    c12 = c11 - stiffness(atoms, [1, -1, 0, 0, 0, 0]) / 2
    expected = {"C11": c11, "C12": c12, "C44": c44}
    assert copper.elasticity.independent == pytest.approx(expected, rel=0.003)


def test_long_phonons_have_the_speed_of_sound(copper):
    bands, atoms = copper.vibrations.bands, copper.relaxation.atoms
    assert bands.labels[:2] == ["G", "X"]
    density = atoms.get_masses().sum() * units._amu / (atoms.get_volume() * 1e-30)
    moduli = np.array([copper.elasticity.independent[x] for x in ("C44", "C44", "C11")])
    speeds = 2 * np.pi * bands.frequencies[1] * 1e12 / (bands.distances[1] * 1e10)
    assert speeds == pytest.approx(np.sqrt(1e9 * moduli / density), rel=0.02)


def test_phonons_are_the_normal_modes_of_their_supercell(tmp_path):
    report = quick(bulk("CuAu", "cesiumchloride", a=3.0))
    supercell = report.relaxation.atoms.repeat(report.vibrations.repeats)
    expected = ase_frequencies(supercell, tmp_path)
    expected = np.delete(expected, np.abs(expected).argsort()[:3])
    assert len(supercell) == 16
    assert report.vibrations.frequencies == pytest.approx(expected, abs=0.005)


def test_atoms_relax_under_strain():
    report = quick(bulk("Cu", "hcp", a=2.5))
    atoms, shear = report.relaxation.atoms, np.eye(6)[5]
    assert stiffness(atoms, shear, relax=False) > 1.1 * stiffness(atoms, shear)
    found = report.elasticity.independent
    assert (found["C11"] - found["C12"]) / 2 == pytest.approx(stiffness(atoms, shear), rel=0.005)
    assert found["C33"] == pytest.approx(stiffness(atoms, np.eye(6)[2]), rel=0.005)


def test_a_triclinic_crystal_has_the_elastic_constants_of_its_energies():
    atoms = bulk("Cu", a=3.8).repeat((2, 2, 2))
    atoms.symbols = "CuAuNiPdAgPtAlCu"
    atoms.cell[2] += atoms.cell[0] / 2
    del atoms[7]
    atoms.rattle(0.03)
    report = quick(atoms, supercell=2)
    assert report.lattice.system == "triclinic" and len(report.elasticity.independent) > 17
    for strain in np.random.default_rng(0).normal(size=(2, 6)) / 2:
        expected = stiffness(report.relaxation.atoms, strain)
        assert strain @ report.elasticity.constants @ strain == pytest.approx(expected, rel=0.01)


def test_bcc_copper_is_unstable(bcc):
    shear = stiffness(bulk("Cu", "bcc", a=bcc.lattice.parameters[0]), [1, -1, 0, 0, 0, 0]) / 2
    assert bcc.elasticity.least_eigenvalue == pytest.approx(shear, abs=0.2) and shear < -5
    assert sorted(np.abs(bcc.vibrations.wavevector)) == pytest.approx([0, 0.5, 0.5])  # N
    assert "C11 < C12" in bcc.problems[0] and "phonon is imaginary" in bcc.problems[1]
    assert as_text(bcc).count("UNSTABLE") == 2


@pytest.mark.parametrize(("c14", "is_stable"), [(39, True), (41, False)])
def test_stability_counts_couplings(c14, is_stable):
    """A trigonal crystal needs 2 C14² < C44 (C11 − C12)."""
    constants = np.diag([100.0, 100, 100, 40, 40, 40])
    constants[0, 1], constants[0, 3], constants[1, 3], constants[4, 5] = 20, c14, -c14, c14
    assert Elasticity(constants + np.triu(constants, 1).T, "trigonal").is_stable == is_stable


def test_the_run_has_its_temperature_and_keeps_its_energy(copper):
    run = copper.run
    assert run.times[-1] == pytest.approx(0.2) and len(run.frames) == 2
    assert run.temperatures[20:].mean() == pytest.approx(600, rel=0.15)
    last = run.frames[-1].copy()
    last.calc = EMT()
    change = last.get_total_energy() / 64 - copper.relaxation.energy - 189 / 64 * units.kB * 600
    assert run.energies[-1] == pytest.approx(change, abs=1e-8) and abs(change) < 2e-4


def forms_of_copper():
    turned = bulk("Cu", a=3.6, orthorhombic=True).repeat((1, 2, 3))
    turned.rotate(37, (1, 2, 3), rotate_cell=True)
    turned.set_cell([[1, 0, 0], [3, -1, 0], [0, 2, 1]] @ turned.cell)  # skewed and left-handed
    rattled = bulk("Cu", cubic=True)
    rattled.rattle(0.05)
    rattled.set_constraint(FixAtoms([0, 1]))
    return {"turned.xyz": turned, "POSCAR": rattled, "a.traj": [molecule("H2"), bulk("Cu")]}


@pytest.mark.parametrize("name", [*forms_of_copper(), "a.cif"])
def test_any_cell_and_file_gives_the_same_crystal(name, copper, tmp_path):
    if name == "a.cif":
        (tmp_path / name).write_text(CIF + "Cu1 0 0 0 1.0\n")
    else:
        ase.io.write(tmp_path / name, forms_of_copper()[name])
    report = quick(tmp_path / name)
    assert report.lattice.cell == pytest.approx(copper.lattice.cell, abs=2e-4)
    assert report.elasticity.constants == pytest.approx(copper.elasticity.constants, abs=0.1)
    assert ("constraints were dropped" in as_text(report)) == (name == "POSCAR")
    assert ("has 2 frames" in as_text(report)) == (name == "a.traj")


def test_the_given_atoms_stay():
    atoms = forms_of_copper()["POSCAR"]
    before = atoms.copy()
    quick(atoms)
    assert atoms == before and atoms.constraints and atoms.calc is None


def test_layers_and_molecules_in_contact_are_a_crystal():
    sites = [(0, 0, 0.25), (0.3333, 0.6667, 0.25)]
    graphite = crystal("CC", sites, spacegroup=194, cellpar=[2.46, 2.46, 8.5, 90, 90, 120])
    assert prepared(graphite)[0].pbc.all() and prepared(bulk("Xe", "fcc", a=6.7))[0].pbc.all()


def test_a_dimer_has_its_closed_forms():
    atoms = Atoms("C2", [[0, 0, 0], [0.9, 0.9, 0.9]])
    report = quick(atoms, LennardJones(sigma=1.3, epsilon=2.0, rc=9))
    length = 1.3 * 2 ** (1 / 6)
    spring, mass = 72 * 2.0 / length**2 * units._e * 1e20, 12.011 / 2 * units._amu
    assert report.geometry.bonds["C–C"] == pytest.approx([length], abs=1e-4)
    expected = np.sqrt(spring / mass) / (2 * np.pi) / 1e12
    assert report.vibrations.frequencies == pytest.approx([expected], rel=0.003)


def test_a_molecule_across_the_faces_of_its_box(tmp_path):
    boxed = molecule("H2O", cell=[9, 10, 11], pbc=True)
    boxed.wrap()
    report, free = quick(boxed), molecule("H2O")
    free.calc = EMT()
    BFGS(free, logfile=None).run(fmax=1e-5)
    assert report.lattice is None and "periodic box" in report.notes[0] and not report.problems
    assert report.geometry.bonds == {"H–O": pytest.approx([free.get_distance(0, 1)] * 2, abs=1e-3)}
    assert report.geometry.angles["H–O–H"] == pytest.approx([free.get_angle(1, 0, 2)], abs=0.5)
    expected = ase_frequencies(free, tmp_path)[6:]
    assert report.vibrations.frequencies == pytest.approx(expected, abs=0.15)
    assert f"{report.vibrations.frequencies[-1] / 0.0299792458:.0f} cm⁻¹" in as_text(report)


def test_a_saddle_point_is_left_or_flagged(monkeypatch):
    chain, pairs = Atoms("C3", [[0, 0, 0], [1.4, 0, 0], [2.8, 0, 0]]), LennardJones(sigma=1.3)
    report = quick(chain, pairs)
    assert report.geometry.angles["C–C–C"] == pytest.approx([60] * 3, abs=0.1)
    assert not report.problems and report.geometry.changed == 1 and "pushed" in as_text(report)
    monkeypatch.setattr(relaxation, "MOST_PUSHES", 0)
    report = quick(chain, pairs)
    assert np.sign(report.vibrations.frequencies).tolist() == [-1, -1, 1, 1]
    assert "saddle point" in report.problems[0]


class Spoilt(EMT):
    """EMT, until `spoil(atoms, results)`."""

    def __init__(self, spoil):
        super().__init__()
        self.spoil = spoil

    def calculate(self, *arguments):
        super().calculate(*arguments)
        self.spoil(self.atoms, self.results)


def once_hot(**changes):
    def spoil(atoms, results):
        if atoms.has("momenta") and atoms.get_temperature() < 900:
            results |= {key: change(results[key]) for key, change in changes.items()}

    return Spoilt(spoil)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"forces": lambda x: x * np.nan}, "not finite"),
        ({"forces": lambda x: x * 1000}, "total energy changed"),
        ({"energy": lambda x: x - 100}, "below the relaxed structure"),
        ({"energy": lambda x: 1 // 0}, "by zero"),
    ],
)
def test_a_run_that_blows_up_says_so(changes, cause):
    report = quick(bulk("Cu"), once_hot(**changes), steps=50)
    (problem,) = report.problems
    assert "blew up" in problem and cause in problem and "BLEW UP" in as_text(report)
    assert 1 < len(report.run.energies) < 50 and np.abs(report.run.energies).max() < 0.01


def test_friction_is_seen_as_drift():
    rate = 0.0005 / units.fs  # the kinetic energy, half of the heat, decays at twice this

    def slow(atoms, results):
        results["forces"] = results["forces"] - rate * atoms.get_momenta()

    report = quick(bulk("Cu"), Spoilt(slow), steps=150)
    kinetic = report.run.temperatures.mean() * units.kB * 21 / 2 / 8
    assert report.run.drift == pytest.approx(-2 * 0.5 * kinetic, rel=0.1)
    assert report.problems == ["The hot run does not conserve energy."]


def test_a_molecule_that_falls_apart_says_so():
    dimer, weak = Atoms("Ar2", [[0, 0, 0], [3.8, 0, 0]]), LennardJones(sigma=3.4, epsilon=0.01)
    assert quick(dimer, weak, steps=500).problems == ["The hot run blew up: it fell apart."]


@pytest.mark.parametrize(("stress", "cause"), [(1, "collapsed"), (-1, "flew apart")])
def test_a_cell_with_no_minimum_says_so(stress, cause):
    pulled = Spoilt(lambda _, results: results.update(stress=stress * np.repeat([1.0, 0], 3)))
    report = quick(bulk("Cu"), pulled)
    assert f"did not converge: the cell {cause}" in report.problems[0]
    assert report.elasticity is report.vibrations is report.run is None
    assert "NOT CONVERGED" in as_text(report)


def test_a_relaxation_that_runs_out_of_steps_says_so(monkeypatch):
    monkeypatch.setattr(relaxation, "MOST_STEPS", 1)
    report = quick(molecule("H2O"))
    atoms = report.relaxation.atoms.copy()
    force = np.linalg.norm(EMT().get_forces(atoms), axis=1).max()
    assert f"did not converge: a force of {force:.2g} eV/Å is left" in report.problems[0]


def test_each_row_says_if_the_model_was_outside_its_data():
    class Bars:
        limit = 1.0

        def __call__(self, atoms):
            return np.full(len(atoms), 2.0 if atoms.get_kinetic_energy() else 0.5)

    report = quick(bulk("Cu"), error_bars=Bars())
    rows = {x[:17].strip(): x[19:27].strip() for x in as_text(report).splitlines()[3:12]}
    assert [name for name, x in rows.items() if x != "inside"] == ["hot run", "energy drift"]
    assert rows["hot run"] == "OUTSIDE" and report.problems[0].endswith("guessing, in: run.")


def test_error_bars_with_no_limit_do_not_stop_it():
    class Older:
        @property
        def limit(self):
            raise InputError("these error bars record no limit.")

    report = quick(molecule("N2"), error_bars=Older())
    assert report.is_outside("run") is None and "mlip-muon refresh" in as_text(report)


def refused():
    rattled = bulk("Cu").repeat(6)
    rattled.rattle(0.05)
    slab, wire = fcc111("Cu", (1, 1, 3), vacuum=5), nanotube(4, 0, vacuum=5)
    boxed = [Atoms(x, pbc=True) for x in (slab, wire, graphene(vacuum=4))]
    return [
        (Atoms(), "no atoms"),
        (Atoms("Cu", cell=[20] * 3, pbc=True), "lone atom"),
        (Atoms("H4", [[0, 0, 0], [0, 0, 1], [9, 0, 0], [9, 0, 1]]), "2 pieces"),
        (Atoms("Cu2", [[0, 0, 0], [0, 0, 2]], pbc=True), "no cell"),
        (Atoms("Cu2", [[0, 0, 0], [0, 0, np.nan]]), "NaN"),
        (bulk("Cu") + bulk("Cu"), "overlap"),
        (bulk("Cu", a=0.36), "too small"),
        *zip([slab, wire, *boxed], ["slab", "wire", "slab", "wire", "slab"], strict=True),
        (bulk("Cu").repeat(13), "2,197 atoms, over the limit"),
        (rattled, "216 atoms, over the limit"),
        (bulk("Si"), "No EMT-potential for Si"),
    ]


@pytest.mark.parametrize(("atoms", "cause"), refused(), ids=[x[1] for x in refused()])
def test_a_structure_that_cannot_be_checked_is_refused(atoms, cause):
    with pytest.raises(InputError, match=cause):
        quick(atoms)


def test_the_figure_shows_each_report(copper, bcc, tmp_path):
    hot = quick(bulk("Cu"), once_hot(forces=lambda x: x * np.nan), steps=50)
    figure = draw({"$teacher^$": copper, "student": hot, "other": bcc}, tmp_path / "a.png")
    constants, bands, energy, _ = figure.axes
    expected = [x for r in (copper, hot, bcc) for x in r.elasticity.independent.values()]
    assert [bar.get_height() for bar in constants.patches] == expected
    assert len(bands.lines) == 3 + 3 + 1 and "left out" in bands.get_title()
    assert energy.lines[1].get_ydata() == pytest.approx(1000 * hot.run.energies)
    assert "blew up" in figure.legends[0].get_texts()[1].get_text()
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def run(capsys, *words):
    status = main(["check", *map(str, words)])
    return status, "".join(capsys.readouterr())


def test_the_command_on_silicon(tmp_path, monkeypatch, capsys):
    """PBE gives 5.47 Å, and about 153 and 74 GPa."""
    monkeypatch.chdir(tmp_path)
    bulk("Si", cubic=True).write("diamond.cif")
    status, text = run(capsys, SILICON, "diamond.cif", *QUICK)
    found = [float(text.split(x)[1].split()[0].strip(",")) for x in ("a =", "C11 =", "C44 =")]
    assert found[0] == pytest.approx(5.47, abs=0.01)
    assert found[1:] == pytest.approx([153, 74], rel=0.15)
    assert status == 0 and text.count("inside") == 9 and (tmp_path / "check.png").exists()

    bulk("Si", "fcc", a=3.9).write("POSCAR")
    status, text = run(capsys, SILICON, "POSCAR", *QUICK, "--plot", "fcc.svg")
    assert status == 1 and "OUTSIDE" in text and "inside" not in text


def test_the_command_on_a_molecule_with_no_error_bars(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SILICON, "model.safetensors")
    molecule("Si2").write("dimer.xyz")
    _, text = run(capsys, "model.safetensors", "dimer.xyz", *QUICK)
    assert "Si2: a molecule" in text and "cm⁻¹" in text and "With no error bars" in text
    assert (tmp_path / "check.png").exists()


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (CIF + "Cu1 0 0 0 1\n", [], "has not seen Cu"),
        (CIF + "Si1 0 0 0 0.6\nGe1 0 0 0 0.4\n", [], "a.cif: a site has a partial occupancy"),
        (CIF + "Si1 0 0 0 0.9\n", [], "partial occupancy of 0.9"),
        ("", [], "ASE cannot read it"),
        ("no crystal\n", [], "a.cif"),
        (None, [], "is not a file"),
        (CIF + "Si1 0 0 0 1\n", ["--supercell", "50"], "over the limit"),
        (CIF + "Si1 0 0 0 1\n", ["--temperature", "0"], "temperature is 0"),
        (CIF + "Si1 0 0 0 1\n", ["--plot", "a.cif"], "no picture"),
    ],
    ids=lambda x: x if isinstance(x, str) and "\n" not in x else "",
)
def test_bad_input_is_one_message(content, flags, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        (tmp_path / "a.cif").write_text(content)
    status, text = run(capsys, SILICON, "a.cif", *flags)
    assert status == 2 and cause in text and text.count("\n") == 1
    assert not (tmp_path / "check.png").exists()
