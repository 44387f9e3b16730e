"""NequIP, MACE and SevenNet on our CPU kernels, with the same weights and the same results."""

from mlip_muon.acceleration.model import accelerate, accelerate_on_cpu, accelerated

__all__ = ["accelerate", "accelerate_on_cpu", "accelerated"]
