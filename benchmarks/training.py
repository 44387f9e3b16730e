"""Atoms per second in training, beside NequIP at the same architecture and batches."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle

import ase.io
import numpy as np
import torch
from ase import Atoms

from benchmarks import costs, peers
from benchmarks.timing import interleaved, print_row, seconds, set_up
from mlip_muon import Auto
from mlip_muon.data import Dataset, statistics
from mlip_muon.potential import ModelConfig, Potential
from mlip_muon.training import TrainConfig
from mlip_muon.training.distributed import Team
from mlip_muon.training.loop import Trainer, make_optimizer
from mlip_muon.training.objective import Objective
from scripts import make_demo_data

BATCHES = costs.PERIOD  # whole periods of the refreshes
Step = Callable[[], object]


def ours(
    dataset: Dataset, batches: list[np.ndarray], config: TrainConfig, device: torch.device
) -> tuple[Step, torch.optim.Optimizer]:
    """The trainer's whole step, with loading and weight averaging, and its optimizer."""
    model = Potential(config.model, *statistics(dataset)).to(device).fuse()
    optimizer = make_optimizer(model, config)
    trainer = Trainer(
        Objective(model, config.compile), optimizer, dataset, batches[0], config, Team(device)
    )
    upcoming = cycle(batches)
    return lambda: trainer.step(next(upcoming)), optimizer


def nequip(
    frames: list[Atoms], batches: list[np.ndarray], config: TrainConfig, device: torch.device
) -> tuple[Step, torch.optim.Optimizer]:
    """NequIP at its quickest: batches ready on the device, and no Lightning."""
    elements = sorted({int(z) for atoms in frames for z in atoms.numbers})
    mode = "compile" if config.compile else "eager"
    model = peers.timing_peer(config.model, elements, compile_mode=mode).to(device).train()
    ready = [
        peers.nequip_batch([frames[k] for k in b], elements, config.model.cutoff) for b in batches
    ]
    upcoming = cycle([{key: x.to(device) for key, x in batch.items()} for batch in ready])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    if config.optimizer == "auto":
        optimizer = Auto(model, compile=config.compile or None)

    def step() -> None:
        batch = next(upcoming)
        out = model(dict(batch))
        optimizer.zero_grad()
        keys = [key for key in ("total_energy", "forces", "stress") if key in batch]
        sum((out[key] - batch[key]).abs().mean() for key in keys).backward()
        optimizer.step()

    return step, optimizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="By default, generated Cu₃Au cells.")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument(
        "--modes", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"]
    )
    parser.add_argument("--rules", nargs="*", default=["auto", "muon", "soap"])
    parser.add_argument("--nequip-rules", nargs="*", choices=["adamw", "auto"], default=["adamw"])
    parser.add_argument("--layers", type=int, default=ModelConfig.layers)
    parser.add_argument("--width", type=int, default=ModelConfig.width)
    parser.add_argument("--rounds", type=int, default=7)
    options = set_up(parser)
    architecture = ModelConfig(layers=options.layers, width=options.width)
    count, config = BATCHES * options.batch_size, TrainConfig(model=architecture, epochs=1)
    frames = (
        ase.io.read(options.data, f":{count}")
        if options.data
        else list(make_demo_data.frames(count))
    )
    dataset = Dataset(frames, config.model.cutoff)
    batches = dataset.partition(np.arange(len(frames)), options.batch_size)

    contenders = {}
    for mode in options.modes:
        config = replace(config, compile=mode == "compiled")
        for rule in options.nequip_rules:
            contenders[f"NequIP, {rule}, {mode}"] = nequip(
                frames, batches, replace(config, optimizer=rule), options.device
            )
        for rule in options.rules:
            contenders[f"ours, {rule}, {mode}"] = ours(
                dataset, batches, replace(config, optimizer=rule), options.device
            )
    for _, optimizer in contenders.values():  # so that steps on one gradient leave the model sound
        for group in optimizer.param_groups:
            group["lr"] = 1e-4
    first = {
        name: seconds(step, len(batches)) * len(batches) for name, (step, _) in contenders.items()
    }
    for _, optimizer in contenders.values():
        costs.settle(optimizer)
    timed = {name: step for name, (step, _) in contenders.items()}
    timed |= {f"{name} alone": x.step for name, (_, x) in contenders.items()}
    timed["loading"] = lambda: dataset.batch(batches[0])
    timings = interleaved(timed, options.rounds, lambda name: len(batches))

    atoms = dataset.records["atoms"].sum() / len(batches)
    print_row("contender", "ms a step", "atoms/s", "optimizer", "loading", "first pass, s")
    for name in contenders:
        time = timings[name].median
        loading = f"{timings['loading'].median / time:.1%}" if name.startswith("ours") else "-"
        share = f"{timings[f'{name} alone'].median / time:.1%}"
        print_row(name, timings[name], f"{atoms / time:.0f}", share, loading, f"{first[name]:.0f}")


if __name__ == "__main__":
    main()
