"""Our optimizers from MACE's groups and rates, and from its checkpoints."""

import glob
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from torch import nn

from mlip_muon.optim import SOAP, Auto, Muon
from mlip_muon.optim.groups.split import split_groups
from mlip_muon.optim.optimizer import BlockOptimizer
from mlip_muon.optim.rules.soap import SOAPOptions
from mlip_muon.optim.structure.routing import route
from mlip_muon.trainers.keeping import start_options

RULES = {"auto": Auto, "muon": Muon, "soap": SOAP}
STAGE_TWO_LR, STAGE_TWO_SHARE = 1e-3, 0.1  # MACE's default, and that over its default --lr


def peak_rate(options: dict[str, Any]) -> float:
    """The largest among MACE's trainable groups, which `--lr_params_factors` sets apart."""
    groups = [x for x in options["params"] if any(p.requires_grad for p in x["params"])]
    peak = max((x.get("lr", options["lr"]) for x in groups), default=0)
    if not peak > 0:
        raise ValueError(
            "no trainable weight has a positive rate. Check --lr, --lr_params_factors and --freeze."
        )
    return peak


def stage_two_rate(rule: str, stated: float | None, stated_lr: float, peak: float) -> float:
    """`stated` is `--stage_two_lr`, and `stated_lr` the `--lr` before replay overwrote it."""
    if rule != "auto":  # these take MACE's rates as they are
        return min(STAGE_TWO_LR, STAGE_TWO_SHARE * peak) if stated is None else stated
    if stated is None:
        return STAGE_TWO_SHARE * peak
    return peak * (stated / stated_lr if stated < stated_lr else 1)


def make_optimizer(
    model: nn.Module, options: dict[str, Any], own: Namespace, args: Namespace
) -> BlockOptimizer:
    """MACE's groups, each split into its matrices and the rest, which keep its rate and decay."""
    groups, is_auto = [], own.matrix_rule == "auto"
    include = r"\.skip_tp\." if own.matrix_skip_tp and not is_auto else None  # Auto takes it anyway
    routing = route(model, include)
    for group in options["params"]:
        # Both rules take the rate as it is, since stage two sets one rate for every group.
        shared = {"lr": options["lr"]} | {k: v for k, v in group.items() if k != "params"}
        members = [p for p in group["params"] if p in routing.linear]
        adam = shared | {"betas": options["betas"], "amsgrad": options["amsgrad"]}
        if own.matrix_rule == "soap":
            adam["anneal"] = SOAPOptions.anneal
        if is_auto:  # its multiplier is MACE's current rate over its peak
            start = start_options(args.foundation_model is not None)
            if start and group["name"] == "readouts" and not args.foundation_model_readout:
                start = {"pretrained": False}  # they are too small to be recognised as new
            adam = shared = shared | {"lr_ratio": 1 / peak_rate(options)} | start
        groups += split_groups(routing, shared, adam, members)
    if is_auto:
        return Auto(groups, process_group="world" if own.share_optimizer else None)
    return RULES[own.matrix_rule](groups, lr=options["lr"])


def latest_checkpoint(args: Namespace) -> Path | None:
    """The one that `--restart_latest` will load: the last of stage two, or else the last."""
    folder = Path(args.checkpoints_dir or Path(args.work_dir, "checkpoints"))
    stem = f"{args.name}_run-{args.seed}_epoch-"
    found = [
        (bool(match[2]), int(match[1]), path)
        for path in folder.glob(f"{glob.escape(stem)}*.pt")
        if (match := re.fullmatch(r"(\d+)(_swa)?", path.stem.removeprefix(stem)))
    ]
    return max(found)[2] if found else None


def rule_of(state: dict[str, Any]) -> str:
    """Which of our optimizers saved this state. Another's passes for Auto's, which refuses it."""
    rules = {group.get("rule") for group in state["param_groups"]}
    return next((rule for rule in RULES if rule in rules), "auto")
