"""The contenders. The peers compute in float32, and none decays the weights."""

import importlib.util
import math
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import nn

import mlip_muon
from benchmarks import peers
from mlip_muon.optim.rules.auto.recipe import AutoOptions
from mlip_muon.optim.rules.muon import MuonOptions
from mlip_muon.optim.rules.soap import SOAPOptions, SOAPRule


def adamw(model: nn.Module, lr: float, momentum: float = 0.9) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr, (momentum, 0.99), weight_decay=0, fused=True)


def nequip_muon(model: nn.Module, lr: float, momentum: float = 0.95) -> torch.optim.Optimizer:
    """NequIP's own routing on its network. It knows no other, so there it is given our blocks."""
    # From its file, since the package needs a newer e3nn than MACE allows.
    root = Path(importlib.util.find_spec("nequip").submodule_search_locations[0])
    spec = importlib.util.spec_from_file_location("nequip_muon", root / "train/muon.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    matrices, rest = {"lr": lr, "momentum": momentum}, {"lr": 0.3 * lr}
    if any("conv.linear" in name for name, _ in model.named_parameters()):
        from nequip.model import MuonParamGroups

        return peers.in_float32(module.MuonWithAuxAdam(MuonParamGroups(model, matrices, rest)))
    plan = mlip_muon.make_plan(model)
    entries = [entry for entry in plan if entry.blocks]
    matrices["params"] = [model.get_parameter(entry.name) for entry in entries]
    matrices["e3nn_reshaping"] = {
        k: [((b.offset, b.offset + math.prod(b.shape), None), b.shape[1:]) for b in entry.blocks]
        for k, entry in enumerate(entries)
        if len(entry.shape) == 1
    }
    rest["params"] = [model.get_parameter(entry.name) for entry in plan if not entry.blocks]
    groups = [matrices | {"use_muon": True}, rest | {"use_muon": False}]
    return peers.in_float32(module.MuonWithAuxAdam(groups))


def _eigh(matrix: torch.Tensor) -> list[torch.Tensor]:
    """heavyball's first basis. In float32 it fails to converge on an embedding of 89 elements."""
    return [x.to(matrix.dtype) for x in torch.linalg.eigh(matrix.double())]


def heavyball_soap(model: nn.Module, lr: float, momentum: float = 0.9) -> torch.optim.Optimizer:
    """It cannot see blocks, so it is given a 2-D view of each."""
    import heavyball

    views = []
    for entry in mlip_muon.make_plan(model):
        p = model.get_parameter(entry.name)
        cuts = [(b.offset, b.shape[1:]) for b in entry.blocks if p.ndim == 1] or [(0, p.shape)]
        views += [(p, slice(at, at + math.prod(shape)), shape) for at, shape in cuts]
    params = [nn.Parameter(p.detach().view(-1)[where].view(shape)) for p, where, shape in views]
    optimizer = heavyball.SOAP(params, lr=lr, betas=(momentum, 0.95), weight_decay=0.0)
    step = patch("heavyball.utils.no_compile_eigh", _eigh)(peers.uncompiled(optimizer).step)

    def step_on_views(_: Any, closure: Any = None) -> Any:
        loss = closure() if closure else None
        for param, (p, where, shape) in zip(params, views, strict=True):
            grad = torch.zeros_like(p) if p.grad is None else p.grad
            param.grad = grad.reshape(-1)[where].view(shape).clone()
        model.zero_grad()
        step()
        return loss

    optimizer.step = step_on_views.__get__(optimizer)  # schedulers expect a method
    return optimizer


class Peer(NamedTuple):
    make: Any
    first_guess: float  # of the rate, for weights of size 1
    momenta: tuple[float | None, ...]  # rising; None is its own


PEERS = {
    "adamw": Peer(adamw, 0.04, (0.5, 0.8, None, 0.97, 0.99, 0.997)),
    "nequip-muon": Peer(nequip_muon, 0.08, (0.5, 0.8, 0.9, None, 0.98, 0.99, 0.997)),
    "heavyball-soap": Peer(heavyball_soap, 0.08, (0.5, 0.8, None, 0.95, 0.98, 0.99, 0.997)),
}


class _UnclippedRule(SOAPRule):
    spike = math.inf


class UnclippedSOAP(mlip_muon.SOAP):
    """Without the guard against spikes, as the published method is."""

    rule = _UnclippedRule


RIVALS = (*PEERS, "soap-unclipped", "soap")  # of Auto


class Ours(NamedTuple):
    make: Any
    lr: float  # its default, for weights of size 1


OURS = {
    "auto": Ours(mlip_muon.Auto, AutoOptions.lr),
    "soap": Ours(mlip_muon.SOAP, SOAPOptions.lr),
    "soap-unclipped": Ours(UnclippedSOAP, SOAPOptions.lr),
    "muon": Ours(partial(mlip_muon.Muon, precision="float32"), MuonOptions.lr),
    "muon-bfloat16": Ours(partial(mlip_muon.Muon, precision="bfloat16"), MuonOptions.lr),
}


def build(
    model: nn.Module,
    name: str,
    lr: float,
    momentum: float | None = None,
    clip: float | None = None,
) -> Any:
    if name in OURS:
        return OURS[name].make(model, *[lr] * (lr != OURS[name].lr))
    optimizer = PEERS[name].make(model, lr, *[momentum] * (momentum is not None))
    if clip:
        step = optimizer.step

        def clipped_step(_: Any, closure: Any = None) -> Any:
            loss = closure() if closure else None
            nn.utils.clip_grad_norm_(model.parameters(), clip)
            step()
            return loss

        optimizer.step = clipped_step.__get__(optimizer)  # schedulers expect a method
    return optimizer
