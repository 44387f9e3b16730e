"""Labels that no potential can fit are refused, and a few wrong ones spoil nothing."""

import re
from dataclasses import replace

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms

from mlip_muon.cli import main
from mlip_muon.data import Dataset, statistics
from mlip_muon.data.statistics import robust_fit
from mlip_muon.errors import InputError
from mlip_muon.training import evaluate, train
from mlip_muon.training.distributed import Team
from mlip_muon.training.prepare import prepare
from tests.structures import emt_frames, labelled, molecule_frames
from tests.training.test_run import CONFIG

CRYSTALS, MOLECULES = emt_frames(36), molecule_frames(30)
HARTREE, BOHR, KCAL = 27.211386, 0.5291772, 0.0433641
CYCLE = np.eye(3)[[1, 2, 0]]


def changed(frames, energy=1, forces=1, stress=1, zero=0, length=1, **info):
    """With these factors, a matrix for the forces if need be, and `zero` in eV/atom."""
    found = []
    for atoms in frames:
        factors = {"energy": energy, "forces": forces, "stress": stress}
        labels = {k: np.dot(x, factors[k]) for k, x in atoms.calc.results.items()}
        labels["energy"] += zero * len(atoms)
        cell, positions = atoms.cell * length, atoms.positions * length
        plain = Atoms(atoms.numbers, positions, cell=cell, pbc=atoms.pbc, info=info)
        found.append(labelled(plain, **labels))
    return found


def accepted(data, **options):
    """The data set that a run would train on."""
    return prepare(data, replace(CONFIG, **options), None, Team(torch.device("cpu")))[0].dataset


@pytest.mark.parametrize(
    ("frames", "fault", "words", "way_out"),
    [
        (CRYSTALS, {"forces": -1}, "wrong sign", {"forces_sign": "gradient"}),
        (MOLECULES, {"forces": -1}, "wrong sign", {"forces_sign": "gradient"}),
        (CRYSTALS, {"stress": -1}, "--stress-sign", {"stress_sign": "vasp"}),
        (CRYSTALS, {"stress": 160.21766}, "--stress-unit", {"stress_unit": "GPa"}),
        (MOLECULES, {"energy": 1 / KCAL, "forces": 1 / KCAL}, "kcal", {"energy_unit": "kcal/mol"}),
        (MOLECULES, {"energy": 1 / HARTREE, "forces": 1 / HARTREE}, "Ry", {"energy_unit": "Ha"}),
        (MOLECULES, {"forces": BOHR}, "units do not match", {"forces_unit": "eV/Bohr"}),
        (
            MOLECULES,
            {"length": 1 / BOHR},
            "--length-unit",
            {"length_unit": "Bohr", "forces_unit": "eV/A"},
        ),
    ],
)
def test_a_refusal_and_its_way_out(frames, fault, words, way_out):
    wrong = changed(frames, **fault)
    with pytest.raises(InputError, match=words):
        accepted(wrong)
    found, right = accepted(wrong, **way_out), accepted(frames)
    np.testing.assert_allclose(found.forces(0), right.forces(0), rtol=1e-5, atol=1e-6)
    for kind in "energy", "stress":
        np.testing.assert_allclose(found.records[kind], right.records[kind], rtol=1e-5)


@pytest.mark.parametrize(("frames", "words"), [(CRYSTALS, "other axes"), (MOLECULES, "torque")])
def test_forces_in_other_axes(frames, words):
    wrong = changed(frames, forces=CYCLE)
    with pytest.raises(InputError, match=f"{words}.*--forces-weight 0.*--trust-labels"):
        accepted(wrong)
    for way_out in {"forces_weight": 0}, {"trust_labels": True}:
        assert len(accepted(wrong, **way_out)) == len(frames)


def test_naming_the_usual_unit_counts():
    stiff = changed(MOLECULES, 1 / KCAL, 1 / KCAL)
    for data, options in (stiff, {"energy_unit": "eV"}), (changed(stiff, energy_unit="eV"), {}):
        np.testing.assert_allclose(accepted(data, **options).forces(0), stiff[0].get_forces(), 1e-6)


@pytest.mark.parametrize("key", ["pbe_forces", "F", "column5"])
def test_forces_under_an_unknown_key(key):
    frames = [labelled(x, energy=x.get_potential_energy()) for x in CRYSTALS[:4]]
    for atoms, given in zip(frames, CRYSTALS, strict=False):
        atoms.arrays[key] = given.get_forces()
    with pytest.raises(InputError, match=f"frame 2. To use {key}, give --forces-key"):
        accepted([CRYSTALS[5], *frames])
    assert accepted(frames, forces_key=key).weights[:, 1].all()
    assert not accepted(frames, forces_weight=0).weights[:, 1].any()


@pytest.mark.parametrize("frames", [CRYSTALS, MOLECULES])
@pytest.mark.parametrize("zero", [0.2, -500])
def test_two_zeros_of_energy(tmp_path, frames, zero):
    files, others = [tmp_path / "a.xyz", tmp_path / "b.xyz"], changed(frames[-12:], zero=zero)
    for path, its in zip(files, [frames[:-12], others], strict=True):
        ase.io.write(path, its)
    for data, options in (files, {}), (files[0], {"validation": files[1:]}):
        with pytest.raises(InputError, match=r"b\.xyz lie \S+ eV/atom .*two zeros") as caught:
            accepted(data, **options)
        assert float(re.search(r"lie (\S+)", str(caught.value))[1]) == pytest.approx(abs(zero), 0.1)
    ase.io.write(files[1], changed(others, config_energy_weight=0))
    assert len(accepted(files)) == len(frames)


def test_two_zeros_in_one_file():
    with pytest.raises(InputError, match=r"such as frame 21, lie .* above .*two zeros"):
        accepted(MOLECULES[:20] + changed(MOLECULES[20:], zero=0.5))


@pytest.mark.parametrize(("key", "option"), [("total_charge", "charge"), ("multiplicity", "spin")])
def test_one_formula_has_one_state(key, option):
    first, second = (changed(MOLECULES[k::3], zero=k, **{key: k}) for k in (1, 2))
    with pytest.raises(InputError, match=f"frame 11: CH4O has {option} 2.*--{option} 1"):
        accepted(first + second)
    energies = accepted(first + second, **{option: 2}).records["energy"]
    assert energies.tolist() == [x.get_potential_energy() for x in second]
    assert len(accepted(first + changed(CRYSTALS[:3], **{key: 2}))) == 13  # a formula tells these


def lone(symbol, energy, **info):
    return labelled(Atoms(symbol, info=info), energy=energy)


def test_isolated_atoms_are_neutral_and_have_one_energy():
    frames = [*CRYSTALS[:4], lone("Cu", 3.5), lone("Au", 3.8, spin=2)]
    dataset = accepted([*frames, lone("Cu", 11.0, charge=1)], spin=1)
    assert statistics(dataset).shifts == [3.5, 3.8]
    given = {"Cu": 3.5, "Au": 3.8}
    for wrong, words in ([*frames, lone("Cu", 4.9)], "two"), ([*CRYSTALS, lone("Cu", -99.0)], "bi"):
        with pytest.raises(InputError, match=f"{words}.*--isolated-atoms"):
            accepted(wrong)
        accepted(wrong, isolated_atoms=given)


@pytest.mark.parametrize("seed", range(5))
def test_the_robust_fit_is_least_squares_of_the_sound_frames(seed):
    rng = np.random.default_rng(seed)
    design = rng.dirichlet(np.ones(3), 60)
    target = design @ rng.normal(0, 1000, 3) + rng.normal(0, 0.02, 60)
    np.testing.assert_array_equal(robust_fit(design, target), np.linalg.lstsq(design, target)[0])
    target[:6] += 10 ** rng.uniform(0, 3, 6)
    sound = np.linalg.lstsq(design[6:], target[6:])[0]
    np.testing.assert_allclose(robust_fit(design, target), sound, atol=1e-9, rtol=0)


def test_wrong_labels_shift_nothing_and_are_named(tmp_path, caplog):
    frames = changed(CRYSTALS, zero=-700)
    truth = changed(frames)
    frames[7].calc.results["energy"] = 0.0
    frames[11].calc.results["energy"] -= 20
    frames[20].calc.results["forces"] *= 100
    assert statistics(Dataset(frames, 3.5)).scale < 2
    model = train(frames, tmp_path, replace(CONFIG, epochs=8))
    assert evaluate(model, truth)["energy_per_atom_mae"] < 0.02
    assert sorted(re.findall(r"frame (\d+): its (\w+)", caplog.text)) == [
        ("12", "energy"),
        ("21", "forces"),
        ("8", "energy"),
    ]


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("two_zeros_a.xyz two_zeros_b.xyz", r"frames of \S+two_zeros_b.xyz lie"),
        ("charges.xyz", "--charge 0"),
        ("flipped_forces.xyz", "wrong sign.*--forces-sign gradient"),
        ("gaussian_rotated.log", "orientation"),
        ("gaussian_linked.log", "linked"),
        ("OUTCAR_on_the_fly", "on-the-fly"),
    ],
)
def test_the_reference_contradictions_are_refused(shared, tmp_path, capsys, names, words):
    files = [str(shared / "inputs/contradictions" / name) for name in names.split()]
    assert main(["train", *files, "--out", str(tmp_path / "run")]) == 2
    assert re.search(words, capsys.readouterr().err) and not (tmp_path / "run").exists()


def test_the_reference_contradictions_that_have_a_right_reading(shared):
    folder = shared / "inputs/contradictions"
    assert statistics(accepted(folder / "lone_ions.xyz")).shifts == [-13.6, -2041.0]
    for name in "potential_energy.xyz", "empty_value.xyz":
        dataset = Dataset(folder / name, 3.0)
        assert dataset.records["energy"] == [-228.5] and dataset.structure(0).pbc.all()


@pytest.mark.parametrize(("name", "every"), [("alloy/train.xyz", 80), ("crystals/test.xyz", 4)])
def test_the_sign_of_real_forces_that_a_pair_potential_hardly_fits(shared, name, every):
    frames = ase.io.read(shared / "data" / name, f"::{every}")
    accepted(frames)
    with pytest.raises(InputError, match="wrong sign"):
        accepted(changed(frames, forces=-1))
