"""Files as released versions wrote them. They must open in every later release: never edit them.

`exported.pt` lacks only TorchScript's debug records, which hold the paths of the writer's machine.
"""

import shutil

import ase.io
import pytest
import torch
from safetensors.torch import load_file

from mlip_muon import SOAP, Muon
from mlip_muon.calculator import PotentialCalculator
from mlip_muon.cli import main
from mlip_muon.nn import EdgeMLP
from mlip_muon.potential import Potential, load_potential, save_potential
from tests.conftest import ROOT
from tests.optim.reference import assert_same, weights, zoo

FIRST = ROOT / "tests/stored/1"


@pytest.fixture(params=["1", "2", "3"])
def folder(request):
    return FIRST.with_name(request.param)


def load(path):
    return torch.load(path, weights_only=True)


def assert_predicts_as_stored(model, folder):
    atoms, calculator = ase.io.read(FIRST / "frames.xyz"), PotentialCalculator(model)
    for key, value in load(folder / "predictions.pt").items():
        found = torch.tensor(calculator.get_property(key, atoms), dtype=torch.float64)
        torch.testing.assert_close(found, value)


@pytest.mark.parametrize(
    ("name", "cls", "options"),
    [("muon", Muon, {}), ("sgd", Muon, {"adam": {"rule": "sgd"}}), ("soap", SOAP, {})],
)
def test_an_optimizer_state_takes_the_same_next_step(folder, name, cls, options):
    stored, model = load(folder / f"{name}.pt"), zoo(torch.float64)
    optimizer = cls(model, **options)
    model.load_state_dict(stored["before"])
    optimizer.load_state_dict(stored["optimizer"])
    assert_same(optimizer.state_dict()["state"], stored["optimizer"]["state"])
    for key, p in model.named_parameters():
        p.grad = stored["grads"][key]
    optimizer.step()
    torch.testing.assert_close(weights(model), stored["after"])


def test_a_model_predicts_the_same_and_so_does_a_new_copy(folder, tmp_path):
    save_potential(load_potential(folder / "model.safetensors"), tmp_path / "model.safetensors")
    for place in folder, tmp_path:
        assert_predicts_as_stored(place / "model.safetensors", folder)


def test_an_exported_model_predicts_the_same():
    assert_predicts_as_stored(FIRST / "exported.pt", FIRST)


def test_a_bare_state_dict_keeps_its_meaning_and_a_part_of_one_changes_none(folder):
    stored, state = (
        load_potential(folder / "model.safetensors"),
        load_file(folder / "model.safetensors"),
    )
    model = torch.nn.ModuleList([Potential(stored.config, stored.elements).double()])
    model.load_state_dict({f"0.{name}": x for name, x in state.items()})
    model[0].load_state_dict({"readout.weight": state["readout.weight"]}, strict=False)
    assert_predicts_as_stored(model[0], folder)


def test_a_checkpoint_resumes_to_the_same_model(folder, tmp_path):
    for name in "checkpoint.pt", "config.yaml":
        shutil.copy(folder / name, tmp_path)
    assert main(["train", str(FIRST / "frames.xyz"), "--out", str(tmp_path), "--resume"]) == 0
    resumed, unbroken = (load_potential(x / "model.safetensors") for x in (tmp_path, folder))
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=1e-5, rtol=0)


def test_a_checkpoint_refuses_an_option_that_it_did_not_run_with(folder, tmp_path, capsys):
    for name in "checkpoint.pt", "config.yaml":
        shutil.copy(folder / name, tmp_path)
    words = ["train", str(FIRST / "frames.xyz"), "--out", str(tmp_path), "--resume"]
    assert main([*words, "--soap-power", "0.5"]) == 2
    assert "soap_power was None and is 0.5" in capsys.readouterr().err


def test_weight_slices_load():
    assert load(FIRST / "slices.pt") == EdgeMLP([2, 3, 4]).weight_index_slices
