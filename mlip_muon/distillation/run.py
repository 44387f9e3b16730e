"""The loop: label, train, simulate, choose."""

import hashlib
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import BaseCalculator
from ase.calculators.singlepoint import SinglePointCalculator
from ase.data import chemical_symbols
from tqdm import tqdm

from mlip_muon.calculator import PotentialCalculator
from mlip_muon.check.evaluation import evaluate
from mlip_muon.data.sources import Sources
from mlip_muon.distillation import comparison, reference
from mlip_muon.distillation.config import DistillConfig
from mlip_muon.distillation.directory import Directory, read_frames, write_frames
from mlip_muon.distillation.dynamics import APART, FEWEST_STEPS, MELTING, STAGES, explore
from mlip_muon.distillation.frames import enlarged, rattled, read_structures
from mlip_muon.distillation.reference import Reference
from mlip_muon.distillation.report import Report
from mlip_muon.distillation.teacher import Teacher, load_teacher
from mlip_muon.errors import InputError
from mlip_muon.files import write_atomically
from mlip_muon.potential import load_potential
from mlip_muon.potential.bars import load_bars
from mlip_muon.sensitivity.choosing import sample
from mlip_muon.sensitivity.error_bars import DRAWS, ErrorBars
from mlip_muon.training import train
from mlip_muon.training.extension import multiplier
from mlip_muon.training.signals import Stopped
from mlip_muon.training.timing import TooShort, quietly

# Shares of the time. Those of a round are for a run of three, and training takes the rest.
TUNING, REPORT = 0.12, 0.1
DYNAMICS, CHOOSING, LABELLING = 0.055, 0.015, 0.03
LAST_TRAINING = 0.65  # of all training
RATTLED, FEWEST_LABELS = 8, 20  # frames for each minute; frames
MOST_STARTS = 12  # structures in one round's dynamics
VALIDATING = 15  # One label in so many validates.
MARGIN = 0.5  # of the tolerance. A run stops early below it, where no chance can undo the verdict.

logger = logging.getLogger("mlip_muon")


def distill(
    structures: Sources | None,
    teacher: str | PathLike[str] | BaseCalculator,
    out: str | PathLike[str],
    config: DistillConfig | None = None,
    *,
    data: Sources | None = None,
    resume: bool = False,
    started: float | None = None,
) -> Report:
    """Train a student of the teacher for these structures, write it into `out`, and judge it.

    `data` are labelled frames on which the teacher is fine-tuned first. They also serve as
    structures. `resume` and `started` are as for `train`.
    """
    started = time.monotonic() if started is None else started
    config, directory = config or DistillConfig(), Directory(Path(out))
    directory.inspect(resume)
    frames = reference.read_reference(data, config) if data else None
    given = read_structures(structures) if structures else []
    if not (given or frames):
        raise InputError("there is nothing to start from. Give a structure, or --data.")
    run = Run(given, frames, load_teacher(teacher, config.device), directory, config, started)
    directory.path.mkdir(parents=True, exist_ok=True)
    directory.student.lock()
    try:
        run.restore(directory.inspect(resume))
        return run.fit()
    except (Stopped, KeyboardInterrupt):
        logger.warning("Stopped, with every label kept. Continue with --resume.")
        raise
    finally:
        directory.student.release()


class Run:
    """Round 1 labels rattled and molten frames, and each later one the last student's dynamics."""

    def __init__(
        self,
        given: list[Atoms],
        frames: Reference | None,
        teacher: Teacher,
        directory: Directory,
        config: DistillConfig,
        started: float,
    ) -> None:
        """It checks the teacher on the structures, and writes nothing."""
        self.frames, self.teacher, self.directory, self.config = frames, teacher, directory, config
        self.started, self.seconds = started, 60 * config.minutes
        self.rounds = 3 + max(int(math.log2(config.minutes / 15)), 0)
        self.share = self.seconds * 3 / self.rounds
        known = [x.copy() for x in frames.kept] if frames else []
        numbers = np.unique(np.concatenate([x.numbers for x in given + known]))
        teacher.check_elements(numbers)
        if known and (lacking := set(numbers.tolist()) - sample(known, 1, 0)[1]):
            raise InputError(
                f"the data have no {', '.join(chemical_symbols[z] for z in sorted(lacking))}, so "
                "the energy of that element is not known on their scale. Add frames that have it."
            )
        self.structures = given + known
        self.first = given[0] if given else min(known, key=len)
        starts = self._starts(1)
        for start in starts:
            evaluate(start.copy(), teacher)
        middle = sorted(starts, key=len)[len(starts) // 2]
        self.label_seconds = comparison.seconds_for(middle, teacher, 2)
        if (least := FEWEST_LABELS * self.label_seconds / LABELLING / 4) > self.share:
            raise InputError(
                f"the teacher takes {self.label_seconds:.2g} s for a frame, so {config.minutes:g} "
                f"minutes give too few labels. Give --minutes {math.ceil(least / 40)} or more."
            )
        digest = hashlib.sha256((frames.checksum if frames else "").encode())
        for atoms in given:
            digest.update(
                atoms.numbers.tobytes() + atoms.positions.tobytes() + atoms.cell[:].tobytes()
            )
        options = {k: x for k, x in asdict(config).items() if k != "device"}
        self.progress: dict[str, Any] = {"seconds": 0.0, "reference": {}, "dynamics": {}}
        self.progress["options"] = options | {"teacher": teacher.address}
        self.progress["structures"] = digest.hexdigest()

    def restore(self, progress: dict[str, Any] | None) -> None:
        if progress:
            before, now = progress["options"], self.progress["options"]
            changes = [f"{k} was {x!r} and is {now[k]!r}" for k, x in before.items() if x != now[k]]
            if progress["structures"] != self.progress["structures"]:
                changes.append("the structures or the data are others")
            if changes:
                raise InputError(
                    f"cannot resume: {'; '.join(changes)}. Give the run's own, or another --out."
                )
            self.progress, self.started = progress, self.started - progress["seconds"]
        self._save()

    def _save(self) -> None:
        self.progress["seconds"] = round(time.monotonic() - self.started, 1)
        self.directory.write_progress(self.progress)

    def _starts(self, number: int) -> list[Atoms]:
        chosen = sample(self.structures, MOST_STARTS, self.config.seed + number)[0]
        return [enlarged(self.structures[k]) for k in chosen]

    def _student(self, number: int) -> PotentialCalculator:
        return PotentialCalculator(
            self.directory.round(number).model, self.config.device, compile=False
        )

    def _bars(self, number: int, student: PotentialCalculator) -> ErrorBars | None:
        path = self.directory.round(number).bars
        return load_bars(path, student.model) if student.model and path.exists() else None

    def fit(self) -> Report:
        if self.frames:
            self._tune(self.frames)
        report = None
        for number in range(1, self.rounds + 2):
            if not (queue := self.directory.queue(number)).exists():
                rng = np.random.default_rng([self.config.seed, number])
                frames = self._explore(number, rng) if number > 1 else self._rattle(rng)
                self._save()
                write_frames(queue, frames)
            labels = self._label(number)
            if number > 1:
                report = self._judge(number, labels)
                is_safe = report.relative_error <= MARGIN * self.config.tolerance
                if number > self.rounds or (is_safe and not report.collapses):
                    break
            if not self.directory.queue(number + 1).exists():
                self._train(number, labels, self._network(number, report))
        assert report
        return self._finish(report, number - 1, labels)

    def _tune(self, frames: Reference) -> None:
        teacher, errors = self.teacher, self.progress["reference"]
        if self.directory.teacher.exists():
            teacher.restore(self.directory.teacher)
            return
        reference.fit_offsets(teacher, frames.kept)
        errors["teacher, with offsets"] = reference.errors(teacher, frames.held)
        if teacher.model.network is None:
            logger.warning("A calculator cannot be fine-tuned, so only its offsets are fitted.")
        else:
            logger.info("Fine-tuning the teacher on %d frames.", len(frames.kept))
            reference.fine_tune(teacher, frames.kept, TUNING * self.seconds, self.config.seed)
            reference.fit_offsets(teacher, frames.kept)
            errors["teacher, fine-tuned"] = reference.errors(teacher, frames.held)
        self._save()
        teacher.save(self.directory.teacher)

    def _affordable(self) -> int:
        """Labels in one round."""
        return max(int(LABELLING * self.share / self.label_seconds), FEWEST_LABELS)

    def _rattle(self, rng: np.random.Generator) -> list[Atoms]:
        count = min(max(round(RATTLED * self.share / 60), FEWEST_LABELS), self._affordable())
        starts = [enlarged(self.structures[k]) for k in sample(self.structures, count, 0)[0]]
        frames = [rattled(starts[k % len(starts)], rng) for k in range(count)]
        for frame in frames:
            frame.info = {"config_type": "rattled"}
        # The teacher itself runs as many of the structures as it can take far enough.
        steps = DYNAMICS * self.share / self.label_seconds
        if steps >= len(MELTING) * FEWEST_STEPS:
            logger.info("Round 1: dynamics with the teacher.")
            starts = self._starts(1)[: max(int(steps / (20 * APART)), 1)]
            hot = self.config.temperature, DYNAMICS * self.share, rng, MELTING
            frames += _spaced(explore(starts, self.teacher, *hot).frames, count)
        return frames

    def _explore(self, number: int, rng: np.random.Generator) -> list[Atoms]:
        """Evenly spaced frames tell the error. The error bars choose more from those between."""
        logger.info("Round %d: dynamics with the student.", number)
        student, starts = self._student(number - 1), self._starts(number)
        pool, collapses, picoseconds = explore(
            starts, student, self.config.temperature, DYNAMICS * self.share, rng
        )
        self.progress["dynamics"][str(number)] = [collapses, picoseconds]
        pool.sort(key=lambda x: x.info["config_type"])  # so that a few frames miss no stage
        is_last, count = number > self.rounds, self._affordable()
        even = _spaced(
            pool, max(min(count // 2, len(pool) // (4 if is_last else 2)), 2 * len(STAGES))
        )
        if is_last or (bars := self._bars(number - 1, student)) is None:
            return even
        taken = set(map(id, even))
        cost = (DRAWS + 2) * comparison.seconds_for(starts[0], student, 3)
        # A slow teacher repays a longer search.
        seconds = CHOOSING * self.share * min(max(self.label_seconds / cost, 1), 3)
        rest = _spaced([x for x in pool if id(x) not in taken], max(int(seconds / cost), 3))
        if (more := min(count - len(even), len(rest) // 3)) < 1:
            return even
        chosen = [rest[k] for k in bars.select(rest, more)]
        for frame in chosen:
            frame.info["config_type"] = "uncertain"
        return even + chosen

    def _label(self, number: int) -> list[Atoms]:
        """All labels up to this round, as their file has them."""
        done = sum(x.info["round"] == number for x in self.directory.read_labels())
        queue = self.directory.queue(number)
        frames = read_frames(queue) if queue.stat().st_size else []
        if done < len(frames):
            logger.info("Round %d: the teacher labels %d frames.", number, len(frames) - done)
        for k in tqdm(range(done, len(frames)), "labelling", leave=False, disable=None):
            try:
                energy, forces, stress = evaluate(frame := frames[k], self.teacher)
            except InputError as error:
                raise InputError(
                    f"{queue}, frame {k + 1}: {error} Remove that frame and give --resume, or "
                    "choose another teacher."
                ) from None
            stresses = {"stress": stress} if frame.pbc.all() else {}
            frame.calc = SinglePointCalculator(frame, energy=energy, forces=forces, **stresses)
            frame.info["round"] = number
            self.directory.add_label(frame)
        self._save()
        return [x for x in self.directory.read_labels() if x.info["round"] <= number]

    def _judge(self, number: int, labels: list[Atoms]) -> Report:
        config, student, errors = self.config, self._student(number - 1), {}
        fresh = [x for x in labels if x.info["round"] == number]
        for name in (stage.name(config.temperature) for stage in STAGES):
            if frames := [x for x in fresh if x.info["config_type"] == name]:
                errors[name] = reference.errors(student, frames)
        dynamics = self.progress["dynamics"][str(number)]
        report = Report(config.temperature, config.tolerance, errors, *dynamics)
        logger.info(
            "Round %d: on fresh frames, the student's force error is %.1f%% of the forces%s.",
            *(number, 100 * report.relative_error, ", and it collapsed" * bool(report.collapses)),
        )
        return report

    def _network(self, number: int, report: Report | None) -> dict[str, Any]:
        """The options that say what this round trains. The `report` is of the last student."""
        config = self.config
        # A small student's own error would undo what the user's frames gain.
        size = config.size or ("medium" if self.frames else None)
        if report is None:
            return {"size": size or "small"}
        # The last round gains a little with the same network, and more with a larger new one.
        if number == self.rounds and not size and report.relative_error > config.tolerance:
            logger.info("Round %d: the student becomes of medium size.", number)
            return {"size": "medium"}
        start = self.directory.round(number - 1).model
        options: dict[str, Any] = {"init": str(start.resolve())}
        if config.optimizer == "auto" and not config.lr:
            error = max((x["forces"] for x in report.errors.values()), default=None)
            options["lr"] = multiplier(error, load_potential(start).card)
        return options

    def _train(self, number: int, labels: list[Atoms], options: dict[str, Any]) -> None:
        folder, later = self.directory.round(number), self.rounds - number
        left = self.started + (1 - REPORT) * self.seconds - time.monotonic()
        left -= self.share * ((later + 1) * (DYNAMICS + LABELLING / 2) + later * CHOOSING)
        early = (1 - LAST_TRAINING) / (self.rounds - 1)
        minutes = max(left * early / (later * early + LAST_TRAINING) if later else left, 1) / 60
        write_frames(validation := folder.path / "validation.xyz", labels[::VALIDATING])
        frames = [x for k, x in enumerate(labels) if k % VALIDATING]
        frames += self.frames.kept if self.frames else []
        options = options | {"validation": [validation]}
        logger.info(
            "Round %d: training on %d frames for %.2g minutes.", number, len(frames), minutes
        )
        length = {} if folder.checkpoint.exists() else {"minutes": minutes}
        with quietly(logging.ERROR):  # its remarks are about a user's labels
            try:
                train(frames, folder.path, self.config.training(**options, **length), resume=True)
            except TooShort:
                train(frames, folder.path, self.config.training(**options, epochs=1), resume=True)
        self.directory.publish(number)
        self._save()

    def _finish(self, report: Report, number: int, labels: list[Atoms]) -> Report:
        logger.info("Comparing the student with the teacher.")
        student, path = self._student(number), self.directory.path
        if self.frames:
            found = reference.errors(student, self.frames.held)
            report.reference = self.progress["reference"] | {"student": found}
        last = STAGES[-1].name(report.temperature)
        hot = next((x for x in labels[::-1] if x.info["config_type"] == last), labels[0])
        models = self.teacher, student, self._bars(number, student)
        comparison.compare(report, *models, self.first, hot, REPORT * self.seconds)
        report.draw(path / "report.png")
        write_atomically(path / "report.txt", f"{report.as_text()}\n".encode())
        return report


def _spaced(frames: Sequence[Atoms], count: int) -> list[Atoms]:
    count = min(count, len(frames))
    return [frames[(2 * k + 1) * len(frames) // (2 * count)] for k in range(count)]
