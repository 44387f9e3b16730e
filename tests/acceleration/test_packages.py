"""Whole models, against their own code."""

import copy
from functools import partial
from unittest.mock import patch

import e3nn
import pytest
import torch
from torch import nn

from benchmarks.acceleration import models
from mlip_muon import accelerate
from mlip_muon.errors import InputError
from tests.acceleration.same import (
    assert_close,
    assert_same,
    kernel_calls,
    results,
    saved,
    structures,
)
from tests.conftest import ROOT
from tests.trainers.conftest import in_mace  # noqa: F401

SMALL = {"num_layers": 2, "l_max": 1, "num_features": 8, "parity": False}


@pytest.fixture(autouse=True)
def _e3nns_own_mode():
    """NequIP may leave e3nn set to scripting, and a SevenNet could then not be copied."""
    before = e3nn.get_optimization_defaults()["jit_mode"]
    e3nn.set_optimization_defaults(jit_mode="eager")
    yield
    e3nn.set_optimization_defaults(jit_mode=before)


@pytest.fixture(scope="module")
def nequip():
    return models.nequip("HCO", **SMALL)


def test_mace(in_mace):  # noqa: F811
    in_mace("python", ROOT / "tests/acceleration/in_mace.py")


def test_sevennet_0(capsys):
    from sevenn.calculator import SevenNetCalculator

    network = models.sevennet()
    fast = assert_same(network, 3e-4)
    assert "left" not in capsys.readouterr().err
    assert type(saved(fast)) is type(network.model)

    # An atom's virial needs the derivative by each edge of a pair.
    own = SevenNetCalculator("7net-0", device="cpu", compute_atomic_virial=True)
    crystal, found = structures()[0][0], []
    for _ in range(2):
        own.calculate(crystal)
        found.append([torch.tensor(own.results[x]) for x in ("stresses", "forces")])
        assert accelerate(own) is own
    assert_close(*found, 1e-4)
    assert kernel_calls(lambda: own.calculate(crystal))


def test_a_sevennet_with_both_parities_elements_own_maps_and_biases(capsys):
    from sevenn import _const, model_build, util

    config = _const.DEFAULT_E3_EQUIVARIANT_MODEL_CONFIG | util.chemical_species_preprocess([*"HCO"])
    config |= {"channel": 4, "lmax": 1, "is_parity": True, "num_convolution_layer": 3}
    config |= {"shift": 0.0, "scale": 1.0, "conv_denominator": 9.0, "train_denominator": True}
    model = model_build.build_E3_equivariant_model(config | {"use_bias_in_linear": True})
    assert_same(models.of_sevennet(model), 3e-4, structures()[:1])
    said = capsys.readouterr().err
    assert "convolutions 3" in said and "0_self_interaction_1.linear" in said and "biases" in said


def test_a_nequip_with_both_parities_in_float64(capsys):
    options = {"num_layers": 3, "l_max": 2, "num_features": [6, 4, 2], "parity": True}
    cutoffs = {"H": {"H": 3.0, "C": 4.0, "O": 4.0}, "C": 5.0, "O": 5.0}  # so some edges are one-way
    network = models.nequip("HCO", model_dtype="float64", per_edge_type_cutoff=cutoffs, **options)
    assert_same(network, 1e-10)
    assert "left" not in capsys.readouterr().err


def test_a_copy_stays_fast_and_follows_its_own_weights_and_tables(nequip):
    own, frames = copy.deepcopy(nequip.model), structures()[0]
    fast = copy.deepcopy(accelerate(accelerate(copy.deepcopy(own))))
    assert kernel_calls(lambda: results(nequip, fast, frames))
    # Other versions of e3nn have other signs in their tables.
    state = own.state_dict()
    changed = {
        k: x * -1.5 for k, x in state.items() if "_w3j_" in k or k.endswith("linear_2.weight")
    }
    for model in own, fast:
        model.load_state_dict(state | changed)
    assert_close(results(nequip, fast, frames), results(nequip, own, frames), 1e-4)


def test_hooks_and_other_devices_get_the_models_own_code(nequip):
    fast, seen = accelerate(copy.deepcopy(nequip.model)), []
    run = partial(results, nequip, fast, structures()[-1])
    layer = fast.model.func.layer0_convnet.conv.linear_2
    with layer.register_forward_hook(lambda *given: seen.append(given[-1])):
        assert not kernel_calls(run) and isinstance(seen[0], torch.Tensor)
    with patch.object(nn.Parameter, "is_cpu", False):
        assert not kernel_calls(run)
    assert kernel_calls(run)


def test_without_a_compiler_the_convolutions_stay_and_the_summary_says_why(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    network = models.nequip("HCO", **SMALL | {"num_features": 7})
    fast, frames = accelerate(copy.deepcopy(network.model)), structures()[0]
    assert "layer1_convnet.conv.tp_scatter.tp; no-such-compiler was not" in capsys.readouterr().err
    assert_close(results(network, fast, frames), results(network, network.model, frames), 1e-4)


def test_nequips_compiled_mode_and_torch_compile_run_the_kernels(nequip):
    frames, other = structures()[0], structures()[0][:2]
    expected = [results(nequip, nequip.model, x) for x in (frames, other)]
    traced = accelerate(models.nequip("HCO", compile_mode="compile", **SMALL).model)
    wrapped = torch.compile(accelerate(copy.deepcopy(nequip.model)).model.func, backend="eager")
    outer = copy.deepcopy(nequip.model)
    outer.model.func = wrapped
    with patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")):
        for model in traced, outer:
            for batch, right in zip((frames, other), expected, strict=True):
                assert_close(results(nequip, model, batch), right, 1e-4)
            assert kernel_calls(partial(results, nequip, model, frames))


def test_forces_of_is_fast_and_leaves_the_model_as_it_was(nequip):
    from mlip_muon.nequip import forces_of

    torch.set_default_dtype(torch.float64)
    classes, methanol = [*map(type, nequip.model.modules())], structures()[0][1]
    assert kernel_calls(lambda: forces_of(nequip.model)(methanol).square().sum().backward())
    assert [*map(type, nequip.model.modules())] == classes


def test_another_model_is_refused():
    with pytest.raises(InputError, match="this Linear holds no NequIP, MACE or SevenNet"):
        accelerate(nn.Linear(2, 2))


def test_the_ase_calculator_of_nequip_and_averaged_weights(nequip):
    from nequip.integrations.ase import NequIPCalculator
    from nequip.integrations.utils import basic_transforms

    torch.set_default_dtype(torch.float64)
    model, crystal = copy.deepcopy(nequip.model).eval(), structures()[0][0]
    transforms = basic_transforms(model.metadata, 5.0, [*"HCO"], {x: x for x in "HCO"})
    calculator = NequIPCalculator(model, "cpu", transforms=transforms)
    expected = calculator.get_forces(crystal)
    accelerate(calculator).reset()
    assert kernel_calls(lambda: calculator.get_forces(crystal))
    assert abs(calculator.get_forces(crystal) - expected).max() < 1e-5 * abs(expected).max()

    averaged = torch.optim.swa_utils.AveragedModel(model)
    for p in model.parameters():
        p.data *= 2
    assert_close(*(results(nequip, x, [crystal]) for x in (averaged, nequip.model)), 1e-4)
