"""The files of a run."""

import json
import math
import shutil
from contextlib import suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from mlip_muon.errors import InputError
from mlip_muon.files import write_atomically
from mlip_muon.potential.bars import bars_path
from mlip_muon.training.checkpoint import load_checkpoint
from mlip_muon.training.config import TrainConfig


class RunDirectory:
    """The checkpoint is written first. All else can be made again from it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint = path / "checkpoint.pt"
        self.model = path / "model.safetensors"
        self.bars = bars_path(self.model)
        self.config = path / "config.yaml"
        self.history = path / "history.jsonl"
        self.curve = path / "learning_curve.png"
        self.parity = path / "parity.png"
        self._lock = FileLock(path / ".lock", timeout=0)
        self._waiting: TrainConfig | None = None  # the options of a run that has not yet saved

    def _results(self) -> list[Path]:
        """In the order in which they can be removed, leaving a run that still resumes."""
        return [self.parity, self.curve, self.history, self.bars, self.model, self.checkpoint]

    def inspect(self, resume: bool, overwrite: bool) -> dict[str, Any] | None:
        """The checkpoint to resume from, if any. It locks a directory that exists."""
        if resume and overwrite:
            raise InputError("--resume and --overwrite contradict each other. Choose one.")
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give --out a directory.")
        if self.path.exists():
            self.lock()
        if resume and self.checkpoint.exists():
            return load_checkpoint(self.checkpoint)
        found = [path.name for path in self._results() if path.exists()]
        if resume and found:
            raise InputError(
                f"{self.path} holds {found[0]} but no checkpoint to resume from. Start a new run "
                "from its model with --init and another --out."
            )
        if not (overwrite or resume) and (found := found + ["config.yaml"] * self.config.exists()):
            raise InputError(
                f"{self.path} already holds a run ({', '.join(found)}). Give --resume to continue "
                "it, --extend to go on from its end, --overwrite to replace it, or another --out."
            )
        return None

    def finished(self) -> dict[str, Any]:
        """The checkpoint of the run to go on from. It locks the directory."""
        if not (self.checkpoint.is_file() and self.model.is_file()):
            raise InputError(f"{self.path} holds no run to extend. Give --out a finished run.")
        self.lock()
        return load_checkpoint(self.checkpoint)

    def archive(self) -> Path:
        """Copy the run's files into a new folder inside it, and return the model's copy."""
        folder = next(x for k in count(1) if not (x := self.path / f"earlier-{k}").exists())
        scratch = self.path / ".partial-earlier"
        scratch.mkdir(exist_ok=True)
        for path in self.config, *self._results():
            if path.exists():
                shutil.copy2(path, scratch)
        return scratch.rename(folder) / self.model.name

    def lock(self) -> None:
        """Keep other runs out until `release`. The system frees the lock of a killed process."""
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError(
                f"another run is writing into {self.path}. Wait for it, or give another --out."
            ) from None

    def release(self) -> None:
        if self._lock.is_locked:
            with suppress(PermissionError):  # on Windows, where the release removes it
                Path(self._lock.lock_file).unlink(missing_ok=True)
            self._lock.release(force=True)

    def start(self, config: TrainConfig, resume: bool, overwrite: bool) -> None:
        """An old run stays whole until this one has something to save."""
        if not self._lock.is_locked:
            self.path.mkdir(parents=True, exist_ok=True)
            if self.inspect(resume, overwrite):
                raise InputError(f"another run has just written into {self.path}. Start again.")
        self._waiting = config
        if not any(path.exists() for path in self._results()):
            self.take_over()

    def take_over(self) -> None:
        """Remove what is left of an old run, but for its model, which only a new one replaces."""
        if self._waiting:
            for path in self._results():
                if path != self.model:
                    path.unlink(missing_ok=True)
            text = yaml.safe_dump(asdict(self._waiting), sort_keys=False)
            write_atomically(self.config, text.encode())
            self._waiting = None

    def write_history(self, history: list[dict[str, Any]]) -> None:
        rows = (
            {
                k: None if isinstance(v, float) and not math.isfinite(v) else v
                for k, v in row.items()
            }
            for row in history
        )
        write_atomically(self.history, "".join(json.dumps(row) + "\n" for row in rows).encode())
