import json
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch._inductor
from ase import Atoms

from mlip_muon.calculator import PotentialCalculator
from mlip_muon.cli import main
from mlip_muon.data import make_graph
from mlip_muon.errors import InputError
from mlip_muon.potential import ModelConfig, Potential, export, save_potential
from mlip_muon.potential.limits import Limits
from tests.structures import emt_frames

WITHOUT_US = """
import json, sys, torch
sys.modules.update(mlip_muon=None, e3nn=None, ase=None)
if sys.argv[1].endswith(".pt"):
    files = {"mlip_muon.json": ""}
    model = torch.jit.load(sys.argv[1], _extra_files=files)
else:
    model = torch._inductor.aoti_load_package(sys.argv[1])
    files = model.get_metadata()
inputs = [29, 79], [[0, 1]], [[2.5, 0.0, 0.0]]
energy, forces, *_ = model(*map(torch.tensor, inputs), torch.ones(1, dtype=torch.float64))
print(json.dumps([json.loads(files["mlip_muon.json"]), energy.item(), forces.tolist()]))
"""


@pytest.fixture
def model():
    config = ModelConfig(cutoff=3.5, layers=2, width=4, radial_width=8, radial_depth=1)
    model = Potential(config, [29, 79], [-5e4, -7e4], neighbours=6.0)
    model.card["isolated"] = [29]
    model.limits = Limits(2, config.cutoff)
    model.limits.widen([make_graph(emt_frames(1)[0], config.cutoff)], model.numbers, model.radii)
    return model


def assert_agree(calculator, model):
    eager = PotentialCalculator(model)
    for atoms in Atoms("Cu"), Atoms("CuAu", [[0, 0, 0], [2, 0, 0]]), emt_frames(3)[2].repeat(3):
        for each in calculator, eager:
            each.get_forces(atoms)
        assert calculator.results.keys() == eager.results.keys()
        for key, value in eager.results.items():
            np.testing.assert_allclose(calculator.results[key], value, atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="Au has no neighbour"):
        calculator.get_potential_energy(Atoms("Au"))
    close = Atoms("CuAu", [[0, 0, 0], [1.45, 0, 0]])  # where the repulsion fades in
    np.testing.assert_allclose(calculator.get_forces(close), eager.get_forces(close), rtol=1e-4)


@pytest.mark.parametrize("suffix", [".pt", ".pt2"])
def test_an_exported_file_needs_torch_alone(model, tmp_path, suffix):
    path = tmp_path / f"model{suffix}"
    save_potential(model, tmp_path / "model.safetensors")
    assert main(["export", str(tmp_path / "model.safetensors"), str(path)]) == 0
    assert_agree(PotentialCalculator(path), model)
    with pytest.raises(InputError, match="fixed to float32"):
        PotentialCalculator(path, dtype="float64")

    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_US, path])
    header, energy, forces = json.loads(printed)
    assert (header["cutoff"], header["elements"], header["units"]["energy"]) == (
        3.5,
        [29, 79],
        "eV",
    )
    dimer = Atoms("CuAu", [[0, 0, 0], [2.5, 0, 0]], calculator=PotentialCalculator(model))
    assert energy == pytest.approx(dimer.get_potential_energy(), abs=1e-5)
    np.testing.assert_allclose(forces, dimer.get_forces(), rtol=1e-3, atol=1e-7)

    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(InputError, match="damaged"):
        PotentialCalculator(path)


def test_a_wrong_export_is_not_written(model, tmp_path, monkeypatch):
    write = export._write_script

    def corrupt(*arguments):
        write(*arguments)
        model.scale *= 2

    monkeypatch.setattr(export, "_write_script", corrupt)
    with pytest.raises(InputError, match="nothing was written"):
        export.export(model, tmp_path / "model.pt")
    assert not list(tmp_path.iterdir())


def test_the_compiled_calculator_equals_the_eager_one(model):
    torch._dynamo.utils.counters.clear()
    assert_agree(PotentialCalculator(model, compile=True), model)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_a_package_for_the_second_gpu_loads_there_and_on_no_other(monkeypatch, tmp_path):
    header = {"format": 1, "cutoff": 4.0, "elements": [1], "dtype": "float32", "device": "cuda:1"}

    def load(path, device_index=-1):
        metadata = {"mlip_muon.json": json.dumps(header)}
        return SimpleNamespace(get_metadata=lambda: metadata, index=device_index)

    monkeypatch.setattr(torch._inductor, "aoti_load_package", load)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    zipfile.ZipFile(path := tmp_path / "model.pt2", "w").close()
    for device in None, "cuda", "cuda:1":
        assert PotentialCalculator(path, device)._function.index == 1
    with pytest.raises(InputError, match="fixed to float32 on cuda:1"):
        PotentialCalculator(path, "cuda:0")
