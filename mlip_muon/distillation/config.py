"""The options of a distillation."""

from dataclasses import dataclass
from typing import Any

from mlip_muon.data.config import ReadConfig
from mlip_muon.errors import check_range
from mlip_muon.training.config import TrainConfig


@dataclass(frozen=True, kw_only=True)
class DistillConfig(ReadConfig):
    """The options of a distillation. Those for reading apply to its data.

    Attributes:
        temperature: The highest at which the student will be used, in K.
        minutes: The time for the whole run.
        size: Of the student: small, medium or large. By default it is small, and medium with data
            or if that is not accurate enough.
        tolerance: The greatest force RMSE that is good enough, as a share of the forces' own RMS.
        seed: Of the frames, the dynamics and the student.
        optimizer: The student's: auto, soap, muon or adamw.
        lr: For auto, a multiplier of its own steps. For the others, the peak learning rate.
        device: cpu, cuda, cuda:N, or auto for a GPU if there is one.
    """

    temperature: float = 300.0
    minutes: float = 15.0
    size: str | None = None
    tolerance: float = 0.1
    seed: int = 0
    optimizer: str = "auto"
    lr: float | None = None
    device: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("temperature", self.temperature, 1, 10_000)
        check_range("minutes", self.minutes, 0.05, 1e6)
        check_range("tolerance", self.tolerance, 1e-4, 1)
        self.training(size=self.size)  # which checks the rest

    def training(self, **options: Any) -> TrainConfig:
        """The teacher's labels need none of the checks of a user's."""
        shared = {name: getattr(self, name) for name in ("seed", "optimizer", "lr", "device")}
        return TrainConfig(trust_labels=True, **shared | options)
