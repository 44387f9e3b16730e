"""The runs of one case. Every choice is made on the new data's validation frames."""

import zlib
from functools import cached_property
from pathlib import Path

from safetensors.numpy import load_file

from benchmarks.finetuning.cases import CASES
from benchmarks.finetuning.models import MODELS
from benchmarks.finetuning.task import OURS, Task
from benchmarks.fingerprint import fingerprint
from benchmarks.records import Records, Row
from mlip_muon import Auto
from mlip_muon.sensitivity import kronecker

FRACTIONS = (4, 2, 1)  # of the steps
KEPT = Path(__file__).parents[2] / "tests/stored/memory/trajectory.safetensors"


class Search:
    def __init__(self, name: str, records: Records, folder: Path, seed: int = 0) -> None:
        self.name, self.case, self.records = name, CASES[name], records
        self.folder, self.seed = folder, seed

    @cached_property
    def task(self) -> Task:
        return Task(self.case, self.folder)

    def key(self, method: str) -> Row:
        key = {"case": self.name, "method": method, "seed": self.seed}
        if method in OURS:
            key["recipe"] = fingerprint(Auto, is_trained=True)
        if method == "keep":  # its tests hold it to this trajectory, on which no tile shows
            key["memory"] = [zlib.crc32(load_file(KEPT)["keep"].tobytes()), kronecker.TILE]
        return key

    def run(self, method: str, lr: float = 1.0, fraction: int = 1) -> Row:
        steps = self.case.steps // fraction
        return self.records.get(
            self.key(method) | {"lr": lr, "steps": steps},
            lambda: self.task.run(method, lr, steps, self.seed),
        )

    def on_record(self, method: str) -> list[Row]:
        """At the full steps, by rate."""
        rows = self.records.find_all(self.key(method) | {"steps": self.case.steps})
        return sorted(rows, key=lambda x: x["lr"])

    def tuned(self, method: str) -> Row:
        """Double and halve the rate until the best lies between two worse ones."""
        if method in OURS:
            return self.run(method)
        best = MODELS[self.case.model].first_guess * (2 if self.case.steps >= 1000 else 1)
        if method != "adam":
            best = self.tuned("adam")["lr"] * (2 if method == "frozen" else 1)
        while True:
            rates = best, best / 2, best * 2
            better = min(rates, key=lambda lr: self.run(method, lr)["validation"])
            if better == best:
                return self.run(method, best)
            best = better

    def matching(self, method: str, peer: str) -> Row | None:
        """The shortest run whose validation error is no higher than the tuned peer's."""
        runs = (self.run(method, fraction=k) for k in FRACTIONS)
        return next((x for x in runs if x["validation"] <= self.tuned(peer)["validation"]), None)
