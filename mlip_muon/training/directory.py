"""The files of a run."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from mlip_muon.errors import InputError
from mlip_muon.files import write_atomically
from mlip_muon.training.checkpoint import load_checkpoint
from mlip_muon.training.config import TrainConfig


class RunDirectory:
    """The checkpoint is written first. All else can be made again from it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint = path / "checkpoint.pt"
        self.model = path / "model.safetensors"
        self.config = path / "config.yaml"
        self.history = path / "history.jsonl"
        self.curve = path / "learning_curve.png"
        self.parity = path / "parity.png"

    def _results(self) -> list[Path]:
        """In the order in which they can be removed, leaving a run that still resumes."""
        return [self.parity, self.curve, self.history, self.model, self.checkpoint]

    def inspect(self, resume: bool, overwrite: bool) -> dict[str, Any] | None:
        """The checkpoint to resume from, if any. Nothing is changed."""
        if resume and overwrite:
            raise InputError("--resume and --overwrite contradict each other. Choose one.")
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give --out a directory.")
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
                "it, --overwrite to replace it, or another --out."
            )
        return None

    def start(self, config: TrainConfig) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        for path in self._results():
            path.unlink(missing_ok=True)
        write_atomically(self.config, yaml.safe_dump(asdict(config), sort_keys=False).encode())

    def write_history(self, history: list[dict[str, Any]]) -> None:
        rows = (
            {
                k: None if isinstance(v, float) and not math.isfinite(v) else v
                for k, v in row.items()
            }
            for row in history
        )
        write_atomically(self.history, "".join(json.dumps(row) + "\n" for row in rows).encode())
