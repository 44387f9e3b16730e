"""`mace_run_train` with our optimizers.

`mlip-muon-mace [--matrix_rule auto] [--keep] [--share_optimizer] [MACE's arguments]`
"""

import argparse
import logging
import sys
from typing import Any
from unittest.mock import patch

from ase import Atoms
from torch import Tensor, nn

from mlip_muon.optim import SOAP, Auto, Muon
from mlip_muon.optim.groups import split_groups
from mlip_muon.optim.optimizer import BlockOptimizer
from mlip_muon.optim.rules.soap import SOAPOptions
from mlip_muon.optim.structure.routing import route
from mlip_muon.sensitivity.memory import remember
from mlip_muon.sensitivity.probes import Forces
from mlip_muon.trainers.keeping import drift_line
from mlip_muon.trainers.launcher import NOT_DISTRIBUTED, Launcher

LAUNCHER = Launcher("mlip-muon-mace", "mace-torch", "0.3.17")
RULES = {"muon": Muon, "soap": SOAP, "auto": Auto}


def forces_of(model: Any) -> Forces:
    """`forces(atoms)` of a MACE model's first head, which under replay is the foundation's."""
    from mace import data, tools

    table = tools.AtomicNumberTable(model.atomic_numbers.tolist())

    def forces(atoms: Atoms) -> Tensor:
        frame = data.config_from_atoms(atoms)
        with tools.torch_tools.default_dtype(model.r_max.dtype):
            graph = data.AtomicData.from_config(frame, table, model.r_max.item())
        batch = tools.torch_geometric.Batch.from_data_list([graph]).to(model.r_max.device)
        return model(batch.to_dict(), training=True)["forces"]

    return forces


def _optimizer(
    model: nn.Module, options: dict[str, Any], own: argparse.Namespace, args: argparse.Namespace
) -> BlockOptimizer:
    """MACE's groups, each split into its matrices and the rest, which keep its rate and decay."""
    groups, is_auto = [], own.matrix_rule == "auto"
    include = r"\.skip_tp\." if own.matrix_skip_tp and not is_auto else None  # Auto takes it anyway
    routes = {x.parameter: x for x in route(model, include)}
    if is_auto and not options["lr"] > 0:
        raise ValueError(f"--lr is {options['lr']}. Leave it out, or give a positive rate.")
    for group in options["params"]:
        # Both rules take the rate as it is, since stage two sets one rate for every group.
        shared = {"lr": options["lr"]} | {k: v for k, v in group.items() if k != "params"}
        members = [routes[p] for p in group["params"] if p in routes]
        adam = shared | {"betas": options["betas"], "amsgrad": options["amsgrad"]}
        if own.matrix_rule == "soap":
            adam["anneal"] = SOAPOptions.anneal
        if is_auto:  # its multiplier is MACE's current rate over its first
            is_fresh = group["name"] == "readouts" and not args.foundation_model_readout
            pretrained = args.foundation_model is not None and not is_fresh
            adam = shared = shared | {"lr_ratio": 1 / options["lr"], "pretrained": pretrained}
        groups += split_groups(members, shared, adam)
    if own.share_optimizer:
        return Auto(groups, lr=options["lr"], process_group="world")
    return RULES[own.matrix_rule](groups, lr=options["lr"])


def _read(read: Any, io: Any, path: str, device: Any = None) -> Any:
    try:
        return read(io, path, device)
    except Exception as error:
        raise LAUNCHER.refusal(
            f"cannot read {path} ({error}). Restore it, or move it away."
        ) from None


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
    if optimizer.keep and keywords["rank"] == 0:
        logging.info("Epoch %d: %s", keywords["epoch"], drift_line(optimizer.keep))


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--matrix_rule", choices=RULES)
    parser.add_argument("--keep", action="store_true")
    parser.add_argument("--share_optimizer", action="store_true")
    parser.add_argument("--matrix_skip_tp", action="store_true")
    own, theirs = parser.parse_known_args()
    of_auto = [flag for flag in ("keep", "share_optimizer") if getattr(own, flag)]
    if of_auto and own.matrix_rule not in (None, "auto"):
        raise LAUNCHER.refusal(f"--{of_auto[0]} works with --matrix_rule auto alone. Choose that.")
    if own.matrix_rule is None and not of_auto:
        LAUNCHER.say("it uses Muon. With --matrix_rule auto there is no rate to tune.")
    own.matrix_rule = own.matrix_rule or ("auto" if of_auto else "muon")

    def run(mace_run: Any, args: argparse.Namespace) -> None:
        own.lr = args.lr  # before multihead fine-tuning overwrites it
        if own.share_optimizer and not args.distributed:
            raise LAUNCHER.refusal(NOT_DISTRIBUTED)
        if own.keep and args.foundation_model is None:
            raise LAUNCHER.refusal("--keep is for fine-tuning. Give --foundation_model.")
        if own.keep and not args.foundation_model_readout:
            raise LAUNCHER.refusal(
                "with fresh readouts the model has no forces to keep. Leave out --keep, or "
                "--foundation_model_readout."
            )
        if own.keep and not args.foundation_model_elements:
            LAUNCHER.say(
                "MACE drops the elements that your data lack, and --keep cannot save those. Add "
                "--foundation_model_elements True if you need them."
            )
        mace_run(args)

    def make(mace_options: Any, args: argparse.Namespace, model: nn.Module) -> BlockOptimizer:
        if args.lbfgs or args.optimizer == "schedulefree":
            raise LAUNCHER.refusal(
                "--lbfgs and --optimizer schedulefree replace the optimizer. Leave them out."
            )
        if own.matrix_rule == "auto" and own.lr > 0:
            # Stage two's rate is not overwritten, and must keep its ratio to the first.
            args.swa_lr *= args.lr / own.lr
            if args.swa and args.swa_lr > args.lr:
                LAUNCHER.say(
                    f"stage two will take steps {args.swa_lr / args.lr:.3g} times as long. Leave "
                    "out --lr, or lower --stage_two_lr."
                )
        try:
            optimizer = _optimizer(model, mace_options(args, model), own, args)
            if own.keep and isinstance(optimizer, Auto):  # a restart brings its own, later
                optimizer.keep = remember(model, forces_of(model))
        except ValueError as error:
            raise LAUNCHER.refusal(str(error)) from None
        logging.info("The optimizer is mlip-muon's %s.", type(optimizer).__name__)
        return optimizer

    replacements: dict[str, Any] = {
        "mace.cli.run_train.run": run,
        "mace.cli.run_train.get_params_options": make,
        "mace.cli.run_train.get_optimizer": lambda _, args, optimizer: optimizer,
        "mace.tools.checkpoint.CheckpointIO.load": _read,
        "mace.tools.checkpoint.CheckpointBuilder.load_checkpoint": _restore,
    }
    if of_auto:
        replacements["mace.tools.train.train_one_epoch"] = _epoch
    with LAUNCHER.replacing(replacements), patch.object(sys, "argv", [sys.argv[0], *theirs]):
        sys.modules["mace.cli.run_train"].main()
