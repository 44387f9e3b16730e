"""What a teacher adds to ten DFT frames, beside training on those ten and on all."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.calculators.calculator import BaseCalculator

from benchmarks.records import Records, Row
from benchmarks.timing import print_row, set_up
from mlip_muon.calculator import PotentialCalculator
from mlip_muon.distillation import DistillConfig, distill, load_teacher
from mlip_muon.training import TrainConfig, train

TEMPERATURES = {"si": 1500, "alloy": 3000}  # K
FEW = 10


def few(frames: list[Atoms], seed: int) -> list[Atoms]:
    """At random, but with every element in two of them."""
    rng, elements = np.random.default_rng(seed), {z for x in frames for z in x.numbers}
    while True:
        chosen = [frames[k] for k in rng.choice(len(frames), FEW, replace=False)]
        if all(sum(z in x.numbers for x in chosen) >= 2 for z in elements):
            return chosen


def force_error(calculator: BaseCalculator, frames: list[Atoms]) -> float:
    """The MAE in meV/Å."""
    errors = [calculator.get_forces(x.copy()) - x.get_forces() for x in frames]
    return round(1e3 * float(abs(np.concatenate(errors)).mean()), 1)


def direct(frames: list[Atoms], test: list[Atoms], minutes: float, seed: int) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        model = train(frames, folder, TrainConfig(minutes=minutes, seed=seed, error_bars=False))
    return {"error": force_error(PotentialCalculator(model), test)}


def distilled(frames: list[Atoms], test: list[Atoms], config: DistillConfig) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        distill(None, "sevennet:7net-0", folder, config, data=frames)
        student = PotentialCalculator(f"{folder}/model.safetensors")
        teacher = load_teacher(f"{folder}/teacher.safetensors")
        return {"error": force_error(student, test), "teacher": force_error(teacher, test)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A folder of data sets; see docs/benchmarks.md.")
    parser.add_argument("name", choices=list(TEMPERATURES))
    parser.add_argument("--minutes", type=float, default=5, help="To distill, or to train on all.")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("records", type=Path, help="A file of finished runs, so that it resumes.")
    options = set_up(parser)
    name, minutes, records = options.name, options.minutes, Records(options.records)
    frames, test = (ase.io.read(options.data / name / f"{x}.xyz", ":") for x in ("train", "test"))

    def found(run: str, minutes: float, seed: int, measure: partial[Row]) -> Row:
        return records.get({"data": name, "run": run, "minutes": minutes, "seed": seed}, measure)

    best = found("all", minutes, 0, partial(direct, frames, test, minutes, 0))["error"]
    print_row("seed", "ten frames", "teacher", "student", "all frames", "gap closed")
    for seed in options.seeds:
        ten = few(frames, seed)
        config = DistillConfig(temperature=TEMPERATURES[name], minutes=minutes, seed=seed)
        # Ten frames are fitted within a minute.
        alone = found("ten", 1, seed, partial(direct, ten, test, 1, seed))["error"]
        row = found("distilled", minutes, seed, partial(distilled, ten, test, config))
        closed = (alone - row["error"]) / (alone - best)
        print_row(seed, alone, row["teacher"], row["error"], best, f"{closed:.0%}")


if __name__ == "__main__":
    main()
