"""Distilling EMT, on a simulated clock."""

import json
import shutil
import sys
from dataclasses import replace
from itertools import islice

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones

from mlip_muon.calculator import PotentialCalculator
from mlip_muon.distillation import DistillConfig, Report, distill, load_teacher, reference
from mlip_muon.distillation.comparison import radial_distribution
from mlip_muon.distillation.directory import Directory
from mlip_muon.distillation.dynamics import Walker, explore
from mlip_muon.distillation.frames import enlarged, is_alloy, is_bulk
from mlip_muon.distillation.report import EDGES
from mlip_muon.errors import InputError
from mlip_muon.training.loop import Trainer
from tests.clock import simulate
from tests.conftest import ROOT
from tests.distillation.teachers import assert_teaches
from tests.structures import emt_frames, labelled
from tests.training.test_active import command

COPPER = bulk("Cu", a=3.6)
CONFIG = DistillConfig(temperature=600, minutes=2, size="small", device="cpu")
SLOW = {"step": (0.1, 0.1), "student": 0.04, "teacher": 0.12}
STORED = ROOT / "tests/stored/7/model.safetensors"


def labels(run):
    return ase.io.read(run / "labels.xyz", ":")


def test_a_student_learns_emt_through_kills_and_loses_no_label(tmp_path, monkeypatch):
    simulate(monkeypatch, **SLOW)
    add, step = Directory.add_label, Trainer.step

    def torn(directory, frame):
        add(directory, frame)
        if frame.info["round"] == 2 and len(labels(tmp_path)) % 2:
            with directory.labels.open("r+b") as file:
                file.truncate(directory.labels.stat().st_size - 5)  # in the last number
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Directory, "add_label", torn)
        distill(COPPER, EMT(), tmp_path, CONFIG)
    whole = (tmp_path / "labels.xyz").read_bytes().rpartition(b"\n48\n")[0]
    with pytest.raises(InputError, match="Give --resume"):
        distill(COPPER, EMT(), tmp_path, CONFIG)
    with pytest.raises(InputError, match="temperature was 600 and is 700; the structures"):
        distill(bulk("Ni"), EMT(), tmp_path, replace(CONFIG, temperature=700), resume=True)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "step", lambda x, b: 1 / (1 - x.position.epoch) and step(x, b))
        distill(COPPER, EMT(), tmp_path, CONFIG, resume=True)
    report = distill(COPPER, EMT(), tmp_path, CONFIG, resume=True)

    assert (tmp_path / "labels.xyz").read_bytes().startswith(whole)
    queued = [x for path in sorted(tmp_path.glob("*/frames.xyz")) for x in ase.io.read(path, ":")]
    assert labels(tmp_path) == queued
    for frame in labels(tmp_path)[::5]:
        np.testing.assert_allclose(frame.get_forces(), EMT().get_forces(frame), atol=1e-6)
    assert "uncertain" in {x.info["config_type"] for x in queued}

    student, last = PotentialCalculator(tmp_path / "model.safetensors"), labels(tmp_path)[-1].info
    fresh = [x for x in labels(tmp_path) if x.info == last | {"config_type": "600 K after that"}]
    error = np.sqrt(np.mean([(student.get_forces(x) - x.get_forces()) ** 2 for x in fresh]))
    assert report.errors["600 K after that"]["forces"] == pytest.approx(error, rel=1e-3)
    assert not (tmp_path / f"round-{last['round']}/model.safetensors").exists()  # none trained
    assert report.relative_error < 0.1 and not report.problems
    assert student.get_error_bars(fresh[0]).shape == (48,)
    assert report.as_text() in (tmp_path / "report.txt").read_text(encoding="utf-8")
    assert (tmp_path / "report.png").exists()


def test_data_put_the_student_on_their_scale_and_a_poor_one_fails(tmp_path, monkeypatch, capsys):
    simulate(monkeypatch, (0.3, 0.3), 0.2, 0.05)
    frames = [
        labelled(x, energy=x.get_potential_energy() - 50 * len(x), forces=x.get_forces())
        for x in emt_frames(4)
    ]
    ase.io.write(data := tmp_path / "my dft.xyz", frames)
    words = "distill", "--data", data, "--out", (run := tmp_path / "run")
    more = ["--minutes", "1", "--size", "small", "--tolerance", "0.001", "--teacher"]
    status, out = command(capsys, *words, *more, STORED)
    assert status == 1 and "not good enough" in out and "teacher, fine-tuned" in out
    for model in (
        PotentialCalculator(run / "model.safetensors"),
        load_teacher(run / "teacher.safetensors"),
    ):
        assert model.get_potential_energy(frames[0]) / 4 == pytest.approx(-50, abs=0.5)
    count = len(labels(run))
    assert command(capsys, *words, "--resume")[0] == 1 and len(labels(run)) == count


def test_stored_files_of_format_1_open(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/stored/distilled", tmp_path, dirs_exist_ok=True)
    progress = Directory(tmp_path).inspect(resume=True)
    assert progress["options"].pop("teacher") == "mlip-muon:model.safetensors"
    assert DistillConfig(**progress["options"]).temperature == 600
    monkeypatch.chdir(STORED.parent)
    tuned, atoms = load_teacher(tmp_path / "teacher.safetensors"), emt_frames(1)[0]
    expected = PotentialCalculator(STORED).get_potential_energy(atoms) + 3 * 1.5
    assert tuned.get_potential_energy(atoms) == pytest.approx(expected)
    (tmp_path / "progress.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="newer release"):
        Directory(tmp_path).inspect(resume=True)


@pytest.mark.parametrize(
    "name", ["sevennet:7net-0", "chgnet:0.3.0", str(STORED)], ids=lambda x: x[:6].strip("/")
)
def test_a_teacher_labels_and_can_be_fine_tuned(name, tmp_path):
    assert_teaches(name, emt_frames(1), tmp_path / "teacher.safetensors")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--teacher", "7net-0"], "sevennet:7net-0"),
        (["--teacher", "mace:medium"], "pip install mace-torch"),
        (["--teacher", "chgnet:nothing"], "cannot load the teacher 'nothing'"),
        (["--teacher", "gone.safetensors"], "is not a file"),
        (["--teacher", STORED], "does not know Ni"),
        (["--teacher", STORED, "--temperature", "-5"], "temperature is -5"),
        ([], "no teacher"),
    ],
)
def test_a_mistake_is_one_message_and_writes_nothing(tmp_path, capsys, monkeypatch, words, message):
    monkeypatch.setitem(sys.modules, "mace", None)
    ase.io.write(start := tmp_path / "start.cif", bulk("Ni"))
    status, out = command(capsys, "distill", start, "--out", tmp_path / "run", *words)
    assert status == 2 and message in out and not (tmp_path / "run").exists()


def test_a_calculator_that_cannot_label_is_found_before_the_work(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"the teacher: .* not finite"):
        distill(COPPER, LennardJones(epsilon=np.nan, rc=4), tmp_path / "run")
    with pytest.raises(InputError, match=r"the teacher: .*Si"):
        distill(bulk("Si"), EMT(), tmp_path / "run")
    with pytest.raises(InputError, match="no two atoms"):
        distill(Atoms("Cu"), EMT(), tmp_path / "run")
    with pytest.raises(InputError, match="the data have no Ni"):
        distill(bulk("Ni"), EMT(), tmp_path / "run", data=emt_frames(3))
    simulate(monkeypatch, teacher=30)
    with pytest.raises(InputError, match="30 s for a frame"):
        distill(COPPER, EMT(), tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_only_what_is_endless_is_repeated_and_only_a_bulk_cell_is_free():
    slab, boxed = (
        fcc111("Cu", (1, 1, 3), vacuum=8, periodic=True),
        molecule("CH4", vacuum=6, pbc=True),
    )
    assert len(enlarged(slab)) >= 48 and enlarged(slab).cell[2, 2] == slab.cell[2, 2]
    assert enlarged(boxed) == boxed and enlarged(molecule("CH4")) == molecule("CH4")
    assert [is_bulk(x) for x in (COPPER, slab, boxed)] == [True, False, False]
    assert is_alloy(emt_frames(1)[0]) and not is_alloy(bulk("NaCl", "rocksalt", a=5.6))


def test_the_dynamics_hold_the_temperature_at_zero_pressure():
    walker = Walker(bulk("Cu", a=3.45, cubic=True).repeat(2), EMT(), np.random.default_rng(0), True)
    found = []
    for _, _ in zip(range(40), walker.run(600), strict=False):
        pressure = -walker.atoms.get_stress(include_ideal_gas=True)[:3].mean() / units.GPa
        found.append([walker.atoms.get_temperature(), pressure])
    temperature, pressure = np.mean(found[15:], 0)
    assert temperature == pytest.approx(600, rel=0.15) and abs(pressure) < 1.5  # it began at 20


def test_swapping_a_light_and_a_heavy_atom_heats_nothing():
    start = enlarged(bulk("Pt", a=3.9, cubic=True), 16)
    start.symbols[::2] = "Al"
    walker = Walker(start, EMT(), np.random.default_rng(0), False)
    for _ in islice(walker.run(2000), 12):
        walker.swap()
    assert (walker.atoms.numbers != start.numbers).any()
    assert walker.atoms.get_temperature() < 4000


def test_a_collapse_is_recorded_and_fails_the_student():
    attracting = LennardJones(sigma=0.3, epsilon=3e4, rc=4)
    start = Atoms("Cu2", [[0, 0, 0], [1.3, 0, 0]])
    collapses = explore([start], attracting, 300, 0, np.random.default_rng(0)).collapses
    errors = {name: {"forces": 0.01, "own": 1.0} for name in ("90 K", "300 K", "300 K after that")}
    assert "collapsed at 90 K" in Report(300, 0.1, errors, collapses, 1).problems[0]
    assert not Report(300, 0.1, errors, {}, 1).problems


def test_the_radial_distribution_counts_a_crystals_neighbours():
    shells = radial_distribution([COPPER]) * 4 / 3 * np.pi * np.diff(EDGES**3) / COPPER.get_volume()
    assert shells[shells > 0][:3] == pytest.approx([12, 6, 24])


def test_fine_tuning_on_a_cold_crystal_spares_what_the_teacher_knows(monkeypatch):
    cold, others = COPPER.repeat(2), emt_frames(4)
    cold.rattle(0.01)
    cold = labelled(cold, energy=EMT().get_potential_energy(cold), forces=EMT().get_forces(cold))

    def drift():
        teacher = load_teacher(STORED, "cpu")
        before = [teacher.get_forces(x) for x in others]
        reference.fit_offsets(teacher, [cold])
        reference.fine_tune(teacher, [cold] * 4, 1e6, 0)
        return abs(
            np.concatenate([teacher.get_forces(x) for x in others]) - np.vstack(before)
        ).mean()

    kept = drift()
    monkeypatch.setattr(reference, "remember", lambda *_, **__: None)
    assert 0 < kept < 0.7 * drift()
