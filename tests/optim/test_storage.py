"""Auto's state in 16 bits, and how often it is refreshed."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from mlip_muon import Auto
from mlip_muon.optim.rules import eigenbasis
from mlip_muon.optim.rules.auto import kernel
from tests.optim.capture import captured_step, write_gradients
from tests.optim.reference import assert_same, run, snapshot, through_a_file, weights, zoo
from tests.optim.trajectories import auto

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
paths = pytest.mark.parametrize("compile", [False, True])


def square(side=24, dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Linear(side, side, bias=False).to(dtype)


def state_bytes(optimizer):
    return sum(x.nbytes for state in optimizer.state.values() for x in state.values())


@pytest.mark.parametrize(("dtype", "ratio"), [(torch.float32, 1.5), (torch.float64, 3)])
def test_a_square_layers_state_beside_adamws(dtype, ratio):
    layer = square(64, dtype)
    for optimizer in (optimizers := [Auto(layer), torch.optim.AdamW(layer.parameters())]):
        run(layer, optimizer, [0])
    ours, adamws = map(state_bytes, optimizers)
    assert ours / adamws == pytest.approx(ratio, rel=0.01)
    assert f"{ratio:.2f} times AdamW's memory" in str(optimizers[0].plan)


@pytest.mark.parametrize("path", ["plain", "compiled", "graph", "Cholesky"])
def test_it_takes_the_steps_of_float64_once_gradients_have_fixed_the_bases(path, monkeypatch):
    """Most of the difference is from nearly equal eigenvalues that change places."""
    exact, model = zoo(torch.float64), zoo().to(DEVICE)
    run(exact, reference := Auto(exact), range(60))
    saved, start = through_a_file(reference.state_dict()), weights(exact)
    model.load_state_dict(exact.state_dict())
    run(exact, reference, range(60, 72))
    monkeypatch.setattr(kernel, "DEVICES", () if path == "graph" else kernel.DEVICES)
    monkeypatch.setattr(eigenbasis, "HOUSEHOLDER", () if path == "Cholesky" else ("cpu",))
    optimizer = Auto(model, compile=path in ("compiled", "graph"))
    optimizer.load_state_dict(saved)
    run(model, optimizer, range(60, 72))
    assert optimizer.state[model.radial.weight]["momentum_0"].dtype == torch.bfloat16
    for name, expected in weights(exact).items():
        error = (weights(model)[name].cpu() - expected).norm()
        assert error < 0.05 * (expected - start[name]).norm(), name


def test_the_kernel_rounds_as_torch_does():
    """After one step the statistics have been rounded once, from values that differ by 1e-7."""
    states = []
    for compile in False, True:
        optimizer = Auto(layer := square(37), compile=compile)
        optimizer.param_groups[0]["calls"] = 6  # no refresh
        layer.weight.grad = torch.randn(37, 37) * torch.logspace(0, -12, 37)
        optimizer.step()
        states.append(optimizer.state[layer.weight])
    for key in "momentum_0", "second_0", "left_covariance_0", "right_covariance_0":
        assert states[0][key].dtype == torch.bfloat16
        assert (states[0][key] != states[1][key]).float().mean() < 0.005


def test_the_kernel_keeps_every_small_float16_of_a_basis():
    """Equal eigenvalues turn nothing, so a refresh only widens and narrows."""
    run(layer := square(37), optimizer := Auto(layer, compile=True), [0])
    state = optimizer.state[layer.weight]
    small = (torch.randn(37, 37) * torch.logspace(-8, -4, 37)).triu(1)
    basis = (torch.eye(37) + small - small.T).half()
    state["left_basis_0"].copy_(basis)
    state["left_covariance_0"].copy_(torch.eye(37))
    layer.weight.grad.zero_()
    optimizer.step()
    found = state["left_basis_0"][0]
    assert_same(found * found.diagonal(), basis)


@paths
def test_a_run_without_noise_converges_as_far_as_at_full_width(compile):
    """No noise helps a slow mean past the rounding."""
    errors = []
    for recipe in 3, 4:
        layer, wanted = square(), 0.1 * torch.randn(24, 24)
        inputs = torch.randn(200, 24) * torch.logspace(0, -2, 24) @ torch.randn(24, 24)
        optimizer = auto(layer, compile, recipe=recipe)
        for step in range(600):
            optimizer.param_groups[0].update(lr=1 - step / 600, weight_decay=0.0)
            optimizer.zero_grad()
            (loss := (layer(inputs) - inputs @ wanted).square().mean()).backward()
            optimizer.step()
        errors.append(loss.item() ** 0.5 / (inputs @ wanted).std().item())
    assert errors[1] < 1.2 * errors[0] < 0.03


@paths
def test_it_resumes_bit_for_bit(compile):
    model, other = zoo(), zoo()
    optimizer, resumed = Auto(model, compile=compile), Auto(other, compile=compile)
    run(model, optimizer, range(4))
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    for pair in (model, optimizer), (other, resumed):
        run(*pair, range(4, 12))
    assert_same(snapshot(other, resumed), snapshot(model, optimizer))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_of_an_older_recipe_is_not_rounded(tmp_path):
    model, other = zoo(), zoo()
    older, today = auto(model, recipe=3), auto(other)
    run(model, older, range(4))
    dcp.save(get_optimizer_state_dict(model, older), checkpoint_id=tmp_path)
    dcp.load(state := get_optimizer_state_dict(other, today), checkpoint_id=tmp_path)
    set_optimizer_state_dict(other, today, state)
    other.load_state_dict(model.state_dict())
    for pair in (model, older), (other, today):
        run(*pair, range(4, 8))
    assert_same(snapshot(other, today), snapshot(model, older))


def test_refreshes_grow_rarer_and_a_replay_follows():
    found = []
    for is_captured in False, True:
        layer = square(4, torch.float64).to(DEVICE)
        run(layer, optimizer := Auto(layer), range(2))
        if is_captured:
            step = captured_step(optimizer)
        else:
            (step := optimizer.step)()
        basis, turned = optimizer.state[layer.weight]["left_basis_0"], []
        for count in range(3, 450):
            write_gradients(layer, count)
            before = basis.clone()
            step()
            turned += [count] * (not torch.equal(basis, before))
        assert turned == [3, 4, *range(5, 100, 5), *range(100, 400, 10), *range(400, 450, 20)]
        found.append(weights(layer))
    torch.testing.assert_close(*found)
