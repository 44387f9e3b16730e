"""The loss of a batch as a module, eager or compiled, for DistributedDataParallel to wrap."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from mlip_muon.data.graph import Graph, Labels
from mlip_muon.potential.compile import SPARE_ATOMS, Compiled, tensors_of, with_spare_frame
from mlip_muon.potential.model import Potential
from mlip_muon.training.loss import loss


class Objective(nn.Module):
    """With `compile`, one graph computes energy, forces, stress, the loss and its gradient."""

    def __init__(self, model: Potential, compile: bool = False) -> None:
        super().__init__()
        self.model = model
        self._tensors = tensors_of(model)
        self._trainable = [name for name, x in self._tensors.items() if x.requires_grad]
        self._compiled = Compiled(self._loss_and_gradients) if compile else None

    def forward(
        self, graph: Graph, labels: Labels, weights: Tensor, emphasis: Tensor | None = None
    ) -> Tensor:
        if emphasis is None:
            emphasis = weights.new_ones(len(graph.volumes), 3)
        if self._compiled is None:
            return loss(self.model(graph), graph, labels, weights, emphasis)
        if min(len(graph.volumes), len(graph.pairs)) < 2 or len(graph.numbers) <= SPARE_ATOMS:
            graph = with_spare_frame(graph)
            spare = (
                x.new_full((n, *x.shape[1:]), torch.nan)
                for x, n in zip(labels, (1, SPARE_ATOMS, 1), strict=True)
            )
            labels = Labels(*map(torch.cat, zip(labels, spare, strict=True)))
            emphasis = torch.cat([emphasis, emphasis[:1]])
        sized = [*graph, *labels, emphasis]
        value, *grads = self._compiled(self._tensors | {"weights": weights}, sized)
        return _Known.apply(value, grads, *(self._tensors[name] for name in self._trainable))

    def _loss_and_gradients(
        self, fixed: dict[str, Tensor], sized: Sequence[Tensor]
    ) -> list[Tensor]:
        weights = fixed.pop("weights")
        graph, labels = Graph(*sized[:5]), Labels(*sized[5:8])
        leaves = {name: fixed[name].detach().requires_grad_() for name in self._trainable}
        prediction = functional_call(self.model, fixed | leaves, (graph,))
        value = loss(prediction, graph, labels, weights, sized[8])
        return [value.detach(), *torch.autograd.grad(value, list(leaves.values()))]


class _Known(torch.autograd.Function):
    """A value whose gradients are already computed."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, grads: list[Tensor], *params: Tensor) -> Tensor:
        ctx.grads = grads
        return value.clone()

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *torch._foreach_mul(ctx.grads, outer.to(ctx.grads[0].dtype))
