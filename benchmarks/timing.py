"""Time contenders in turns, so that a slow moment of the machine falls on all alike."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from mlip_muon.allocator import keep_freed_memory
from mlip_muon.optim.rules.newton_schulz import has_native_bfloat16


class Timing(NamedTuple):
    """Seconds for one call."""

    median: float
    spread: float  # between the quartiles

    def over(self, steps: int) -> "Timing":
        return Timing(self.median / steps, self.spread / steps)

    def __str__(self) -> str:
        return f"{1e3 * self.median:.2f} ± {1e3 * self.spread / 2:.2f}"


def set_up(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Add the common options, apply them, and print the hardware."""
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=default)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    keep_freed_memory()
    on_gpu = options.device.type == "cuda"
    name = torch.cuda.get_device_name() if on_gpu else torch.cpu.get_capabilities()["cpu_name"]
    native = "with" if has_native_bfloat16(options.device) else "without"
    print(f"{name}, {native} native bfloat16; {options.threads} threads; torch {torch.__version__}")
    return options


def seconds(function: Callable[[], object], calls: int = 1) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    wait()
    return (time.perf_counter() - start) / calls


def interleaved(
    functions: dict[str, Callable[[], object]], rounds: int, calls: Callable[[str], int]
) -> dict[str, Timing]:
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            samples[name].append(seconds(function, calls(name)))
    quartiles = {name: statistics.quantiles(x, method="inclusive") for name, x in samples.items()}
    return {name: Timing(middle, high - low) for name, (low, middle, high) in quartiles.items()}


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
