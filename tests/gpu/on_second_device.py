"""The product on an emulated device, against the CPU. `test_second_device.py` starts this."""

import copy
import json
import pickle
from dataclasses import replace

import pytest
import torch

from mlip_muon import Auto, ErrorBars, remember
from mlip_muon.calculator import PotentialCalculator
from mlip_muon.potential import ModelConfig, Potential, forces_of, load_potential
from mlip_muon.potential import device as choosing
from mlip_muon.sensitivity import error_bars, memory
from mlip_muon.training import TrainConfig, distributed, evaluate, train
from mlip_muon.training.loop import Trainer
from mlip_muon.training.metrics import compared
from mlip_muon.training.prepare import prepare
from tests.gpu.emulated import DEVICE, Emulation
from tests.structures import emt_frames

SMALL = ModelConfig(3.2, layers=2, l_max=1, width=4, radial_basis=4, radial_width=4, radial_depth=1)
CONFIG = TrainConfig(model=SMALL, epochs=2, dtype="float64", device="cuda")
FRAMES = emt_frames(6)


@pytest.fixture(scope="module", autouse=True)
def emulation():
    """The name "cuda" chooses the emulated device."""

    def choose(name):
        return DEVICE if name == "cuda" else choosing.choose_device(name)

    with pytest.MonkeyPatch.context() as patch, Emulation() as mode:
        patch.setattr(distributed, "choose_device", choose)
        patch.setattr("mlip_muon.calculator.choose_device", choose)
        # Each operator passes through Python, so what only repeats is cut short.
        patch.setattr(memory, "PROBES", 2)
        patch.setattr(memory, "HELD_OUT", 1)
        patch.setattr(error_bars, "DRAWS", 1)
        patch.setattr(error_bars, "STRAYS", 1)
        patch.setattr("mlip_muon.training.bars.PROBES", 2)
        patch.setattr("mlip_muon.training.run.plot_curve", lambda history, path: None)
        patch.setattr("mlip_muon.training.run.plot_parity", lambda x, path: [*map(compared, x)])
        yield mode


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-8, check_device=False)


def on_cpu(model):
    return {name: x.cpu() for name, x in model.state_dict().items()}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, train(FRAMES, folder, CONFIG)


def test_it_refuses_what_cuda_refuses(emulation):
    there, here, index = torch.ones(2, device=DEVICE), torch.ones(2), torch.tensor([1, 0])
    for fault in (
        lambda: there * (index >= 0),
        lambda: torch.stack([there[0], here[0]]),
        lambda: here[0].add_(there[0]),
        lambda: here[index.to(DEVICE)],
        lambda: there.index_select(0, index),
        lambda: torch.rand(2, device=DEVICE, generator=torch.Generator()),
        lambda: there.numpy(),
    ):
        with pytest.raises((RuntimeError, TypeError), match=r"emulated|numpy"):
            fault()
    emulation.reads.clear()
    there[1:].add_(here[0])
    found = there[index] * torch.tensor([3, 5], device=DEVICE)
    assert found.device == DEVICE and not emulation.reads
    assert found.tolist() == [6, 5] and found[0].item() == 6 and len(emulation.reads) == 2


def test_training(run, tmp_path):
    folder, model = run
    expected = train(FRAMES, tmp_path, replace(CONFIG, device="cpu", error_bars=False))
    assert {x.device for x in model.state_dict().values()} == {DEVICE}
    assert_close(on_cpu(model), on_cpu(expected))
    assert_close(on_cpu(load_potential(folder / "model.safetensors")), on_cpu(expected))
    assert_close(evaluate(model, FRAMES[:2]), evaluate(expected, FRAMES[:2]))


@pytest.mark.parametrize("optimizer", ["auto", "soap", "muon", "adamw"])
def test_a_training_step_reads_nothing_back(optimizer, emulation):
    config = replace(CONFIG, optimizer=optimizer)
    trainer, *_ = prepare(FRAMES, config, None, distributed.Team(DEVICE))
    trainer.step(trainer.indices[:2])
    before = on_cpu(trainer.model)
    emulation.reads.clear()
    trainer.step(trainer.indices[:2])
    assert emulation.reads == []
    assert not before["readout.weight"].equal(on_cpu(trainer.model)["readout.weight"])


def test_fine_tuning_with_keep_and_a_new_element_resumes(run, tmp_path, monkeypatch):
    frames = copy.deepcopy(FRAMES)
    for atoms in frames[::2]:
        atoms.numbers[0] = atoms.calc.atoms.numbers[0] = 47
    config = replace(CONFIG, init=str(run[0] / "model.safetensors"), keep=True, error_bars=False)
    expected = train(frames, tmp_path / "cpu", replace(config, device="cpu"))

    def epoch(self, whole=Trainer.epoch):
        if self.position.epoch:
            raise KeyboardInterrupt
        return whole(self)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "epoch", epoch)
        train(frames, tmp_path / "gpu", config)
    model = train(frames, tmp_path / "gpu", config, resume=True)
    assert model.elements == (29, 47, 79) and model.shifts.device == DEVICE
    assert_close(on_cpu(model), on_cpu(expected))
    found, wanted = (
        json.loads((tmp_path / x / "history.jsonl").read_text().splitlines()[-1])["drift"]
        for x in ("gpu", "cpu")
    )
    assert found == pytest.approx(wanted, rel=1e-4) and found > 0


def test_keep_in_a_users_own_loop(tmp_path):
    found, start = [], Potential(SMALL, [29, 79]).double()
    for device in DEVICE, "cpu":
        model = copy.deepcopy(start).to(device)
        forces = forces_of(model)
        remember(model, forces, FRAMES[:3]).save(tmp_path / "keep")
        keep = memory.Memory.load(tmp_path / "keep", model, forces)
        optimizer = Auto(model, keep=keep)
        for atoms in FRAMES[3:]:
            optimizer.zero_grad()
            forces(atoms).square().sum().backward()
            optimizer.step()
        found.append((on_cpu(model), keep.drift()))
    assert_close(*found)
    assert found[0][1] > 0


def test_the_calculator_and_its_error_bars(run):
    path, atoms = run[0] / "model.safetensors", FRAMES[1]
    ours, cpus = (PotentialCalculator(path, x, error_limit="auto") for x in ("cuda", "cpu"))
    assert ours.device == DEVICE
    for calculator in ours, cpus:
        calculator.calculate(atoms)
    assert_close(ours.results, cpus.results)
    assert_close(ours.get_error_bars(atoms), cpus.get_error_bars(atoms))
    assert_close(pickle.loads(pickle.dumps(ours)).get_forces(FRAMES[0]), cpus.get_forces(FRAMES[0]))


def test_the_error_bars_of_a_users_model():
    found, start = [], Potential(SMALL, [29, 79]).double()
    for device in DEVICE, "cpu":
        model = copy.deepcopy(start).to(device)
        bars = ErrorBars(model, forces_of(model), FRAMES[:2], probes=2)
        assert_close(on_cpu(model), on_cpu(start))
        found.append((bars.calibrate(FRAMES[1:])(FRAMES[0]), bars.select(FRAMES[:3], 2)))
    assert_close(*found)
