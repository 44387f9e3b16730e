"""The files of a distillation. Which of them exist says how far it has come."""

import io
import json
import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import ase.io
from ase import Atoms

from mlip_muon.errors import InputError, check_format
from mlip_muon.files import write_atomically
from mlip_muon.training.directory import RunDirectory

FORMAT = 1


def _extxyz(frames: Sequence[Atoms]) -> bytes:
    ase.io.write(text := io.StringIO(), frames, format="extxyz")
    return text.getvalue().encode()


def write_frames(path: Path, frames: Sequence[Atoms]) -> None:
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, _extxyz(frames))


def read_frames(path: Path) -> list[Atoms]:
    return list(ase.io.iread(path, format="extxyz", do_not_split_by_at_sign=True))


class Directory:
    def __init__(self, path: Path) -> None:
        self.path, self.student = path, RunDirectory(path)  # for its lock, model and bars
        self.progress = path / "progress.json"
        self.labels = path / "labels.xyz"
        self.teacher = path / "teacher.safetensors"

    def round(self, number: int) -> RunDirectory:
        return RunDirectory(self.path / f"round-{number}")

    def queue(self, number: int) -> Path:
        """The frames that a round labels."""
        return self.round(number).path / "frames.xyz"

    def inspect(self, resume: bool) -> dict[str, Any] | None:
        """The progress to resume from, if any."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give --out a directory.")
        if not self.progress.exists():
            ours = self.labels, self.teacher, self.student.model, self.round(1).path
            if found := [path.name for path in ours if path.exists()]:
                raise InputError(f"{self.path} already holds {found[0]}. Give another --out.")
            return None
        if not resume:
            raise InputError(
                f"{self.path} already holds a run. Give --resume to continue it, or another --out."
            )
        try:
            progress = json.loads(self.progress.read_bytes())
            version = int(progress["format"])
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{self.progress} is damaged. Restore it from a copy, or give {self.labels} to "
                "`mlip-muon train`."
            ) from None
        check_format(str(self.progress), version, FORMAT)
        return progress

    def write_progress(self, progress: dict[str, Any]) -> None:
        text = json.dumps({"format": FORMAT} | progress, indent=1)
        write_atomically(self.progress, f"{text}\n".encode())

    def add_label(self, frame: Atoms) -> None:
        with self.labels.open("ab") as file:
            file.write(_extxyz([frame]))
            file.flush()
            os.fsync(file.fileno())

    def read_labels(self) -> list[Atoms]:
        """It first cuts off a frame that a kill left half written."""
        whole = 0
        with self.labels.open("ab+") as file:
            file.seek(0)
            while (head := file.readline()).endswith(b"\n"):
                if not head.strip().isdigit():
                    raise InputError(f"{self.labels} is damaged. Restore it from a copy.")
                lines = list(islice(file, int(head) + 1))
                if len(lines) <= int(head) or not lines[-1].endswith(b"\n"):
                    break
                whole = file.tell()
            file.truncate(whole)
        return read_frames(self.labels) if whole else []

    def publish(self, number: int) -> None:
        """Make this round's student the run's. No bars are better than another model's."""
        trained = self.round(number)
        self.student.bars.unlink(missing_ok=True)
        for source, target in (
            (trained.model, self.student.model),
            (trained.bars, self.student.bars),
        ):
            if source.exists():
                write_atomically(target, source.read_bytes())
