"""A clock that only the work moves, so that a timed run is the same on any machine."""

import sys
from types import SimpleNamespace

from mlip_muon.calculator import PotentialCalculator
from mlip_muon.distillation.teacher import Teacher
from mlip_muon.training.loop import Trainer

READERS = "training.timing training.run cli.commands distillation.run distillation.dynamics"
READERS += " distillation.comparison distillation.reference"


def simulate(monkeypatch, step=(0.02, 0.01), student=0.02, teacher=0.1):
    """In seconds. A `step` has a fixed part and one for each frame. `.now` is the time."""
    import mlip_muon.cli  # noqa: F401

    clock = SimpleNamespace(now=0.0)
    clock.monotonic = clock.perf_counter = lambda: clock.now
    for name in READERS.split():
        monkeypatch.setattr(sys.modules[f"mlip_muon.{name}"], "time", clock)

    def charge(cls, name, seconds):
        method = getattr(cls, name)

        def charged(self, *arguments):
            clock.now += seconds(*arguments)
            return method(self, *arguments)

        monkeypatch.setattr(cls, name, charged)

    charge(Trainer, "step", lambda batch: step[0] + step[1] * len(batch))
    charge(Trainer, "validate", lambda frames: step[1] * len(frames) / 3)
    charge(PotentialCalculator, "calculate", lambda *_: student)
    charge(Teacher, "calculate", lambda *_: teacher)
    return clock
