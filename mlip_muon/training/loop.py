"""The state of a run, and its steps."""

import copy
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlip_muon.data import Dataset, Graph, Labels
from mlip_muon.data.dataset import on_device
from mlip_muon.optim import SOAP, Auto, Muon
from mlip_muon.optim.optimizer import BlockOptimizer
from mlip_muon.potential import Potential
from mlip_muon.sensitivity.memory import Memory
from mlip_muon.training.config import TrainConfig
from mlip_muon.training.distributed import Team
from mlip_muon.training.loss import loss, term_weights
from mlip_muon.training.metrics import Metrics, as_metrics, error_sums, predictions
from mlip_muon.training.objective import Objective
from mlip_muon.training.schedule import averaging_decay, rate_factor

ADAMW_LR = 0.04
CLASSES = {"soap": SOAP, "muon": Muon}
FINE_TUNING_LR = {"soap": 0.01}  # its own would undo what a model has learned


def make_optimizer(
    model: Potential, config: TrainConfig, keep: Memory | None = None
) -> torch.optim.Optimizer:
    name = config.chosen_optimizer
    options: dict[str, Any] = {"weight_decay": config.weight_decay, **config.soap_options}
    if name == "adamw":
        trainable = [p for p in model.parameters() if p.requires_grad]
        return torch.optim.AdamW(
            trainable, config.lr or ADAMW_LR, (0.9, 0.99), fused=True, **options
        )
    if lr := config.lr or (config.init and FINE_TUNING_LR.get(name)):
        options["lr"] = lr
    if name == "auto":
        options |= {"pretrained": True} if config.init else {}
        return Auto(model, keep=keep, compile=config.compile or None, **options)
    return CLASSES[name](model, compile=bool(config.compile), **options)


@dataclass
class Position:
    epoch: int = 0  # finished epochs
    batch: int = 0  # finished batches of this epoch
    step: int = 0


class Trainer:
    """Weights, their average, the optimizer, and the position in the data."""

    def __init__(
        self,
        objective: Objective,
        optimizer: torch.optim.Optimizer,
        dataset: Dataset,
        indices: np.ndarray,
        config: TrainConfig,
        team: Team,
    ) -> None:
        self.model, self.objective = objective.model.train(), team.wrap(objective)
        self.dataset, self.indices, self.team = dataset, indices, team
        self._weights: list[Tensor] = list(self.model.parameters())
        self.restart(optimizer, config)

    def restart(self, optimizer: torch.optim.Optimizer, config: TrainConfig) -> None:
        """Begin a run from the model's weights as they are. A compiled step is kept."""
        assert config.epochs and config.batch_size and config.averaging is not None  # all is chosen
        self.optimizer, self.config = optimizer, config
        self.epochs, self.batch_size = config.epochs, config.batch_size
        self.averaging = config.averaging
        self.averaged = copy.deepcopy(self.model).eval().requires_grad_(False)
        self.peaks = [group["lr"] for group in optimizer.param_groups]
        self.position = Position()
        # This epoch's sum of the loss, and its steps that were skipped. They stay on the device.
        self.tally = torch.zeros(2, dtype=torch.float64, device=self.team.device)
        self._average: list[Tensor] = list(self.averaged.parameters())

    def epoch(self) -> Iterator[float]:
        """Take the rest of this epoch's steps, and yield the run's progress after each."""
        at, batches = self.position, self.batches(self.position.epoch)
        share = min(self.epochs - at.epoch, 1)  # the last epoch may be a part of one
        taken = batches[: max(round(share * len(batches)), 1)]
        for batch in taken[at.batch :]:
            progress = (at.epoch + share * (at.batch + 0.5) / len(taken)) / self.epochs
            self.set_rate(rate_factor(progress, self.config.warmup))
            self.step(batch)
            at.batch, at.step = at.batch + 1, at.step + 1
            yield (at.epoch + share * at.batch / len(taken)) / self.epochs

    def batches(self, epoch: int) -> list[np.ndarray]:
        order = np.random.default_rng([self.config.seed, epoch]).permutation(self.indices)
        return self.dataset.partition(order, self.batch_size, self.config.batch_edges)

    def set_rate(self, factor: float) -> None:
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            group["lr"] = peak * factor

    def step(self, batch: np.ndarray) -> None:
        (inputs,) = on_device(self._load, [batch], self.team.device)
        self._learn(*inputs)

    def _load(self, batch: np.ndarray) -> tuple[Graph, Labels, Tensor, Tensor]:
        team = self.team
        share = batch[team.rank :: team.size]
        # The processes' gradients are averaged. One with no frame must still take part.
        weights = term_weights(self.dataset.records[batch], self.config.loss_weights)
        weights *= team.size if len(share) else 0
        share = share if len(share) else batch[:1]
        return *self.dataset.batch(share), weights, torch.from_numpy(self.dataset.weights[share])

    def _learn(self, *inputs: Any) -> None:
        self.optimizer.zero_grad()
        value = self.objective(*inputs)
        value.backward()
        skipped = self._optimize()
        with torch.no_grad():
            self.tally += torch.stack([torch.where(skipped, 0, value / self.team.size), skipped])
            decay = averaging_decay(self.position.step, self.averaging)
            torch._foreach_lerp_(self._average, self._weights, 1 - decay)

    def _optimize(self) -> Tensor:
        """Step, and say whether the step was skipped for a gradient that is not finite."""
        optimizer: Any = self.optimizer
        if isinstance(optimizer, BlockOptimizer):
            before = optimizer.skipped_steps
            optimizer.step()
            return optimizer.skipped_steps > before
        norm = torch.nn.utils.get_total_norm([p.grad for p in self._weights if p.grad is not None])
        skipped = ~norm.isfinite()
        optimizer.found_inf = skipped.float()  # what GradScaler sets on a fused optimizer
        optimizer.step()
        return skipped

    def close_epoch(self) -> dict[str, Any]:
        """Move on to the next epoch, and report on this one."""
        at, group = self.position, self.optimizer.param_groups[0]
        total, skipped = self.team.total(self.tally).tolist()
        skipped = round(skipped / self.team.size)
        report = {
            "epoch": at.epoch + 1,
            "step": at.step,
            "lr": float(group.get("rate_in_use", group["lr"])),
            "train_loss": total / (at.batch - skipped) if at.batch > skipped else float("nan"),
            "skipped_steps": skipped,
        }
        at.epoch, at.batch = at.epoch + 1, 0
        self.tally.zero_()
        return report

    def validate(self, indices: np.ndarray) -> Metrics:
        """The averaged model's loss and errors on these frames."""
        team = self.team
        weights = term_weights(self.dataset.records[indices], self.config.loss_weights).to(
            team.device
        )
        total, sums = weights.new_zeros(1), error_sums([]).to(team.device)
        share = indices[team.rank :: team.size]
        emphasis = torch.from_numpy(self.dataset.weights[share]).to(team.device)
        for result in predictions(self.averaged, self.dataset, share):
            frames = len(result[1].volumes)
            total += loss(*result, weights, emphasis[:frames])
            emphasis = emphasis[frames:]
            sums += error_sums([result])
        found = team.total(torch.cat([total, sums.flatten()]))  # the one wait for the device
        return {"loss": found[0].item(), **as_metrics(len(indices), found[1:].view(sums.shape))}

    def state_dict(self) -> dict[str, Any]:
        """Every process must call this."""
        return {
            "model": self.model.state_dict(),
            "averaged": self.averaged.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "peaks": self.peaks,
            "position": asdict(self.position),
            "tally": self.team.total(self.tally.clone()) / torch.tensor([1, self.team.size]),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.averaged.load_state_dict(state["averaged"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.peaks, self.position = state["peaks"], Position(**state["position"])
        self.tally.copy_(state["tally"] * torch.tensor([self.team.leads, 1]))
