"""Several processes, each with a share of the state, against one that has it all."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from mlip_muon import Auto
from mlip_muon.nn import IrrepsLinear
from mlip_muon.nn.linear import ElementLinear
from mlip_muon.optim import Block, Layout, register_layout
from tests.conftest import ROOT

MIDDLE, LAST, SKIPPED = 7, 13, 3


class Network(nn.Module):
    """Its sizes do not divide among two or three, and its wide layer is cut into tiles."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(5, 7)
        self.linear = IrrepsLinear("3x0e+4x0e", "11x0e+2x0e", biases=True)
        self.skip = ElementLinear([13], 5, [9])
        self.wide = nn.Linear(9, 161)
        self.readout = nn.Linear(161, 1)
        self.double()

    def forward(self, elements, x):
        x = self.linear(x + self.embedding(elements)).tanh()
        (x,) = self.skip([x[:, None]], torch.eye(5).double()[elements])
        return self.readout(self.wide(x).tanh())


class Gapped(nn.Module):
    """One matrix of 150 × 5 in two tiles, which lacks its lower right corner."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(-1, 2, 510, dtype=torch.float64))


PIECES = Block.dense(150, 3), Block.dense(30, 2, 450)._replace(corner=(0, 3))
register_layout(Gapped, lambda module: {"weight": Layout("gapped", PIECES)})


def assert_sizes_are_those_of_the_change(model, optimizer):
    def whole():
        return getattr(model.weight, "full_tensor", model.weight.clone)().detach()

    assert optimizer.update_sizes()["weight"] == 0
    for step in range(3):
        before, model.weight.grad = whole(), (model.weight.detach() * (90 + step)).sin()
        optimizer.step()
        expected = ((whole() - before).norm() / whole().norm())[None]
        for _ in range(2):  # asking changes nothing
            torch.testing.assert_close(optimizer.update_sizes()["weight"], expected)
    return whole()


def test_update_sizes_add_up_tiles_and_pass_over_gaps():
    assert_sizes_are_those_of_the_change(model := Gapped(), Auto(model))


def build(model, **options):
    return Auto(model, weight_decay=0.1, **options)


def train(model, optimizer, steps, may_skip=True):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        elements = torch.randint(4 + step % 2, [400], generator=generator)
        x = torch.randn(400, 7, generator=generator, dtype=torch.float64)
        optimizer.zero_grad()
        (model(elements, x).flatten() - x.sum(1).sin()).square().mean().backward()
        optimizer.step(skip=may_skip and step == SKIPPED)


def state_size(optimizer):
    return sum(x.numel() for state in optimizer.state.values() for x in state.values())


def state_keys(saved):
    return {(p, key, x.shape) for p, state in saved["state"].items() for key, x in state.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two processes save in the middle, and three go on."""
    path = tmp_path_factory.mktemp("shared")
    for processes, first in (2, 0), (3, MIDDLE):
        words = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        words += [f"--nproc-per-node={processes}", ROOT / "tests/optim/shared_steps.py"]
        done = subprocess.run(
            [*words, path, str(first)],
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-6000:]
    return path


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


def test_processes_share_the_state_and_take_the_steps_of_one(folder):
    for kind, collectives in ("ddp", 2), ("fsdp", 3):
        model = Network()
        optimizer = build(model)
        for first, last, processes in (0, MIDDLE, 2), (MIDDLE, LAST, 3):
            train(model, optimizer, range(first, last))
            for rank in range(processes):
                found = torch.load(folder / f"{kind}-{first}-{rank}.pt", weights_only=True)
                assert_close(found["weights"], model.state_dict())
                assert_close(found["sizes"], optimizer.update_sizes())
                assert found["state"] <= 0.6 * state_size(optimizer)
                assert (found["skipped"], found["collectives"]) == (1, collectives)

        with pytest.raises(ValueError, match=r"torch\.distributed\.checkpoint|needs"):
            optimizer.load_state_dict(found["share"])
        alone = Network()
        resumed = build(alone)
        state = dict(zip(("model", "optimizer"), get_state_dict(alone, resumed), strict=True))
        dcp.load(state, checkpoint_id=folder / kind, no_dist=True)
        set_state_dict(
            alone, resumed, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        train(alone, resumed, range(MIDDLE, LAST))
        assert_close(alone.state_dict(), model.state_dict())


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_consolidated_state_resumes_on_one_process(folder, kind):
    model, alone = Network(), Network()
    optimizer, resumed = build(model), build(alone)
    train(model, optimizer, range(LAST))
    other, found = (torch.load(folder / f"{kind}-0-{k}.pt", weights_only=True) for k in (0, 1))
    assert state_keys(found["whole"]) == state_keys(optimizer.state_dict())
    with pytest.raises(ValueError, match=r"share.*consolidate_state_dict"):
        resumed.load_state_dict(other["whole"])
    alone.load_state_dict(found["weights"])
    resumed.load_state_dict(found["whole"])
    train(alone, resumed, range(MIDDLE, LAST))
    assert_close(alone.state_dict(), model.state_dict())


def test_the_world_may_be_one_process_but_not_several_that_have_not_met(monkeypatch):
    model = Network()
    optimizer = build(model, process_group="world")
    train(model, optimizer, [0])
    optimizer.consolidate_state_dict()
    build(model).load_state_dict(optimizer.state_dict())
    with pytest.raises(TypeError, match='"world"'):
        build(model, process_group=True)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="init_process_group"):
        build(model, process_group="world")
