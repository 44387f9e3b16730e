"""`mace_run_train` with `Auto`, or another of our optimizers.

`mlip-muon-mace [--keep] [--share_optimizer] [--no_accelerate] [--matrix_rule muon|soap] [MACE's]`
"""

import logging
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from mlip_muon.acceleration import accelerate_on_cpu
from mlip_muon.optim import Auto
from mlip_muon.optim.optimizer import BlockOptimizer
from mlip_muon.trainers import mace_model, mace_optimizer
from mlip_muon.trainers.frames import Frames
from mlip_muon.trainers.keeping import drift_line, remember_once
from mlip_muon.trainers.launcher import NOT_DISTRIBUTED, Launcher
from mlip_muon.trainers.mace_model import forces_of
from mlip_muon.trainers.offsets import fit_offsets
from mlip_muon.trainers.report import Report

__all__ = ["forces_of", "main"]

LAUNCHER = Launcher("mlip-muon-mace", "mace-torch", "0.3.17")
REPLAY = "pt_head"
WITH_REPLAY_DATA = "small", "medium", "large"  # the foundations for which MACE fetches its own


def _unreadable(path: Any, error: Exception) -> SystemExit:
    return LAUNCHER.refusal(f"cannot read {path} ({error}). Restore it, or move it away.")


def _read(read: Any, io: Any, path: str, device: Any = None) -> Any:
    try:
        return read(io, path, device)
    except Exception as error:
        raise _unreadable(path, error) from None


def _restore(restore: Any, *_: Any, state: Any, checkpoint: dict[str, Any], strict: bool) -> None:
    try:
        state.optimizer.load_state_dict(checkpoint["optimizer"])
        restore(state, checkpoint, strict)
    except (ValueError, RuntimeError) as error:
        raise LAUNCHER.refusal(f"cannot restart from this checkpoint. {error}") from None


def _epoch(train: Any, **keywords: Any) -> None:
    train(**keywords)
    optimizer = keywords["optimizer"]
    # The first process alone decides whether to save, so all must be ready before it does.
    optimizer.consolidate_state_dict()
    if getattr(optimizer, "keep", None) and keywords["rank"] == 0:
        logging.info("Epoch %d: %s", keywords["epoch"], drift_line(optimizer.keep))


def _parser(build: Any) -> ArgumentParser:
    """With None for the defaults that depend on the run, from a configuration file too."""
    parser = build()
    parser.set_defaults(swa_lr=None, foundation_model_elements=None)
    return parser


def _frames(dataset: Any, loader: Any) -> Frames:
    return Frames(dataset, loader.collate_fn, loader.batch_size, mace_model.compare)


def _check_rule(own: Namespace, remedy: str) -> None:
    for flag in "keep", "share_optimizer":
        if getattr(own, flag) and own.matrix_rule not in (None, "auto"):
            raise LAUNCHER.refusal(f"--{flag} works with Auto alone. {remedy}")


class _Run:
    """What takes the place of MACE's functions, in the order of their calls."""

    def __init__(self, own: Namespace) -> None:
        self.own = own
        self.stored_elements: list[int] | None = None  # if the run is resumed
        self.settled: set[str] = set()  # heads whose E0s are not to be fitted without need
        self.reports: dict[str, Report] = {}  # by head

    def run(self, mace_run: Any, args: Namespace) -> None:
        self._check(args)
        self.args, self.stated_lr = args, args.lr  # replay overwrites that
        if args.restart_latest and (path := mace_optimizer.latest_checkpoint(args)):
            self._follow(path)
        self.own.matrix_rule = self.own.matrix_rule or "auto"
        if args.foundation_model is not None and args.E0s is None:
            # MACE insists on a choice, though either is then fitted.
            has_replay = args.pt_train_file or args.foundation_model in WITH_REPLAY_DATA
            args.E0s = "foundation" if args.multiheads_finetuning and has_replay else "average"
        mace_run(args)
        self._report()

    def _check(self, args: Namespace) -> None:
        if args.lbfgs or args.optimizer == "schedulefree":
            raise LAUNCHER.refusal(
                "--lbfgs and --optimizer schedulefree replace the optimizer. Leave them out."
            )
        if self.own.share_optimizer and not args.distributed:
            raise LAUNCHER.refusal(NOT_DISTRIBUTED)
        if self.own.keep and args.foundation_model is None:
            raise LAUNCHER.refusal("--keep is for fine-tuning. Give --foundation_model.")
        if self.own.keep and not args.foundation_model_readout:
            raise LAUNCHER.refusal(
                "with fresh readouts the model has no forces to keep. Leave out --keep, or "
                "--foundation_model_readout."
            )

    def _follow(self, path: Path) -> None:
        """A resumed run keeps its optimizer and its elements."""
        try:
            stored = torch.load(path, "cpu", weights_only=True)
            rule = mace_optimizer.rule_of(stored["optimizer"])
            self.stored_elements = stored["model"]["atomic_numbers"].tolist()
        except Exception as error:
            raise _unreadable(path, error) from None
        if self.own.matrix_rule not in (None, rule):
            raise LAUNCHER.refusal(
                f"{path} is not of a run with {self.own.matrix_rule}. Leave out --matrix_rule to "
                "resume it, or give a new --name."
            )
        self.own.matrix_rule = rule
        _check_rule(self.own, f"{path} is of a run with {rule}: leave the flag out to resume it.")

    def choose_elements(self, inherit: Any, args: Namespace, foundation: Any) -> Any:
        """`inherit` is the one function that sees the foundation before MACE lists the elements."""
        if args.foundation_model_elements is None:
            has_all = self.stored_elements == foundation.atomic_numbers.tolist()
            args.foundation_model_elements = has_all if self.stored_elements else self.own.keep
        return inherit(args, foundation)

    def model(self, configure: Any, *arguments: Any) -> Any:
        model, outputs = configure(*arguments)
        _, _, given, foundation, _, _, heads = arguments
        if foundation is not None and outputs["energy"]:
            for head in heads:
                is_replay = head.head_name == REPLAY  # it has the foundation's E0s already
                if not is_replay:
                    mace_model.inherit_shifts(model, foundation, head, given)
                if is_replay or self.stored_elements or mace_model.has_stated_atoms(head):
                    self.settled.add(head.head_name)
        return model, outputs

    def optimizer(self, mace_options: Any, args: Namespace, model: nn.Module) -> BlockOptimizer:
        try:
            options = mace_options(args, model)
            rates = args.swa_lr, self.stated_lr, mace_optimizer.peak_rate(options)
            args.swa_lr = mace_optimizer.stage_two_rate(self.own.matrix_rule, *rates)
            optimizer = mace_optimizer.make_optimizer(model, options, self.own, args)
            if self.own.keep and isinstance(optimizer, Auto):  # a restart brings its own, later
                optimizer.keep = remember_once(model, forces_of(model))
        except ValueError as error:
            raise LAUNCHER.refusal(str(error)) from None
        logging.info("The optimizer is mlip-muon's %s.", type(optimizer).__name__)
        return optimizer

    def train(self, train: Any, **keywords: Any) -> None:
        model, loader = keywords["model"], keywords["train_loader"]
        if not self.own.no_accelerate:
            accelerate_on_cpu(model, quiet=keywords["rank"] != 0)
        heads = keywords["valid_loaders"] if keywords["output_args"]["energy"] else {}
        for k, (head, validation) in enumerate(heads.items()):
            if self.args.foundation_model is not None:
                frames = _frames(loader.dataset.datasets[k], loader)
                shifts = mace_model.shifts_of(model)[k]
                for line in fit_offsets(model, frames, shifts, head in self.settled):
                    logging.info("Head %s: %s", head, line)
            if keywords["rank"] == 0 and head != REPLAY:
                frames = _frames(validation.dataset, validation)
                self.reports[head] = Report(model, frames, "validation")
        train(**keywords)

    def _report(self) -> None:
        args = self.args
        if not self.reports:
            return
        stage = "_stagetwo" if args.swa and args.start_swa < args.max_num_epochs else ""
        path = Path(args.model_dir, f"{args.name}{stage}.model").resolve()
        saved = torch.load(path, args.device, weights_only=False)  # as this run has just written it
        for head, report in self.reports.items():
            arguments = f"{str(path)!r}, device={args.device!r}"
            arguments += f", head={head!r}" if len(saved.heads) > 1 else ""
            LAUNCHER.say(report.closing(saved, "mace.calculators:MACECalculator", arguments))


def main() -> None:
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--matrix_rule", choices=mace_optimizer.RULES)
    parser.add_argument("--keep", action="store_true")
    parser.add_argument("--share_optimizer", action="store_true")
    parser.add_argument("--matrix_skip_tp", action="store_true")
    parser.add_argument("--no_accelerate", action="store_true")
    own, theirs = parser.parse_known_args()
    _check_rule(own, "Leave out --matrix_rule.")
    run, script = _Run(own), "mace.cli.run_train"
    replacements: dict[str, Any] = {
        f"{script}.tools.build_default_arg_parser": _parser,
        f"{script}.run": run.run,
        f"{script}.inherit_magnetic_hyperparameters_from_foundation": run.choose_elements,
        f"{script}.configure_model": run.model,
        f"{script}.get_params_options": run.optimizer,
        f"{script}.get_optimizer": lambda _, args, optimizer: optimizer,
        f"{script}.tools.train": run.train,
        "mace.tools.train.train_one_epoch": _epoch,
        "mace.tools.checkpoint.CheckpointIO.load": _read,
        "mace.tools.checkpoint.CheckpointBuilder.load_checkpoint": _restore,
    }
    with LAUNCHER.replacing(replacements), patch.object(sys, "argv", [sys.argv[0], *theirs]):
        sys.modules[script].main()
