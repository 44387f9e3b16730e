"""`mace_run_train` with our optimizers: `mlip-muon-mace [--matrix_rule auto] MACE's arguments`."""

import argparse
import sys
from typing import Any
from unittest.mock import patch

from torch import nn

from mlip_muon.optim import SOAP, Auto, Muon
from mlip_muon.optim.groups import split_groups
from mlip_muon.optim.optimizer import BlockOptimizer
from mlip_muon.optim.structure.routing import route

RULES = {"muon": Muon, "soap": SOAP, "auto": Auto}


def _optimizer(
    model: nn.Module, options: dict[str, Any], own: argparse.Namespace
) -> BlockOptimizer:
    """MACE's groups, each split into its matrices and the rest, which keep its rate and decay."""
    groups, is_auto = [], own.matrix_rule == "auto"
    is_asked = own.matrix_skip_tp and not is_auto  # Auto takes it anyway
    include = [{"type": "FullyConnectedTensorProduct"}] if is_asked else None
    routes = {x.parameter: x for x in route(model, include)}
    if is_auto and not options["lr"] > 0:
        raise ValueError(f"--lr is {options['lr']}. Leave it out, or give a positive rate.")
    for group in options["params"]:
        # Both rules take the rate as it is, since stage two sets one rate for every group.
        shared = {"lr": options["lr"]} | {k: v for k, v in group.items() if k != "params"}
        members = [routes[p] for p in group["params"] if p in routes]
        adam = shared | {"betas": options["betas"], "amsgrad": options["amsgrad"]}
        if is_auto:  # its multiplier is MACE's current rate over its first
            adam = shared = shared | {"lr_ratio": 1 / options["lr"]}
        groups += split_groups(members, shared, adam)
    return RULES[own.matrix_rule](groups, lr=options["lr"])


def _refuse(message: str) -> SystemExit:
    """Not an `Exception`, which MACE would swallow before starting afresh."""
    print(f"mlip-muon-mace: {message}", file=sys.stderr)
    return SystemExit(2)


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--matrix_rule", choices=RULES, default="muon")
    parser.add_argument("--matrix_skip_tp", action="store_true")
    own, theirs = parser.parse_known_args()
    try:
        from mace.cli import run_train
        from mace.tools.checkpoint import CheckpointBuilder, CheckpointIO
    except ModuleNotFoundError as error:
        raise _refuse(f"{error}. Install mace-torch in this environment.") from None
    mace_options, mace_restore, mace_read = (
        run_train.get_params_options,
        CheckpointBuilder.load_checkpoint,
        CheckpointIO.load,
    )

    def get_params_options(args: argparse.Namespace, model: nn.Module) -> Any:
        if args.lbfgs or args.optimizer == "schedulefree":
            raise _refuse(
                "--lbfgs and --optimizer schedulefree replace the optimizer. Leave them out."
            )
        try:
            return _optimizer(model, mace_options(args, model), own)
        except ValueError as error:
            raise _refuse(str(error)) from None

    def read(self: Any, path: str, device: Any = None) -> Any:
        try:
            return mace_read(self, path, device)
        except Exception as error:
            raise _refuse(f"cannot read {path} ({error}). Restore it, or move it away.") from None

    def restore(state: Any, checkpoint: dict[str, Any], strict: bool) -> None:
        try:
            state.optimizer.load_state_dict(checkpoint["optimizer"])
            mace_restore(state, checkpoint, strict)
        except (ValueError, RuntimeError) as error:
            raise _refuse(f"cannot restart from this checkpoint. {error}") from None

    with (
        patch.object(sys, "argv", [sys.argv[0], *theirs]),
        patch.object(run_train, "get_params_options", get_params_options),
        patch.object(run_train, "get_optimizer", lambda args, optimizer: optimizer),
        patch.object(CheckpointIO, "load", read),
        patch.object(CheckpointBuilder, "load_checkpoint", staticmethod(restore)),
    ):
        run_train.main()


if __name__ == "__main__":
    main()
