"""Time and peak memory of `mlip-muon train`, for one epoch of a small model, as the data grow."""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ase.io

from benchmarks.timing import print_row
from scripts import make_demo_data

OPTIONS = "--epochs 1 --batch-size 64 --model.cutoff 4 --model.layers 1 --model.width 4"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", nargs="+", type=int, default=[10_000, 100_000])
    print_row("frames of 16 atoms", "file, MiB", "seconds", "peak memory, MiB")
    for count in parser.parse_args().frames:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "frames.xyz")
            distinct = math.gcd(count, 100)
            ase.io.write(path, list(make_demo_data.frames(distinct)))
            text = path.read_bytes()
            with path.open("wb") as file:
                file.writelines([text] * (count // distinct))
            words = [
                sys.executable,
                "-m",
                "mlip_muon",
                "train",
                path,
                "--out",
                folder,
                *OPTIONS.split(),
            ]
            start = time.perf_counter()
            _, status, usage = os.wait4(subprocess.Popen(words, stdout=subprocess.DEVNULL).pid, 0)
            if status:
                sys.exit("The run failed.")
            print_row(
                count,
                path.stat().st_size >> 20,
                round(time.perf_counter() - start),
                usage.ru_maxrss >> 10,
            )


if __name__ == "__main__":
    main()
