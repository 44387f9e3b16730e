"""Runs, remembered in a file, so that a search resumes and a peer's run is made once."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from benchmarks.convergence.cases import CASES, Job
from benchmarks.convergence.optimizers import OURS
from benchmarks.convergence.their_trainers import COMMANDS
from benchmarks.fingerprint import fingerprint
from benchmarks.records import Records
from benchmarks.timing import interleaved
from mlip_muon.optim.rules.auto.recipe import FIRST_REFRESHES

RECORDS = Path(__file__).with_name("runs.jsonl")
ROUNDS, STEPS = 5, 10  # for timing; a turn has whole periods of Auto's refresh


class Runs:
    """`runs(job)` trains, unless the file already holds the result. Processes may share it."""

    def __init__(self, path: Path, data: Path, device: torch.device) -> None:
        self.records, self.data, self.device = Records(path), data, device
        self._trainers: dict[str, Any] = {}

    def __call__(self, job: Job, marks: Collection[int] = ()) -> dict[str, Any]:
        return self.records.get(_key(job), lambda: self.trainer(job.case).train(job, marks))

    def has(self, job: Job) -> bool:
        return self.records.find(_key(job)) is not None

    def on_record(self, case: str, optimizer: str) -> list[dict[str, Any]]:
        return self.records.find_all({"case": case, "optimizer": optimizer, **_rule(optimizer)})

    def tried(self, case: str, optimizer: str) -> dict[int, list[Job]]:
        """The first seed's runs by their steps, the shortest first, then by validation error."""
        rows = [x for x in self.on_record(case, optimizer) if not x["seed"]]
        rows.sort(key=lambda x: x["validation"] or math.inf)
        jobs = [Job(*(x[key] for key in Job._fields)) for x in rows]
        if optimizer in OURS:  # which are never tuned
            jobs = [x for x in jobs if x.lr == OURS[optimizer].lr]
        return {n: [x for x in jobs if x.steps == n] for n in sorted({x.steps for x in jobs})}

    def timed(self, case: str) -> dict[str, float]:
        """`timing`, if it is on record."""
        return (self.records.find({"timed": case, **_rule("auto")}) or {}).get("timing", {})

    def timing(self, case: str) -> dict[str, float]:
        """Seconds for a training step. The optimizers take turns, since speed drifts."""
        if CASES[case].schedule in COMMANDS:
            return {}

        def measure() -> dict[str, Any]:
            trainer = self.trainer(case)
            steps = {name: trainer.stepper(Job(case, name, 0, 0)) for name in ("adamw", "auto")}
            interleaved(steps, 2, lambda _: FIRST_REFRESHES // 2)  # past the first refreshes
            timings = interleaved(steps, ROUNDS, lambda _: STEPS)
            found = {name: round(timing.median, 5) for name, timing in timings.items()}
            return {"timing": found | {"compile": round(trainer.compile_seconds, 1)}}

        return self.records.get({"timed": case, **_rule("auto")}, measure)["timing"]

    def trainer(self, name: str) -> Any:
        if name not in self._trainers:
            cls = COMMANDS.get(CASES[name].schedule)
            if cls is None:  # MACE's environment lacks what our trainer needs
                from benchmarks.convergence.our_trainer import OurTrainer as cls
            self._trainers[name] = cls(CASES[name], self.data, self.device)
        return self._trainers[name]


def _key(job: Job) -> dict[str, Any]:
    return job._asdict() | _rule(job.optimizer)


def _rule(optimizer: str) -> dict[str, int]:
    """bfloat16 rounds differently on each processor, so float32's checksum stands for it."""
    name = optimizer.removesuffix("-bfloat16")
    return {"recipe": fingerprint(OURS[name].make)} if name in OURS else {}
