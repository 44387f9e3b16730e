"""Train a fast potential on the labels of a slow one."""

from mlip_muon.distillation.config import DistillConfig
from mlip_muon.distillation.report import Report
from mlip_muon.distillation.run import distill
from mlip_muon.distillation.teacher import load_teacher

__all__ = ["DistillConfig", "Report", "distill", "load_teacher"]
