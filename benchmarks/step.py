"""Time one optimizer step on NequIP's and Allegro's models. All get the same blocks."""

import argparse
import importlib.util
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import costs, peers
from benchmarks.timing import interleaved, print_row, seconds, set_up
from mlip_muon import SOAP, Auto, Muon
from mlip_muon.optim.rules.newton_schulz import has_native_bfloat16
from mlip_muon.optim.structure.blocks import matrices

Groups = list[dict[str, Any]]
MODELS = ("parity", "S", "M", "L", "XL", "allegro")
OPTIONAL = ("heavyball", "deepmd", "pytorch_optimizer")
SOAPS = ("heavyball-soap", "pytorch_optimizer-soap")
BFLOAT16_MUONS = ("nequip", "torch", "heavyball", "heavyball-eager", "deepmd")


def groups_of(name: str) -> Groups:
    """The peer's own routing. `Sx10` is ten copies of S."""
    import allegro.model
    import nequip.model

    name, _, copies = name.partition("x")
    package = allegro.model if name == "allegro" else nequip.model
    if name == "allegro":
        embed = {"_target_": "allegro.nn.TwoBodyBesselScalarEmbed"}
        builder = partial(package.AllegroModel, l_max=2, radial_chemical_embed=embed)
    elif name == "tiny":  # to try the benchmark itself
        builder = partial(package.NequIPGNNModel, num_layers=2, l_max=1, num_features=4)
    elif name == "parity":
        builder = partial(
            package.NequIPGNNModel, num_layers=4, l_max=2, parity=True, num_features=32
        )
    else:
        builder = partial(package.PresetNequIPGNNModel, preset=name)
    model = nn.ModuleList(peers.build(builder, [1, 6, 8], 5.0) for _ in range(int(copies or 1)))
    return package.MuonParamGroups(model, {"lr": 1e-3, "weight_decay": 0.01}, {"lr": 1e-3})


def with_gradient(weight: Tensor, device: torch.device) -> nn.Parameter:
    parameter = nn.Parameter(weight.detach().to(device, copy=True))
    parameter.grad = torch.randn_like(parameter)
    return parameter


def blocks_of(groups: Groups) -> list[Tensor]:
    pairs = zip(groups[0]["params"], Muon(groups).plan, strict=False)
    return [p.flatten()[m.positions()[0]] for p, entry in pairs for m in matrices(entry.blocks)]


def on_matrices(make: Callable[..., Any], groups: Groups) -> list[Any]:
    """An optimizer that needs 2-D parameters, beside fused AdamW for the rest."""
    blocks = [with_gradient(block, block.device) for block in blocks_of(groups)]
    rest = torch.optim.AdamW(groups[1]["params"], fused=True)
    return [make(blocks, lr=1e-3, weight_decay=0.01), rest]


def nequip_muon(groups: Groups) -> list[Any]:
    from nequip.train import MuonWithAuxAdam

    return [MuonWithAuxAdam(groups)]


def heavyball_muon(groups: Groups) -> list[Any]:
    import heavyball

    return on_matrices(partial(heavyball.Muon, consume_grad=False), groups)


def deepmd_muon(groups: Groups) -> list[Any]:
    """From its file: the package itself needs the torch that it was built for."""
    root = Path(importlib.util.find_spec("deepmd").submodule_search_locations[0])
    spec = importlib.util.spec_from_file_location(
        "hybrid_muon", root / "pt/optimizer/hybrid_muon.py"
    )
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return on_matrices(partial(module.HybridMuonOptimizer, magma_muon=False), groups)


def heavyball_soap(groups: Groups) -> list[Any]:
    import heavyball

    make = partial(heavyball.SOAP, consume_grad=False, precondition_frequency=costs.PERIOD)
    return list(map(peers.uncompiled, on_matrices(make, groups)))


def pytorch_optimizer_soap(groups: Groups) -> list[Any]:
    import pytorch_optimizer

    make = partial(pytorch_optimizer.SOAP, precondition_frequency=costs.PERIOD)
    return on_matrices(make, groups)


def auto(groups: Groups, compile: bool | None = None) -> list[Any]:
    """On the same blocks as the others, and with the same AdamW for the rest."""
    rest = torch.optim.AdamW(groups[1]["params"], fused=True)
    return [Auto([groups[0] | {"lr": 1.0}], compile=compile), rest]


CONTENDERS: dict[str, Callable[[Groups], list[Any]]] = {
    "nequip": nequip_muon,
    "nequip-float32": lambda groups: [peers.in_float32(*nequip_muon(groups))],
    "torch": partial(on_matrices, torch.optim.Muon),
    "heavyball": heavyball_muon,
    "heavyball-eager": lambda groups: list(map(peers.uncompiled, heavyball_muon(groups))),
    "deepmd": deepmd_muon,
    "adamw": lambda groups: [
        torch.optim.AdamW([p for g in groups for p in g["params"]], fused=True)
    ],
    "ours": lambda groups: [Muon(groups)],
    "ours-compiled": lambda groups: [Muon(groups, compile=True)],
    "auto": auto,
    "auto-plain": partial(auto, compile=False),
    "auto-compiled": partial(auto, compile=True),
    "heavyball-soap": heavyball_soap,
    "pytorch_optimizer-soap": pytorch_optimizer_soap,
    "soap": lambda groups: [SOAP(groups)],
    "soap-orthogonal": lambda groups: [SOAP(groups, orthogonalize=True)],
}


def measure(model: str, options: argparse.Namespace) -> dict[str, float]:
    groups, device = groups_of(model), options.device
    steps, notes, calls = {}, {}, {}

    def fresh() -> Groups:
        return [g | {"params": [with_gradient(p, device) for p in g["params"]]} for g in groups]

    for name in options.contenders:
        optimizers = CONTENDERS[name](fresh())
        steps[name] = step = lambda all=optimizers: [optimizer.step() for optimizer in all]
        first = seconds(step)
        period = costs.settle(optimizers[0])
        calls[name] = costs.PERIOD if name.endswith("-soap") else period
        kernels, peak = costs.kernels_and_peak(step, device.type == "cuda")
        params = [p for o in optimizers for g in o.param_groups for p in g["params"]]
        notes[name] = (
            kernels,
            f"{(peak + costs.held_bytes(optimizers, params)) / 2**20:.1f}",
            f"{first:.1f}",
        )
    plain = {"ours": "ours", "auto": "auto-plain"}  # a kernel's products cannot be seen
    floors = {x: costs.Floor(CONTENDERS[plain[x]](fresh())[0]) for x in plain if x in steps}
    periods = {f"floor of {name}": floor.period for name, floor in floors.items()}
    steps |= {f"floor of {name}": floor.run for name, floor in floors.items()}
    calls |= dict.fromkeys(periods, 1)
    for name, step in steps.items():
        calls[name] *= max(1, int(0.03 / seconds(step, calls[name]) / calls[name]))
    timings = interleaved(steps, options.rounds, calls.__getitem__)
    blocks = len(blocks_of(groups))
    for name, timing in timings.items():
        print_row(model, blocks, name, timing.over(periods.get(name, 1)), *notes.get(name, "---"))
    return {name: timing.median for name, timing in timings.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, help="Also tiny, or such as Sx10.")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=9)
    options = set_up(parser)
    for name in [x for x in options.contenders if x.startswith(OPTIONAL)]:
        if importlib.util.find_spec(name.split("-")[0]) is None:
            print(f"{name} is not installed, and is left out. See docs/benchmarks.md.")
            options.contenders.remove(name)
    print_row("model", "blocks", "optimizer", "ms", "kernels", "peak MiB", "first step, s")
    results = [measure(model, options) for model in options.models]
    muons = BFLOAT16_MUONS if has_native_bfloat16(options.device) else ("nequip-float32",)
    for ours, theirs in ({"ours": muons} | {x: SOAPS for x in CONTENDERS if "auto" in x}).items():
        theirs = [name for name in theirs if name in options.contenders]
        if ours in options.contenders and theirs:
            ratios = [min(times[name] for name in theirs) / times[ours] for times in results]
            print(
                f"{ours}: {statistics.geometric_mean(ratios):.1f}× the speed of the fastest of "
                f"{', '.join(theirs)} (geometric mean), and at least {min(ratios):.1f}×"
            )


if __name__ == "__main__":
    main()
