"""`sevenn` with `Auto`: `mlip-muon-sevenn input.yaml [SevenNet's arguments]`."""

from typing import Any

from torch import nn

from mlip_muon.optim import Auto, param_groups
from mlip_muon.trainers.launcher import Launcher

LAUNCHER = Launcher("mlip-muon-sevenn", "sevenn", "0.13.0")
ADAM_LR = 1e-3  # what SevenNet's schedule starts from if the input names no rate


def _optimizer(model: nn.Module, config: dict[str, Any]) -> Auto:
    """The schedule keeps its own rates. The multiplier is the current one over the peak."""
    options = config["optim_param"]
    lr = options.get("lr", ADAM_LR)
    warms_up = config["scheduler"].lower() == "cosineannealingwarmuplr"
    peak = config["scheduler_param"].get("max_lr", 0.1) if warms_up else lr
    if not peak > 0:
        raise ValueError(f"the peak rate is {peak}. Give a positive one.")
    return Auto(
        param_groups(model, *[{"lr_ratio": 1 / peak}] * 2),
        lr,
        weight_decay=options.get("weight_decay", 0.0),
        pretrained=bool(config["continue"]["checkpoint"]),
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


def main() -> None:
    config: dict[str, Any] = {}

    def read(sevenn_read: Any, *arguments: Any, **keywords: Any) -> Any:
        parts = sevenn_read(*arguments, **keywords)
        config.update(parts[1])  # the training section
        return parts

    def start(init: Any, trainer: Any, model: nn.Module, *arguments: Any, **keywords: Any) -> None:
        try:
            optimizer = _optimizer(model, config)
        except ValueError as error:
            raise LAUNCHER.refusal(str(error)) from None
        keywords["optimizer_cls"] = lambda *_, **__: optimizer
        init(trainer, model, *arguments, **keywords)
        if trainer.rank == 0:
            LAUNCHER.say(f"Auto takes the place of {config['optimizer']}.\n{optimizer.plan}")

    replacements: dict[str, Any] = {
        "sevenn.parse_input.read_config_yaml": read,
        "sevenn.train.trainer.Trainer.__init__": start,
        "sevenn.train.trainer.Trainer.load_state_dicts": _restore,
    }
    with LAUNCHER.replacing(replacements):
        from sevenn.main import sevenn

        sevenn.main()


if __name__ == "__main__":
    main()
