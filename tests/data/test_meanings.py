"""Files whose numbers parse, but do not mean what they seem to."""

import re

import ase.db
import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import molecule

from mlip_muon.data import ReadConfig
from mlip_muon.data.read import read_frames
from mlip_muon.data.summary import summarise
from mlip_muon.data.units import size_of
from mlip_muon.errors import InputError
from tests.data.test_read import FRAMES, assert_reads, vasprun
from tests.structures import labelled

# CODATA, in eV and Å.
HARTREE, BOHR, KCAL, GPA = 27.211386, 0.5291772, 0.0433641, 1 / 160.21766


def stored(energy=1, forces=1, stress=1, length=1, **info):
    """`FRAMES`, in units of these sizes."""
    frames = []
    for atoms in FRAMES:
        sizes = {"energy": energy, "forces": forces, "stress": stress}
        plain = Atoms(atoms.numbers, atoms.positions / length, cell=atoms.cell / length, pbc=True)
        plain.info = dict(info)
        frames.append(labelled(plain, **{k: atoms.calc.results[k] / x for k, x in sizes.items()}))
    return frames


def assert_means(source, **options):
    for frame, atoms in zip(read_frames(source, ReadConfig(**options)), FRAMES, strict=True):
        np.testing.assert_allclose(frame.atoms.positions, atoms.positions, atol=1e-5)
        for kind, value in atoms.calc.results.items():
            np.testing.assert_allclose(frame.labels[kind].value, value, atol=1e-5)


@pytest.fixture
def written(tmp_path):
    def write(frames, name="frames.xyz"):
        ase.io.write(tmp_path / name, frames)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("quantity", "size", "spellings"),
    [
        ("energy", HARTREE, "Hartree|HARTREES|Ha|Eh|E_h|a.u.|au"),
        ("energy", KCAL, "kcal/mol|kcal mol-1|kcal·mol⁻¹|kcal per mole|kcal_per_mol"),
        ("length", 1, "Angstrom|Ang|A|Å|\u212b|Ångström|angstroms"),
        ("forces", HARTREE / BOHR, "Hartree/Bohr|Eh/a0|Ha / a_0|a.u.|hartree*bohr**-1"),
        ("forces", KCAL, "kcal/mol/Ang|kcal/(mol*A)|(kcal/mol)/Å|kcal mol^-1 A^{-1}"),
        ("forces", KCAL / 41.84, "kJ/mol/nm"),
        ("stress", 1, "eV/A^3|eV/Å³|eV/Ang**3|eV/A3|[eV/A^3]"),
        ("stress", GPA / 10, "kbar|kB|kBar"),
        ("stress", None, "eV/A|furlong||eV/A^|GPa GPa"),
        ("energy", None, "kcal|eV/atom|Bohr|1"),
    ],
)
def test_units_as_people_spell_them(quantity, size, spellings):
    for spelling in spellings.split("|"):
        assert size_of(spelling, quantity) == (size and pytest.approx(size, rel=1e-6)), spelling


ATOMIC = {"energy": HARTREE, "forces": HARTREE / BOHR, "stress": HARTREE / BOHR**3, "length": BOHR}


@pytest.mark.parametrize(
    "declared",
    [
        {"energy": KCAL, "forces": KCAL, "stress": KCAL, "Energy_Units": "kcal/mol"},
        {"forces": HARTREE / BOHR, "force-unit": "Ha/Bohr", "stress": GPA, "units_stress": "GPa"},
        {**ATOMIC, "energy_unit": "Ha", "positions_unit": "bohr"},
        {**ATOMIC, "units": "a.u."},
        {**ATOMIC, "REF_energy_unit": "Eh", "distance_units": "a0"},
        {**ATOMIC, "units": "Hartree, Bohr"},
        {"stress": GPA, "units": {"energy": "eV", "stress": "GPa", "dipole": "Debye"}},
        {"stress": GPA, "units": "energy:eV stress:GPa"},
        {"units": "metal", "dipole_unit": "Debye", "unit_cell": "primitive", "formula_units": 2},
    ],
)
def test_declared_units_are_used(written, caplog, declared):
    assert_means(written(stored(**declared)))
    assert not caplog.text


def test_each_frame_has_its_own_units(written):
    assert_means(written([*FRAMES[:1], *stored(stress=GPA, stress_unit="GPa")[1:]]))


@pytest.mark.parametrize("name", ["a.db", "a.json"])
def test_a_databases_metadata_declares_units(written, name):
    path = written(stored(KCAL, HARTREE / BOHR, GPA, BOHR), name)
    units = {"energy": "kcal/mol", "forces": "Ha/Bohr", "stress": "GPa"}
    ase.db.connect(path).metadata = {"_distance_unit": "Bohr", "_property_unit_dict": units}
    assert_means(path)


def test_an_option_wins_and_converts_once(caplog):
    assert_means(stored(stress=GPA, stress_unit="GPa"), stress_unit="gpa")
    assert not caplog.text
    for wrong in "kbar", "furlong":
        assert_means(stored(stress=GPA, stress_unit=wrong), stress_unit="GPa")
        assert caplog.text.count(f"declares stress_unit={wrong}, but --stress-unit GPa") == 1


def test_a_programs_output_is_not_converted_again(tmp_path, caplog):
    (path := tmp_path / "vasprun.xml").write_text(vasprun(1))
    (frame,) = read_frames(path, ReadConfig(stress_unit="kbar", stress_sign="vasp"))
    assert frame.labels["stress"].value[0] == pytest.approx(-GPA) and "ASE converts" in caplog.text


def test_a_unit_changes_no_sign():
    assert_means(stored(stress=GPA / 10), stress_unit="kbar")
    assert_means(stored(stress=-GPA / 10), stress_unit="kbar", stress_sign="VASP")
    assert_means(stored(HARTREE, HARTREE / BOHR, HARTREE), energy_unit="Ha", forces_unit="Ha/Bohr")


@pytest.mark.parametrize(
    ("info", "words"),
    [
        ({"energy_unit": "eV/atom"}, "energy_unit=eV/atom.*--energy-unit"),
        ({"forces_unit": "GPa"}, "forces_unit=GPa.*--forces-unit"),
        ({"units": "lj"}, "units=lj"),
        ({"energy_unit": "eV", "units": "real"}, "both energy_unit=eV and units=kcal/mol"),
        ({"config_weight": -1}, "config_weight is -1"),
        ({"config_forces_weight": "high"}, "config_forces_weight is high"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(info, words):
    with pytest.raises(InputError, match=f"frame 1: .*{words}"):
        summarise(stored(**info), ReadConfig())


def test_weights_multiply_and_a_label_of_weight_zero_may_hold_anything(written):
    frames = stored(config_weight=2.0, config_forces_weight=1.5, config_energy_weight=0)
    frames[0].calc.results["energy"], frames[2].info["config_weight"] = np.nan, 0.0
    found = read_frames(written(frames), ReadConfig())
    weights = [{kind: x.weight for kind, x in frame.labels.items()} for frame in found]
    assert weights == [{"forces": 3, "stress": 2}] * 2 + [{}]


def test_heads_are_not_pooled(written, caplog):
    path = written([*stored(2, head="pbe"), *stored(head="007"), *stored(3)])
    path.write_text(path.read_text().replace('"007"', "007"))
    with pytest.raises(InputError, match=r"pbe \(3 frames\), 007 \(3 frames\), Default.*--head"):
        summarise(path, ReadConfig())
    assert_means(path, head="007")
    assert "6 frames" in caplog.text
    with pytest.raises(InputError, match="Did you mean pbe"):
        summarise(path, ReadConfig(head="pbe0"))


@pytest.mark.parametrize(
    ("name", "options"),
    [("gradient", {}), ("DFT_total_gradient", {}), ("ccsd_grad", {"forces_key": "ccsd_grad"})],
)
def test_a_gradient_is_minus_the_forces(written, name, options):
    frames = stored()
    for atoms in frames:
        atoms.arrays[name] = -atoms.calc.results.pop("forces")
    assert_reads(written(frames), **options)


def test_forces_belong_to_the_free_energy_of_their_own_calculation():
    def energy(atoms, **options):
        return next(read_frames(atoms, ReadConfig(**options))).labels["energy"].value

    smeared = labelled(FRAMES[0], energy=-1.0, free_energy=-1.5, forces=FRAMES[0].get_forces())
    assert energy(smeared) == -1.5 and energy(smeared, energy_key="energy") == -1.0
    assert energy(labelled(smeared, energy=-1.0, free_energy=-1.5)) == -1.0
    other = labelled(smeared, free_energy=-1.5)
    other.info["REF_energy"], other.arrays["REF_forces"] = -3.0, smeared.get_forces()
    assert energy(other) == -3.0


def test_what_is_passed_over_is_said_once(written, caplog):
    frames = stored()
    for atoms in frames:
        atoms.arrays["virials"] = np.ones((len(atoms), 9))
    assert_reads(written(frames))
    frames[0].pbc = False
    summarise(frames[0], ReadConfig())
    assert caplog.text.count("virials has a row") == 2
    assert "stress is dropped" in caplog.text


def in_nm():
    frames = [molecule("C6H6") for _ in range(3)]
    return [labelled(Atoms(x.numbers, x.positions / 10), energy=0.0) for x in frames]


@pytest.mark.parametrize(
    ("frames", "words"),
    [
        (stored(stress=-GPA / 10), "kbar.*--stress-unit"),
        (stored(stress=GPA), "GPa.*--stress-unit"),
        (stored(forces=KCAL), "kcal/mol"),
        (stored(length=BOHR), "Bohr"),
        (in_nm(), "nm"),
        ([*FRAMES, *(labelled(Atoms(x), energy=900.0) for x in ("Cu", "Au"))], "binding"),
        ([*FRAMES, *(labelled(Atoms(x), energy=-900.0) for x in ("Cu", "Au"))], "binding"),
        ([*FRAMES, labelled(Atoms("Cu"), energy=-900.0)], "binding"),
    ],
)
def test_labels_that_cannot_be_meant_draw_one_warning(frames, words, caplog):
    summarise(frames, ReadConfig())
    assert len(caplog.messages) == 1 and re.search(words, caplog.text)


def test_one_file_in_other_units_is_named_among_many(written, caplog):
    summarise([written(FRAMES * 20), written(stored(stress=GPA), "odd.xyz")], ReadConfig())
    assert "odd.xyz" in caplog.text


def test_real_data_draw_no_warning(shared, caplog):
    for folder in (x for x in (shared / "data").iterdir() if any(x.glob("*.xyz"))):
        summarise(sorted(folder.glob("*.xyz")), ReadConfig())
    assert not caplog.text


def test_a_folder_or_an_unknown_format_says_what_to_convert_to(tmp_path):
    np.savez(tmp_path / "md17.npz", E=[1.0])
    (tmp_path / "table.csv").write_text("energy,x,y,z\n1,0,0,0\n")
    for path in tmp_path, *tmp_path.iterdir():
        with pytest.raises(InputError, match=f"{path.name}.*extended XYZ"):
            summarise(path, ReadConfig())
