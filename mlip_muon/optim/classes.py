"""The public optimizers. Their arguments are their rules' options."""

import statistics
from typing import ClassVar

import torch

from mlip_muon.optim import _torch
from mlip_muon.optim.optimizer import BlockOptimizer
from mlip_muon.optim.rules import auto, muon, soap


class Auto(BlockOptimizer, rule=auto.AUTO):
    """The optimizer that needs no tuning. It chooses each block's steps from that block's size.

    Args:
        params: The model. Or groups, from `param_groups`. Or bare parameters, of which the 2-D
            ones are taken as matrices.
        compile: Whether to compile the step, but for the refresh, into one graph.
        process_group: Processes that train one model, under DDP or `fully_shard`. Each then
            computes and stores only its share, so save with `torch.distributed.checkpoint`.
    """

    def _measure(self) -> None:
        """The typical size is the median of the matrices' root mean squares, zeros aside."""
        frozen = [p for p in self._roster.waiting if self._roster.entries[p][None][-1]]
        weights = [p for p in self._matrices() + frozen if _torch.has_values(p)]
        means = (_torch.whole(_torch.local(p), p).square().mean().item() for p in weights)
        sizes = [mean**0.5 for mean in means if 0 < mean < torch.inf]
        for options in self._binding.defaults.matrix, *self.param_groups:
            options["typical_size"] = statistics.median_high(sizes or [1.0])


class Muon(BlockOptimizer, rule=muon.MUON):
    """Muon on every matrix block of a model, and AdamW on the rest.

    Args:
        params: The model. Or groups, from `param_groups`, NequIP or Allegro. Or bare parameters,
            of which the 2-D ones are taken as matrices.
        adam: Options for the rest: `lr` or `lr_ratio`, `weight_decay`, `betas`, `eps`, `amsgrad`.
            With `"rule": "sgd"` they take momentum SGD: `momentum`, `dampening`, `nesterov`.
        compile: Whether to compile the step, into one graph.
    """


class SOAP(BlockOptimizer, rule=soap.SOAP):
    """SOAP on every matrix block of a model, and AdamW on the rest. It is used as `Muon` is.

    Args:
        params: The model, groups or parameters, as for `Muon`.
        adam: Options for the rest, as for `Muon`, and `anneal`. `lr_ratio` is 0.15 by default.
        compile: Whether to compile the step, but for the refresh, into one graph.
    """

    adamw_defaults: ClassVar = {"lr_ratio": 0.15}
