"""Whether a distilled student holds in a long run, and its error against the teacher there."""

import argparse
import json
from itertools import islice
from pathlib import Path

import numpy as np
from ase.calculators.singlepoint import SinglePointCalculator

from benchmarks.timing import print_row, set_up
from mlip_muon.calculator import PotentialCalculator
from mlip_muon.distillation import load_teacher, reference
from mlip_muon.distillation.directory import read_frames
from mlip_muon.distillation.dynamics import APART, STAGES, Walker, timestep
from mlip_muon.distillation.frames import is_bulk

COMPARED = 30  # frames


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="The --out of a distillation with no --data.")
    parser.add_argument("--picoseconds", type=float, default=100)
    options = set_up(parser)
    stored = json.loads((options.run / "progress.json").read_bytes())["options"]
    temperature, device = stored["temperature"], str(options.device)
    student = PotentialCalculator(options.run / "model.safetensors", device, compile=False)
    last = STAGES[-1].name(temperature)  # molten, if the run has melted it
    start = [x for x in read_frames(options.run / "labels.xyz") if x.info["config_type"] == last][
        -1
    ]
    count = round(1000 * options.picoseconds / timestep(start) / APART)
    walker = Walker(start, student, np.random.default_rng(0), is_bulk(start))
    every = max(count // COMPARED, 1)
    frames = list(islice(walker.run(temperature), every - 1, count, every))  # a collapse raises
    teacher = load_teacher(stored["teacher"], device)
    for x in frames:
        labels = {"energy": teacher.get_potential_energy(x), "forces": teacher.get_forces(x)}
        x.calc = SinglePointCalculator(x, **labels)
    found = reference.errors(student, frames)
    print_row("ps", "K", "Å³/atom", "force RMSE, meV/Å", "of the forces' own")
    volume = np.mean([x.cell.volume for x in frames]) / len(start)
    cells = f"{volume:.1f}", f"{1e3 * found['forces']:.1f}", f"{found['forces'] / found['own']:.1%}"
    print_row(options.picoseconds, temperature, *cells)


if __name__ == "__main__":
    main()
