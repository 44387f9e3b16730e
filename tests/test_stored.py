"""Files as released versions wrote them. They must open in every later release: never edit them.

`exported.pt` lacks only TorchScript's debug records, which hold the paths of the writer's machine.
"""

import shutil

import pytest
import torch

from mlip_muon import SOAP, Muon
from mlip_muon.calculator import PotentialCalculator
from mlip_muon.cli import main
from mlip_muon.nn import EdgeMLP
from mlip_muon.potential import load_potential
from tests.conftest import ROOT
from tests.optim.reference import assert_same, weights, zoo

STORED = ROOT / "tests/stored/1"


def load(name):
    return torch.load(STORED / name, weights_only=True)


@pytest.mark.parametrize(
    ("name", "cls", "options"),
    [("muon", Muon, {}), ("sgd", Muon, {"adam": {"rule": "sgd"}}), ("soap", SOAP, {})],
)
def test_an_optimizer_state_takes_the_same_next_step(name, cls, options):
    stored, model = load(f"{name}.pt"), zoo(torch.float64)
    optimizer = cls(model, **options)
    model.load_state_dict(stored["before"])
    optimizer.load_state_dict(stored["optimizer"])
    assert_same(optimizer.state_dict()["state"], stored["optimizer"]["state"])
    for key, p in model.named_parameters():
        p.grad = stored["grads"][key]
    optimizer.step()
    torch.testing.assert_close(weights(model), stored["after"])


@pytest.mark.parametrize("name", ["model.safetensors", "exported.pt"])
def test_a_model_predicts_the_same(name):
    import ase.io

    atoms, calculator = ase.io.read(STORED / "frames.xyz"), PotentialCalculator(STORED / name)
    for key, value in load("predictions.pt").items():
        found = torch.tensor(calculator.get_property(key, atoms), dtype=torch.float64)
        torch.testing.assert_close(found, value)


def test_a_checkpoint_resumes_to_the_same_model(tmp_path):
    for name in "checkpoint.pt", "config.yaml":
        shutil.copy(STORED / name, tmp_path)
    assert main(["train", str(STORED / "frames.xyz"), "--out", str(tmp_path), "--resume"]) == 0
    resumed, unbroken = (load_potential(x / "model.safetensors") for x in (tmp_path, STORED))
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=1e-5, rtol=0)


def test_weight_slices_load():
    assert load("slices.pt") == EdgeMLP([2, 3, 4]).weight_index_slices
