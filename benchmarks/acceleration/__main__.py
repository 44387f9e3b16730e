"""A training step and forces, with and without `accelerate`. MACE needs its own environment."""

import argparse
import copy
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from ase.build import bulk

from benchmarks.acceleration import models
from benchmarks.acceleration.trainers import BATCH, Job, aspirin
from benchmarks.costs import kernels_and_peak
from benchmarks.timing import interleaved, print_row, set_up
from mlip_muon import accelerate

NETWORKS: dict[str, Callable[..., models.Network]] = {
    "sevennet": models.sevennet,
    "nequip": partial(models.nequip, ["H", "C", "O", "Si"], preset="M"),
    "mace": partial(models.mace, [1, 6, 8, 14]),
}


def step(network: models.Network, model: Any, batch: Any) -> None:
    energies, forces, *_ = network.predict(model, batch)
    if model.training:
        model.zero_grad()
        (energies.square().mean() + forces.square().mean()).backward()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.acceleration", description=__doc__)
    parser.add_argument("data", type=Path, help="A folder of data sets; see docs/benchmarks.md.")
    parser.add_argument("--models", nargs="+", choices=NETWORKS, default=["sevennet", "nequip"])
    parser.add_argument("--cells", type=int, default=5, help="Cubes of 8 silicon atoms a side.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compiled", action="store_true", help="Also NequIP's compiled step.")
    options = set_up(parser)
    crystal = bulk("Si", cubic=True).repeat(options.cells)
    crystal.rattle(0.05)
    tasks = {
        "training": aspirin(options.data, Job("", "", 0, 0))["train"][:BATCH],
        "forces": [crystal],
    }
    print_row("model", "task", "code", "threads", "ms", "peak MiB")
    for name in options.models:
        network, start = NETWORKS[name](), time.perf_counter()
        codes = {"own": network.model, "accelerated": accelerate(copy.deepcopy(network.model))}
        print(f"Copying and accelerating took {time.perf_counter() - start:.1f} s.")
        for task, frames in tasks.items():
            its, batch = dict(codes), network.batch(frames)
            if options.compiled and (name, task) == ("nequip", "training"):
                its["own, compiled"] = NETWORKS[name](compile_mode="compile").model
            steps = {
                k: partial(step, network, x.train(task == "training"), batch)
                for k, x in its.items()
            }
            interleaved(steps, 2, lambda _: 1)  # TorchScript optimizes at the second call
            peaks = {k: kernels_and_peak(x, False)[1] >> 20 for k, x in steps.items()}
            # Another count of threads would compile again, for minutes.
            counts = {k: {options.threads} | (set() if "compiled" in k else {1}) for k in steps}
            turns = {(k, n): partial(on_threads, n, x) for k, x in steps.items() for n in counts[k]}
            for (code, threads), timing in interleaved(turns, options.rounds, lambda _: 1).items():
                print_row(name, task, code, threads, timing, peaks[code])
    square = torch.randn(2000, 2000)
    turns = {
        n: partial(on_threads, n, partial(torch.mm, square, square)) for n in {1, options.threads}
    }
    for threads, timing in interleaved(turns, options.rounds, lambda _: 1).items():
        print_row("a matrix product", "", "", threads, timing, "")


def on_threads(count: int, function: Callable[[], object]) -> None:
    torch.set_num_threads(count)
    function()


if __name__ == "__main__":
    main()
