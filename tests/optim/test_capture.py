"""A captured step. These run in a CUDA graph where there is a GPU, and in a stand-in elsewhere."""

import pytest
import torch
from torch.optim import lr_scheduler

from mlip_muon import SOAP, Auto
from mlip_muon.optim import _torch
from tests.optim.capture import Tape, captured_step, write_gradients
from tests.optim.reference import Count, run, through_a_file, weights, zoo

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("rate", [float, lambda x: torch.tensor(x, device=DEVICE)])
def test_replays_follow_rate_momentum_and_decay_and_refresh(make, rate):
    models = [zoo(torch.float64).to(DEVICE) for _ in range(2)]
    captured, eager = optimizers = [
        make(x, lr=rate(0.1), weight_decay=0.0, compile=False) for x in models
    ]
    schedulers = [lr_scheduler.ExponentialLR(x, 0.9) for x in optimizers]
    for model, optimizer, scheduler in zip(models, optimizers, schedulers, strict=True):
        run(model, optimizer, [0])
        scheduler.step()
    replay = captured_step(captured)
    eager.step()
    for seed in range(1, 24):
        for model, optimizer, scheduler in zip(models, optimizers, schedulers, strict=True):
            scheduler.step()
            optimizer.param_groups[0]["momentum"] = 0.3 + 0.01 * seed
            for group in optimizer.param_groups:
                group["weight_decay"] = 0.01 * seed
            write_gradients(model, seed)
        replay()
        eager.step()
    torch.testing.assert_close(*map(weights, models), atol=1e-6, rtol=0)

    before = weights(models[0])
    models[0].dense.weight.grad.fill_(torch.nan)
    replay()
    torch.testing.assert_close(weights(models[0]), before, atol=0, rtol=0)
    assert captured.skipped_steps == 1


@pytest.mark.skipif(DEVICE == "cuda", reason="a real replay shows no operator")
def test_a_replay_refreshes_only_when_that_is_due_and_an_older_torch_gets_the_same_bits():
    found = []
    for has_conditions, expected in (True, [5, 10]), (False, [*range(5, 12)]):
        model = zoo(torch.float64)
        run(model, optimizer := Auto(model, compile=False), range(4))
        for group in optimizer.param_groups:  # past the first steps, which all refresh
            group["steps"] = 54
        optimizer.step(skip=True)
        replay, refreshed = captured_step(optimizer, has_conditions), []
        for step in range(5, 12):
            write_gradients(model, step)
            with Count() as count:
                replay()
            refreshed += [step] * any("_qr" in name for name in count.names)
        assert refreshed == expected
        found.append(weights(model))
    torch.testing.assert_close(*found, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("cuda", "allocator", "expected"),
    [
        ("12.4", "native", True),
        ("12.10", "native", True),
        ("13.0", "native", True),
        ("12.1", "native", False),
        ("11.8", "native", False),
        (None, "native", False),  # ROCm
        ("12.8", "cudaMallocAsync", False),
    ],
)
def test_conditional_nodes_are_used_only_where_they_work(cuda, allocator, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Tape)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: allocator)
    assert _torch.has_conditional_nodes() == expected


def test_replays_follow_a_loaded_state(make):
    model, other = (zoo(torch.float64).to(DEVICE) for _ in range(2))
    captured, eager = make(model, compile=False), make(other, lr=0.05, compile=False)
    run(model, captured, [9])
    replay = captured_step(captured)
    run(other, eager, range(5))
    model.load_state_dict(other.state_dict())
    captured.load_state_dict(through_a_file(eager.state_dict()))
    for seed in range(5, 12):
        for each, step in (model, replay), (other, eager.step):
            write_gradients(each, seed)
            step()
    torch.testing.assert_close(weights(model), weights(other), atol=1e-6, rtol=0)


def test_what_a_replay_cannot_follow_is_refused():
    model = zoo().to(DEVICE)
    optimizer = SOAP(model)
    run(model, optimizer, [0])
    captured_step(optimizer)
    edits = (0, "power", 0.5), (1, "betas", (0.5, 0.5)), (0, "lr", torch.tensor(0.1))
    for index, key, value in edits:
        with pytest.raises(RuntimeError, match=f"cannot follow {key} of group {index}"):
            optimizer.param_groups[index][key] = value
    with pytest.raises(RuntimeError, match="cannot follow this state"):
        optimizer.load_state_dict(SOAP(model, power=0.5).state_dict())
    with pytest.raises(RuntimeError, match="cycle_momentum=False"):
        lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    assert optimizer.param_groups[0]["power"] == 0.65
    optimizer.step()
    optimizer.param_groups[0]["power"] = 0.5


def test_a_first_step_is_not_captured():
    with pytest.raises(RuntimeError, match="must take a step"):
        captured_step(SOAP(zoo().to(DEVICE)))
