"""`sevenn` with `Auto`.

`mlip-muon-sevenn input.yaml [--keep] [--share_optimizer] [--no_accelerate] [SevenNet's arguments]`
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn

from mlip_muon.acceleration import accelerate_on_cpu
from mlip_muon.errors import InputError
from mlip_muon.optim import Auto, param_groups
from mlip_muon.trainers.frames import Frames
from mlip_muon.trainers.keeping import drift_line, remember_once, start_options
from mlip_muon.trainers.launcher import NOT_DISTRIBUTED, Launcher
from mlip_muon.trainers.offsets import fit_offsets
from mlip_muon.trainers.processes import is_first_process
from mlip_muon.trainers.report import Report
from mlip_muon.trainers.sevennet_model import compare, forces_of, trained_elements

__all__ = ["forces_of", "main"]

LAUNCHER = Launcher("mlip-muon-sevenn", "sevenn", "0.13.0")
ADAM_LR = 1e-3  # what SevenNet's schedule starts from if the input names no rate


def _optimizer(model: nn.Module, config: dict[str, Any], shares: bool) -> Auto:
    """The schedule keeps its own rates. The multiplier is the current one over the peak."""
    options, schedule = config["optim_param"], config["scheduler_param"]
    lr = peak = float(options.get("lr", ADAM_LR))
    match config["scheduler"].lower():  # the defaults are these schedules' own
        case "cosineannealingwarmuplr":
            lr = peak = schedule.get("max_lr", 0.1)
        case "linearlr":
            peak *= max(schedule.get("start_factor", 1 / 3), schedule.get("end_factor", 1))
    if not peak > 0:
        raise ValueError(f"the peak rate is {peak}. Give a positive one.")
    return Auto(
        param_groups(model, lr=lr, lr_ratio=1 / peak),
        weight_decay=options.get("weight_decay", 0.0),
        process_group="world" if shares else None,
        **start_options(bool(config["continue"]["checkpoint"])),
    )


def _unwrapped(trainer: Any) -> Any:
    return getattr(trainer.model, "module", trainer.model)


def _with_a_shift_for_each_element(read: Any, config: dict[str, Any]) -> Any:
    """By default a SevenNet has one shift for all. A stored optimizer has its state for that."""
    (weights, optimizer, _), _ = found = read(config)
    for name in ("shift", "scale") if optimizer is None else ():
        if (stored := weights[key := f"rescale_atomic_energy.{name}"]).shape == (1,):
            weights[key] = stored.repeat(len(config["_type_map"]))
            config[name] = weights[key].tolist()
    return found


def _restore(
    restore: Any, trainer: Any, weights: Any, optimizer: Any, scheduler: Any, strict: bool
) -> None:
    remedy = "To fine-tune, set reset_optimizer and reset_scheduler to True under continue."
    try:
        restore(trainer, weights, optimizer, scheduler, strict)
    except ValueError as error:
        raise LAUNCHER.refusal(f"cannot continue this checkpoint. {error} {remedy}") from None
    rates = (scheduler or {}).get("base_lrs")
    if rates and len(rates) != len(trainer.optimizer.param_groups):
        raise LAUNCHER.refusal(f"the checkpoint's schedule is of another optimizer. {remedy}")
    # A warm-up sets absolute rates, and the schedule or the optimizer may be of another input.
    if peak := getattr(trainer.scheduler, "base_max_lr", None):
        for group in trainer.optimizer.param_groups:
            group["lr_ratio"] = 1 / peak
    trainer.optimizer.consolidate_state_dict()  # under reset_epoch, it is saved before any step


def _restore_and_remember(
    restore: Any, trainer: Any, weights: Any, optimizer: Any, scheduler: Any, strict: bool
) -> None:
    """The weights come first. An optimizer's state then brings its own memory."""
    _restore(restore, trainer, weights, None, None, strict)
    model = _unwrapped(trainer)
    try:
        trainer.optimizer.keep = remember_once(model, forces_of(model), trained_elements(model))
    except InputError as error:
        raise LAUNCHER.refusal(str(error)) from None
    _restore(restore, trainer, None, optimizer, scheduler, strict)


def _end_of_epoch(step: Any, trainer: Any, *arguments: Any) -> None:
    step(trainer, *arguments)
    # Every process passes here before each epoch's checkpoints, in both modes of training.
    trainer.optimizer.consolidate_state_dict()
    if trainer.optimizer.keep and trainer.rank == 0:
        LAUNCHER.say(drift_line(trainer.optimizer.keep))


def _around_epochs(
    train: Callable[[], Any],
    trainer: Any,
    config: dict[str, Any],
    loaders: dict[str, Any],
    epochs: range,
    folder: Path,
) -> None:
    """Fit the offsets, train, and report on the checkpoint that the user should take."""
    model, start = _unwrapped(trainer), config["continue"]
    if not epochs:
        LAUNCHER.say(
            f"epoch {epochs.start - 1} is reached already, so nothing is trained. To go on, raise "
            "epoch, or set reset_epoch to True under continue."
        )
        return
    frames = {k: Frames(x.dataset, x.collate_fn, x.batch_size, compare) for k, x in loaders.items()}
    lines = []
    if start["checkpoint"]:
        shifts, is_resumed = model.rescale_atomic_energy.shift, not start["reset_optimizer"]
        lines = fit_offsets(model, frames["trainset"], shifts, is_resumed)
        config["shift"] = shifts.tolist()
    if not is_first_process():
        train()
        return
    for line in lines:
        LAUNCHER.say(line)
    name, kind = ("validset", "validation") if "validset" in frames else ("trainset", "training")
    report = Report(model, frames[name], kind)
    best, result = (folder.resolve() / f"checkpoint_{x}.pth" for x in ("best", epochs[-1]))
    earlier = _written(best)
    train()
    if epochs[-1] % config["per_epoch"]:  # SevenNet would lose the epochs since its last checkpoint
        trainer.write_checkpoint(str(result), config=config, epoch=epochs[-1])
    if _written(best) != earlier:
        result = best
    model.load_state_dict(torch.load(result, "cpu", weights_only=False)["model_state_dict"])
    arguments = repr(str(result))
    if model.modal_map:
        arguments += f", modal={frames[name].dataset[0]['data_modality']!r}"
    LAUNCHER.say(report.closing(model, "sevenn.calculator:SevenNetCalculator", arguments))


def _written(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def _epochs(
    train: Any, config: Any, trainer: Any, loaders: Any, first: int, working_dir: str
) -> None:
    run = partial(train, config, trainer, loaders, first, working_dir=working_dir)
    epochs = range(first, config["epoch"] + 1)
    _around_epochs(run, trainer, config, loaders, epochs, Path(working_dir))


def _epochs_v1(
    train: Any, trainer: Any, config: Any, loaders: Any, first: int, new_log: bool, folder: str
) -> None:
    run = partial(train, trainer, config, loaders, first, new_log, folder)
    named = dict(zip(("trainset", "validset"), loaders, strict=True))
    _around_epochs(run, trainer, config, named, range(first, first + config["epoch"]), Path(folder))


def main() -> None:
    config: dict[str, Any] = {}
    flags = "--keep", "--share_optimizer", "--no_accelerate"
    keeps, shares, is_plain = (x in sys.argv for x in flags)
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
        if not is_plain:
            accelerate_on_cpu(trainer.model, quiet=trainer.rank != 0)
        if trainer.rank == 0:
            LAUNCHER.say(f"Auto takes the place of {config['optimizer']}.")

    restore = _restore_and_remember if keeps else _restore
    replacements: dict[str, Any] = {
        "sevenn.parse_input.read_config_yaml": read,
        "sevenn.scripts.processing_continue.processing_continue_v2": _with_a_shift_for_each_element,
        "sevenn.scripts.processing_epoch.processing_epoch_v2": _epochs,
        "sevenn.scripts.processing_epoch.processing_epoch": _epochs_v1,
        "sevenn.train.trainer.Trainer.__init__": start,
        "sevenn.train.trainer.Trainer.load_state_dicts": restore,
        "sevenn.train.trainer.Trainer.scheduler_step": _end_of_epoch,
    }
    with LAUNCHER.replacing(replacements), patch.object(sys, "argv", theirs):
        from sevenn.main import sevenn

        with LAUNCHER.showing_our_log():
            sevenn.main()


if __name__ == "__main__":
    main()
