"""The size of Auto's state, and how it is refreshed."""

from statistics import fmean, geometric_mean

import pytest
import torch
from torch import nn

from mlip_muon import Auto
from mlip_muon.optim.rules import eigenbasis
from mlip_muon.optim.rules.auto import kernel
from tests.optim.capture import captured_step, write_gradients
from tests.optim.reference import run, through_a_file, weights, zoo

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def square(side=24, dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Linear(side, side, bias=False).to(dtype)


def state_bytes(optimizer):
    return sum(x.nbytes for state in optimizer.state.values() for x in state.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_square_layers_state_beside_adamws(dtype):
    layer = square(64, dtype)
    for optimizer in (optimizers := [Auto(layer), torch.optim.AdamW(layer.parameters())]):
        run(layer, optimizer, [0])
    ours, adamws = map(state_bytes, optimizers)
    assert ours / adamws == pytest.approx(3, rel=0.01)
    assert "3.00 times AdamW's memory" in str(optimizers[0].plan)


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
    assert optimizer.state[model.radial.weight]["momentum_0"].dtype == torch.float32
    for name, expected in weights(exact).items():
        error = (weights(model)[name].cpu() - expected).norm()
        assert error < 0.05 * (expected - start[name]).norm(), name


@pytest.mark.parametrize("compile", [False, None])
def test_a_run_without_noise_converges_as_far_as_in_float64(compile):
    """No noise helps a slow mean past the rounding. One last loss varies twofold by chance."""

    def error(dtype, seed):
        layer, losses = square(dtype=dtype), []
        torch.manual_seed(seed)
        wanted = 0.1 * torch.randn(24, 24).to(dtype)
        inputs = (torch.randn(200, 24) * torch.logspace(0, -2, 24) @ torch.randn(24, 24)).to(dtype)
        optimizer = Auto(layer, compile=compile)
        for step in range(600):
            optimizer.param_groups[0]["lr"] = 1 - step / 600
            optimizer.zero_grad()
            (loss := (layer(inputs) - inputs @ wanted).square().mean()).backward()
            optimizer.step()
            losses.append(loss.item())
        return fmean(losses[-10:]) ** 0.5 / (inputs @ wanted).std().item()

    double, single = (
        geometric_mean(error(dtype, seed) for seed in range(16))
        for dtype in (torch.float64, torch.float32)
    )
    assert single < 1.2 * double < 0.03


def test_refreshes_grow_rarer_and_a_replay_follows():
    found = []
    for is_captured in False, True:
        layer = square(4, torch.float64).to(DEVICE)
        run(layer, optimizer := Auto(layer, compile=False), range(2))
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
        assert turned == [
            *range(3, 50),
            *range(50, 100, 5),
            *range(100, 400, 10),
            *range(400, 450, 20),
        ]
        found.append(weights(layer))
    torch.testing.assert_close(*found)
