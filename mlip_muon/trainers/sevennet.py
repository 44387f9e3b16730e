"""`sevenn` with `Auto`.

`mlip-muon-sevenn input.yaml [--keep] [--share_optimizer] [SevenNet's arguments]`
"""

import sys
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from ase import Atoms
from torch import Tensor, nn

from mlip_muon.errors import InputError
from mlip_muon.optim import Auto, param_groups
from mlip_muon.sensitivity.memory import remember
from mlip_muon.sensitivity.probes import Forces
from mlip_muon.trainers.keeping import drift_line, in_training_mode
from mlip_muon.trainers.launcher import NOT_DISTRIBUTED, Launcher

LAUNCHER = Launcher("mlip-muon-sevenn", "sevenn", "0.13.0")
ADAM_LR = 1e-3  # what SevenNet's schedule starts from if the input names no rate


def forces_of(model: Any) -> Forces:
    """`forces(atoms)` of a SevenNet model."""
    from sevenn.atom_graph_data import AtomGraphData
    from sevenn.train.dataload import unlabeled_atoms_to_graph

    if model.modal_map:
        raise InputError(
            "this SevenNet has several modalities, and it is open which one to keep. Write a "
            "forces(atoms) that chooses one, for remember."
        )

    def forces(atoms: Atoms) -> Tensor:
        graph = AtomGraphData.from_numpy_dict(unlabeled_atoms_to_graph(atoms, model.cutoff))
        takes_batches = model.is_batch_data
        model.set_is_batch_data(False)
        try:
            with in_training_mode(model):
                return model(graph.to(next(model.parameters()).device))["inferred_force"]
        finally:
            model.set_is_batch_data(takes_batches)

    return forces


def _optimizer(model: nn.Module, config: dict[str, Any], shares: bool) -> Auto:
    """The schedule keeps its own rates. The multiplier is the current one over the peak."""
    options = config["optim_param"]
    lr = options.get("lr", ADAM_LR)
    warms_up = config["scheduler"].lower() == "cosineannealingwarmuplr"
    peak = config["scheduler_param"].get("max_lr", 0.1) if warms_up else lr
    if not peak > 0:
        raise ValueError(f"the peak rate is {peak}. Give a positive one.")
    return Auto(
        param_groups(model, *[{"lr_ratio": 1 / peak}] * 2),
        peak,  # a warm-up sets its own rates
        weight_decay=options.get("weight_decay", 0.0),
        pretrained=bool(config["continue"]["checkpoint"]),
        process_group="world" if shares else None,
    )


def _restore(
    restore: Any, trainer: Any, weights: Any, optimizer: Any, scheduler: Any, strict: bool
) -> None:
    remedy = "To fine-tune, set reset_optimizer and reset_scheduler to True under continue."
    rates = (scheduler or {}).get("base_lrs")
    if rates and len(rates) != len(trainer.optimizer.param_groups):
        raise LAUNCHER.refusal(f"the checkpoint's schedule is of another optimizer. {remedy}")
    try:
        restore(trainer, weights, optimizer, scheduler, strict)
    except ValueError as error:
        raise LAUNCHER.refusal(f"cannot continue this checkpoint. {error} {remedy}") from None
    trainer.optimizer.consolidate_state_dict()  # under reset_epoch, it is saved before any step


def _restore_and_remember(
    restore: Any, trainer: Any, weights: Any, optimizer: Any, scheduler: Any, strict: bool
) -> None:
    """The weights come first. An optimizer's state then brings its own memory."""
    _restore(restore, trainer, weights, None, None, strict)
    model = getattr(trainer.model, "module", trainer.model)
    try:
        trainer.optimizer.keep = remember(trainer.model, forces_of(model))
    except InputError as error:
        raise LAUNCHER.refusal(str(error)) from None
    _restore(restore, trainer, None, optimizer, scheduler, strict)


def _end_of_epoch(step: Any, trainer: Any, *arguments: Any) -> None:
    step(trainer, *arguments)
    # Every process passes here before each epoch's checkpoints, in both modes of training.
    trainer.optimizer.consolidate_state_dict()
    if trainer.optimizer.keep and trainer.rank == 0:
        LAUNCHER.say(drift_line(trainer.optimizer.keep))


def main() -> None:
    config: dict[str, Any] = {}
    flags = "--keep", "--share_optimizer"
    keeps, shares = (x in sys.argv for x in flags)
    theirs = [x for x in sys.argv if x not in flags]

    def read(sevenn_read: Any, *arguments: Any, **keywords: Any) -> Any:
        parts = sevenn_read(*arguments, **keywords)
        config.update(parts[1])  # the training section
        if keeps and not config["continue"]["checkpoint"]:
            raise LAUNCHER.refusal("--keep is for fine-tuning. Give a checkpoint under continue.")
        if shares and not dist.is_initialized():
            raise LAUNCHER.refusal(NOT_DISTRIBUTED)
        return parts

    def start(init: Any, trainer: Any, model: nn.Module, *arguments: Any, **keywords: Any) -> None:
        try:
            optimizer = _optimizer(model, config, shares)
        except ValueError as error:
            raise LAUNCHER.refusal(str(error)) from None
        keywords["optimizer_cls"] = lambda *_, **__: optimizer
        init(trainer, model, *arguments, **keywords)
        if shares:  # or the first process of every node would save, and all but one only a share
            trainer.rank = dist.get_rank()
        if trainer.rank == 0:
            LAUNCHER.say(f"Auto takes the place of {config['optimizer']}.\n{optimizer.plan}")

    replacements: dict[str, Any] = {
        "sevenn.parse_input.read_config_yaml": read,
        "sevenn.train.trainer.Trainer.__init__": start,
        "sevenn.train.trainer.Trainer.load_state_dicts": _restore_and_remember
        if keeps
        else _restore,
    }
    if keeps or shares:
        replacements["sevenn.train.trainer.Trainer.scheduler_step"] = _end_of_epoch
    with LAUNCHER.replacing(replacements), patch.object(sys, "argv", theirs):
        from sevenn.main import sevenn

        sevenn.main()


if __name__ == "__main__":
    main()
