import gzip
import json
import os
import re
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import ase.db
import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from ase.stress import voigt_6_to_full_3x3_stress

from mlip_muon.cli import main
from mlip_muon.data import ReadConfig, extxyz, text
from mlip_muon.data.read import read_frames
from mlip_muon.data.summary import summarise
from mlip_muon.errors import InputError
from tests.structures import emt_frames, labelled

FRAMES = emt_frames(3)


def numbers(values):
    return " ".join(f"{x:.10f}" for x in np.ravel(values))


def xyz(
    energy="energy", forces="forces", stress="stress", extra="", form=voigt_6_to_full_3x3_stress
):
    text = ""
    for atoms in FRAMES:
        tensor = form(atoms.get_stress()) * (-atoms.get_volume() if "vir" in stress.lower() else 1)
        text += f'{len(atoms)}\nLattice="{numbers(atoms.cell)}" {extra} '
        text += f"Properties=species:S:1:pos:R:3:{forces}:R:3 "
        text += f'{energy}={numbers(atoms.get_potential_energy())} {stress}="{numbers(tensor)}"\n'
        for atom, force in zip(atoms, atoms.get_forces(), strict=True):
            text += f"{atom.symbol} {numbers(atom.position)} {numbers(force)}\n"
    return text


def assert_reads(source, expected=FRAMES, **options):
    frames = list(read_frames(source, ReadConfig(**options)))
    assert len(frames) == len(expected)
    for frame, atoms in zip(frames, expected, strict=True):
        np.testing.assert_allclose(frame.atoms.positions, atoms.positions, atol=1e-7)
        np.testing.assert_allclose(frame.atoms.cell, atoms.cell, atol=1e-7)
        assert frame.labels.keys() == atoms.calc.results.keys()
        for kind, label in frame.labels.items():
            np.testing.assert_allclose(label.value, atoms.calc.results[kind], atol=1e-7)
    return {kind: label.key for kind, label in frames[0].labels.items()}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="frames.xyz"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "keys",
    [
        ("REF_energy", "REF_forces", "REF_stress"),
        ("dft_energy", "dft_force", "dft_virial"),
        ("TotEnergy", "force", "virial"),
        ("Energy", "FORCES", "Stress"),
        ("potential_energy", "forces", "stress"),
        ("free_energy", "forces", "REF_virials"),
    ],
)
@pytest.mark.parametrize("form", [voigt_6_to_full_3x3_stress, np.asarray])
def test_usual_names_and_forms(saved, keys, form):
    assert tuple(assert_reads(saved(xyz(*keys, form=form))).values()) == keys


@pytest.mark.parametrize(
    "extra",
    [
        "site=5'-end",
        "a=5' b=3'",
        'gap=2" note="it\'s energy=3"',
        "path=C:\\runs\\ face=[111",
        "config_type=",
        "note= tag=  REF_free_energy=-1.0",
        "by=Ångström",
    ],
)
def test_other_entries_hide_no_label(saved, extra):
    assert_reads(saved(xyz(extra=extra)))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("a.xyz", lambda t: "\ufeff" + t.replace("\n", "\r\n")),
        ("a.xyz", lambda t: re.sub(r"(?m)^(\d+)$", r"\n \n\1", t) + "\n\n"),
        ("a.xyz", lambda t: re.sub(r"(?m)^(\d+)$", "\ufeff\\1", t)),
        ("a.xyz", lambda t: t.rstrip()),
        ("a.xyz", lambda t: t.replace(" ", "\t")),
        ("a.xyz", lambda t: t.replace("Lattice", "lattice").replace("Properties", "properties")),
        ("a.xyz", lambda t: t.replace("species:S:1:pos:R", "Species:s:1:POS:r")),
        ("a.xyz", lambda t: t.replace('"', "'").replace("energy=", "energy = ")),
        ("a.xyz", lambda t: t.replace("Lattice", "by=Å Lattice").encode("cp1252")),
        ("mysql run@300K.txt", str),
        ("no_suffix", str),
        ("a.dat.gz", lambda t: gzip.compress(t.encode())),
    ],
)
def test_files_as_people_save_them(saved, name, change):
    assert_reads(saved(change(xyz()), name))


@pytest.mark.parametrize("name", ["a.traj", "a.db", "a?#%20.db", "a.extxyz", "a@1.traj"])
def test_formats_keep_the_forces_on_fixed_atoms(tmp_path, name):
    frames = [labelled(atoms, **atoms.calc.results) for atoms in FRAMES]
    for atoms in frames:
        atoms.set_constraint(FixAtoms([0]))
    assert_reads(frames)
    ase.io.write(tmp_path / name, frames)
    assert_reads([tmp_path / name, tmp_path / name], FRAMES * 2)


def test_labels_in_a_databases_own_fields(tmp_path):
    database = ase.db.connect(tmp_path / "a.db")
    for atoms in FRAMES:
        data = {"REF_forces": atoms.get_forces(), "REF_stress": atoms.get_stress()}
        database.write(atoms.copy(), REF_energy=atoms.get_potential_energy(), data=data)
    assert_reads(tmp_path / "a.db")


def write_database(path):
    with ase.db.connect(path, use_lock_file=False) as database:
        for atoms in FRAMES:
            database.write(atoms)
    for lock in path.parent.glob("*-lock"):
        lock.unlink()
    if path.stem == "logged":
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("PRAGMA journal_mode=WAL")
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


DATABASES = ["a.aselmdb", "a.db", "logged.db", "a.json"]


@pytest.mark.parametrize("name", DATABASES)
def test_reading_a_database_leaves_its_folder_as_it_was(tmp_path, name):
    path = write_database(tmp_path / name)
    before = contents(tmp_path)
    for _ in read_frames(path, ReadConfig()):
        assert contents(tmp_path).keys() == before.keys()
    assert_reads([path, path], FRAMES * 2)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", DATABASES)
def test_a_database_in_a_read_only_folder(name):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is closed to other users
        path, user = write_database(Path(folder, name)), os.geteuid()
        assert_reads(path)  # another user may be unable to import what it needs
        path.chmod(0o444)
        path.parent.chmod(0o555)
        os.seteuid(user or 65534)  # permissions do not bind root
        try:
            with pytest.raises(PermissionError):
                path.with_name("new").touch()
            assert_reads(path)
        finally:
            os.seteuid(user)


def test_rows_that_are_still_in_a_databases_log_are_read(tmp_path):
    path = write_database(tmp_path / "logged.db")
    with closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.execute("DELETE FROM systems WHERE id = 1")
        assert_reads(path, FRAMES[1:])


def test_another_programs_database_is_refused_and_gets_no_tables(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a.db")) as connection:
        connection.execute("CREATE TABLE molecules (name)")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"a\.db.*no database of ASE's"):
        summarise(tmp_path / "a.db", ReadConfig())
    assert contents(tmp_path) == before


def test_a_missing_back_end_is_named_by_its_extra(tmp_path, monkeypatch):
    path = write_database(tmp_path / "a.aselmdb")
    monkeypatch.setitem(sys.modules, "ase_db_backends.aselmdb", None)
    with pytest.raises(InputError, match=r'a\.aselmdb.*pip install "\.\[lmdb\]"'):
        summarise(path, ReadConfig())


@pytest.mark.parametrize(
    "form",
    [
        str,
        lambda x: str(x).replace(" ", ""),
        lambda x: f'"{x}"',
        lambda x: f" {x}".replace("[", "[ "),
    ],
)
def test_matrices_in_nested_brackets(saved, form):
    assert not np.allclose(FRAMES[0].cell, FRAMES[0].cell.T)  # so that rows are not columns

    def nested(match):
        return form(np.array(match[1].split(), float).reshape(3, 3).tolist())

    assert_reads(saved(re.sub('"(.*?)"', nested, xyz(extra="pbc=[T, T, T] ij=[[1, 2], [3, 4]]"))))


def vasprun(steps):
    structure = """<crystal>
<varray name="basis"><v>4 0 0</v><v>0 4 0</v><v>0 0 4</v></varray></crystal>
<varray name="positions"><v>0 0 0</v></varray></structure>"""
    energy = '<energy><i name="e_fr_energy">-1.5</i><i name="e_0_energy">-1.25</i></energy>'
    step = f"""<calculation>\n<scstep>{energy}</scstep><structure>{structure}
<varray name="forces"><v>0.5 0 0</v></varray>
<varray name="stress"><v>10 0 0</v><v>0 10 0</v><v>0 0 10</v></varray>{energy}</calculation>\n"""
    return f"""<?xml version="1.0"?>\n<modeling><kpoints>
<varray name="kpointlist"><v>0 0 0</v></varray>
<varray name="weights"><v>1</v></varray></kpoints>
<atominfo><array name="atoms"><set><rc><c>Cu</c><c>1</c></rc></set></array></atominfo>
<structure name="initialpos">{structure}\n{step * steps}</modeling>\n"""


def test_vasp_output_whole_and_cut(saved):
    atoms = Atoms("Cu", cell=[4, 4, 4], pbc=True)
    expected = labelled(atoms, energy=-1.5, forces=[[0.5, 0, 0]], stress=[-units.GPa] * 3 + [0] * 3)
    assert_reads(saved(vasprun(3), "vasprun.xml"), [expected] * 3)
    with pytest.raises(InputError, match="frame 3"):
        summarise(saved(vasprun(3)[:-200], "vasprun.xml"), ReadConfig())


@pytest.mark.parametrize(("unit", "factor"), [("hartree", 27.211386), ("kcal/mol", 0.0433641)])
def test_units(unit, factor):
    atoms = FRAMES[0]
    (frame,) = read_frames(atoms, ReadConfig(energy_unit=unit, length_unit="Bohr"))
    np.testing.assert_allclose(frame.atoms.positions, atoms.positions * 0.5291772, rtol=1e-6)
    for kind, power in ("energy", 0), ("forces", 1), ("stress", 3):
        expected = atoms.calc.results[kind] * factor / 0.5291772**power
        np.testing.assert_allclose(frame.labels[kind].value, expected, rtol=1e-5)


def test_a_key_settles_a_disagreement(saved):
    path = saved(xyz(energy="REF_energy", extra="energy=7"))
    with pytest.raises(InputError, match=r"energy and REF_energy disagree.*--energy-key"):
        assert_reads(path)
    assert_reads(path, energy_key="REF_energy")
    with pytest.raises(InputError, match="Did you mean REF_energy"):
        summarise(path, ReadConfig(energy_key="REF_enrgy"))
    assert_reads(saved(xyz(stress="pbe_vir")), virial_key="pbe_vir")


def test_an_unusual_name_draws_a_warning(saved, caplog):
    assert summarise(saved(xyz(energy="pbe_energy")), ReadConfig())["energy"]["frames"] == 0
    assert "pbe_energy" in caplog.text and "--energy-key" in caplog.text


def test_a_frame_without_periodicity_has_no_stress(saved):
    found = summarise(saved(xyz(extra='pbc="F F F"')), ReadConfig())
    assert found["stress"] == {"key": None, "frames": 0, "mean": None, "rms": None}


def in_last(pattern, replacement):
    start = xyz().rindex("\n7\n")
    return xyz()[:start] + re.sub(pattern, replacement, xyz()[start:], count=1)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (xyz()[:-4], "truncated"),
        (xyz()[:-20], "columns"),
        (xyz().rsplit("\n", 3)[0] + "\n", "after 5 of 7 atoms"),
        (in_last(r"energy=\S+", "energy=nan"), "energy holds NaN"),
        (in_last(r"energy=\S+", "energy=None"), "not a number"),
        (in_last(r"energy=\S+", "energy=T"), "not a number"),
        (in_last(r"energy=\S+", "energy=1,5"), "shape"),
        (in_last(r"energy=\S+", "energy="), "energy has no value"),
        (in_last("energy=", "note= 5 = energy="), "did not read it"),
        (in_last("energy=", "energy=1 energy="), "twice"),
        (in_last(r"\S+\nCu", "inf\nCu"), "forces holds NaN"),
        (in_last(r"\S+\nCu", "*****\nCu"), "ASE cannot read"),
        (in_last(r"(\nAu.*)\nCu.*", r"\1\1"), "atoms 1 and 2 overlap"),
        (in_last(r"Au \S+", "Au nan"), "positions"),
        (in_last('Lattice="[^"]*"', 'pbc="T T T"'), "no cell"),
        (in_last('Lattice="[^"]*"', 'Lattice="1e-4 0 0 0 1e-4 0 0 0 1e-4"'), "over the limit"),
        (in_last('Lattice="[^"]*"', "Lattice=[[9, 0], [0, 0, 9, 0], [0, 0, 9]]"), "Lattice"),
        (in_last(":forces:R:3", ""), "every column is declared"),
        (in_last(r"forces:R:3.*", "velocity:R:3"), "no labels"),
        (in_last("7", "7000000000"), "over the limit"),
        (in_last("7", "next:\n7"), "expected the number of atoms"),
    ],
    ids=lambda x: x if len(x) < 40 else "",
)
def test_refusals_name_the_file_and_frame(saved, content, words):
    with pytest.raises(InputError, match=f"frames.xyz, frame 3: .*{words}"):
        summarise(saved(content), ReadConfig())


@pytest.mark.parametrize("name", ["a.traj", "a.db", "a.aselmdb", "a.xyz.gz"])
def test_binary_files_that_are_cut_are_refused(tmp_path, saved, name):
    ase.io.write(tmp_path / name, FRAMES)
    content = (tmp_path / name).read_bytes()
    for size in 0, len(content) // 2, len(content) - 30:
        with pytest.raises(InputError, match=name):
            summarise(saved(content[:size], name), ReadConfig())


@pytest.mark.parametrize(
    ("name", "start", "repeated", "words"),
    [
        ("a.xyz.gz", "", "0", "a line over the limit"),
        ("a.xyz.gz", "2\n", "a", "a line over the limit"),
        ("a.xyz.gz", xyz(), "\n", "expected the number of atoms"),
        ("a.xyz.gz", "9999\n\n", "H " * 400 + "\n", "over the limit of 50,000"),
        ("OUTCAR.gz", " vasp\n", " ", "a line over the limit"),
    ],
    ids=range(5),
)
def test_a_compressed_file_is_not_unpacked_past_the_limits(
    saved, monkeypatch, name, start, repeated, words
):
    for module in text, extxyz:
        monkeypatch.setattr(module, "LONGEST_LINE", 1000)
    monkeypatch.setattr(extxyz, "LONGEST_FRAME", 50_000)
    packed = gzip.compress((start + repeated * (10**6 // len(repeated))).encode())
    with pytest.raises(InputError, match=words):  # and not of the end, which is cut off
        summarise(saved(packed[:-9], name), ReadConfig())


def gaussian(orientation="Input", middle="", charge=0):
    rule = " " + "-" * 69 + "\n"
    return f""" Charge =  {charge} Multiplicity = {1 + charge}
                          {orientation} orientation:
{rule} Center     Atomic      Atomic             Coordinates (Angstroms)
 Number     Number       Type             X           Y           Z
{rule}      1          1           0        0.000000    0.000000    0.000000
      2          1           0        0.000000    0.000000    0.700000
{rule} SCF Done:  E(RB3LYP) =  -1.1000000000     A.U. after    9 cycles
{middle}
 Center     Atomic                   Forces (Hartrees/Bohr)
 Number     Number              X              Y              Z
{rule}      1        1           0.000000000    0.000000000   -0.030000000
      2        1           0.000000000    0.000000000    0.030000000
{rule} 1\\1\\GINC-NODE\\Force\\@
 Normal termination of Gaussian 16
"""


ENTERING = " Entering Gaussian System, Link 0=g16\n"


def test_gaussian_jobs_that_ase_reads_right(saved):
    frequencies = " Link1:  Proceeding to internal job step number  2.\n" + gaussian()
    (frame,) = read_frames(saved(ENTERING + gaussian() + frequencies, "a.log"), ReadConfig())
    assert frame.labels["energy"].value == pytest.approx(-1.1 * 27.211386)
    files = [saved(ENTERING + gaussian(charge=k), f"{k}.log") for k in (0, 1)]
    with pytest.raises(InputError, match="H2 has charge 1 here"):
        summarise(files, ReadConfig())


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.log", ENTERING + gaussian() * 2, "linked"),
        ("a.log", ENTERING + gaussian("Standard"), "standard orientation"),
        ("a.log", ENTERING + gaussian(middle=" Total Energy, E(TD-HF/TD-DFT) = -0.7"), "excited"),
        ("OUTCAR", " POSITION     TOTAL-FORCE (eV/Angst) (ML)\n", "on-the-fly"),
        ("vasprun.xml", vasprun(1).replace("<kp", '<i name="ML_LMLFF"> T </i><kp', 1), "ML_LMLFF"),
    ],
    ids=range(5),
)
def test_outputs_that_ase_would_misread_are_refused(saved, name, content, words):
    with pytest.raises(InputError, match=f"{name}.*{words}"):
        summarise(saved(content, name), ReadConfig())


def test_a_shared_calculator_is_refused():
    frames, calculator = [atoms.copy() for atoms in FRAMES], EMT()
    for atoms in frames:
        atoms.calc = calculator
        atoms.get_forces()
    with pytest.raises(InputError, match=r"frame 1: .*another structure"):
        summarise(frames, ReadConfig())


@pytest.mark.parametrize("folder", ["inputs", "inputs/meanings"])
def test_the_reference_inputs(shared, capsys, folder):
    for name, expected in json.loads((shared / folder / "expected.json").read_text()).items():
        status = main(["inspect", str(shared / folder / name), "--json"])
        out, err = capsys.readouterr()
        outcome = "refuses" if status else "warns" if "warns" in expected else "reads"
        assert status in (0, 2) and outcome in expected, name
        if outcome != "reads":
            assert all(word in err for word in expected[outcome]), err
            continue
        for key, value in expected["reads"].items():
            found = json.loads(out)[key]
            found = found if key == "frames" else {k: found[k] for k in value}
            assert found == pytest.approx(value, abs=1e-6), name
