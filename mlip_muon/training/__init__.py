"""Train and evaluate a potential."""

from mlip_muon.training.config import TrainConfig
from mlip_muon.training.report import evaluate
from mlip_muon.training.run import train

__all__ = ["TrainConfig", "evaluate", "train"]
