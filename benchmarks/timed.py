"""`mlip-muon train` with only a time: how long it takes, its test errors, and the model's speed."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ase.io
import torch

from benchmarks.data_sets import rmd17
from benchmarks.timing import print_row, set_up
from mlip_muon.calculator import PotentialCalculator
from mlip_muon.distillation.comparison import seconds_for
from mlip_muon.distillation.frames import enlarged
from mlip_muon.potential import load_potential
from mlip_muon.training import evaluate

FILES = {"si": ("train.xyz", "test.xyz"), "acac": ("train_300K.xyz", "test_MD_300K.xyz")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A folder of data sets; see docs/benchmarks.md.")
    parser.add_argument("name", choices=["aspirin", "malonaldehyde", *FILES])
    parser.add_argument("--minutes", required=True)
    parser.add_argument("--frames", type=int, help="Take only the first so many.")
    parser.add_argument("--sizes", nargs="+", default=[None])
    options = set_up(parser)
    if options.name in FILES:
        frames, test = (
            ase.io.read(options.data / options.name / x, ":") for x in FILES[options.name]
        )
    else:
        frames, test = (rmd17(options.data, options.name, x) for x in ("train", "test"))
    large = enlarged(test[0].copy(), 500)
    errors = "forces_mae", "forces_rmse", "energy_mae", "energy_per_atom_mae"
    print_row("size", "minutes", *errors, f"atom-steps/s on {len(large)} atoms")
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as folder:
            ase.io.write(data := f"{folder}/train.xyz", frames[: options.frames])
            words = ["train", data, "--out", folder, "--minutes", options.minutes]
            words += ["--device", str(options.device)] + (["--size", size] if size else [])
            start, threads = time.monotonic(), {"OMP_NUM_THREADS": str(torch.get_num_threads())}
            command = [sys.executable, "-m", "mlip_muon", *words]
            subprocess.run(command, stdout=sys.stderr, check=True, env=os.environ | threads)
            minutes, model = (
                (time.monotonic() - start) / 60,
                load_potential(f"{folder}/model.safetensors"),
            )
        found = evaluate(model, test)
        speed = len(large) / seconds_for(large, PotentialCalculator(model, options.device), 10)
        cells = (f"{1e3 * found[key]:.3g}" for key in errors)
        print_row(size or "chosen", f"{minutes:.1f}", *cells, f"{speed:,.0f}")


if __name__ == "__main__":
    main()
