"""The shape of an update rule, and the flat buffers that most rules work on."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from mlip_muon.optim.parameters import parameter_shapes, unflatten
from mlip_muon.optim.plan import Entry

Options = Mapping[str, Any]
SPARE = 32  # zeros at the end of a flat vector, and so the longest run that is moved as one


class Rule:
    """The update of those parameters of one group that share a device and a dtype.

    A step calls `prepare` on every rule, then `advance` on every rule, then `apply`. `ok` is a
    boolean scalar on the device; where it is false, weights and state must keep their bits.

    Attributes:
        state: Each parameter's state. These tensors are written in place and never replaced.
    """

    defaults: ClassVar[dict[str, Any]]
    # Options that are read at every step. A change of any other builds the rule anew.
    scheduled: ClassVar[tuple[str, ...]] = ("lr", "lr_ratio", "anneal", "weight_decay", "momentum")

    def __init__(self, params: list[Tensor], entries: Sequence[Entry], options: Options) -> None:
        self.params, self.entries = params, entries
        self.device, self.dtype = params[0].device, params[0].dtype
        self.state: list[dict[str, Tensor]] = [{} for _ in params]

    def reset(self, state: dict[str, Tensor]) -> None:
        """Return one parameter's state to what it was at the start."""
        torch._foreach_zero_(list(state.values()))

    def prepare(self, grads: list[Tensor | None], options: Options, calls: int) -> Tensor:
        """Take the gradients, and return a scalar that is finite only if they can be used.

        `calls` counts the steps before this one, skipped ones too.
        """
        raise NotImplementedError

    def advance(self, ok: Tensor) -> None:
        """The mathematics, on tensors alone. This is the part that is compiled."""

    def apply(self, ok: Tensor) -> None:
        """Write the weights."""
        raise NotImplementedError


def rate(options: Options) -> Any:
    return options["lr"] * options.get("lr_ratio", 1.0)


class FlatRule(Rule):
    """A rule whose `advance` turns `buffer` from the gradient into the change of the weights.

    Scheduled options live in tensors, so that their change recompiles nothing.
    """

    decoupled: ClassVar[bool] = True

    def __init__(self, params: list[Tensor], entries: Sequence[Entry], options: Options) -> None:
        super().__init__(params, entries, options)
        self.buffer, self.views = self.new_flat()
        self.velocity = self.new_state("momentum_buffer")
        self.lr, self.momentum, self.weight_decay = (self.buffer.new_zeros(()) for _ in range(3))
        self._written: dict[str, float] = {}

    def new_flat(self, dtype: torch.dtype | None = None) -> tuple[Tensor, list[Tensor]]:
        """A zero vector with spare entries, and its views in the parameters' shapes."""
        size = sum(p.numel() for p in self.params)
        flat = torch.zeros(size + SPARE, dtype=dtype or self.dtype, device=self.device)
        return flat, unflatten(flat[:-SPARE], parameter_shapes(self.params))

    def new_state(self, key: str, dtype: torch.dtype | None = None) -> Tensor:
        flat, views = self.new_flat(dtype)
        for state, view in zip(self.state, views, strict=True):
            state[key] = view
        return flat

    def prepare(self, grads: list[Tensor | None], options: Options, calls: int) -> Tensor:
        self._write("lr", rate(options))
        self._write("momentum", options["momentum"])
        self._write("weight_decay", options["weight_decay"])
        self._present = [k for k, grad in enumerate(grads) if grad is not None]
        # One graph serves all: what has no gradient is computed too, and then put back.
        self._idle = [t for k, g in enumerate(grads) if g is None for t in self.state[k].values()]
        if self._idle:
            self._kept = torch._foreach_mul(self._idle, True)
            self.buffer.zero_()
        if self._present:
            torch._foreach_copy_(self._chosen(self.views), self._chosen(grads))
        return self.magnitude()

    def magnitude(self) -> Tensor:
        least, most = self.buffer.aminmax()
        return least + most

    def apply(self, ok: Tensor) -> None:
        if self._idle:
            torch._foreach_copy_(self._idle, self._kept)
        if self._present:
            params = self._chosen(self.params)
            if self.decoupled and self._written["weight_decay"]:
                torch._foreach_mul_(params, 1 - ok * self.lr * self.weight_decay)
            torch._foreach_add_(params, self._chosen(self.views))

    def _chosen(self, items: list[Any]) -> list[Any]:
        return items if len(self._present) == len(items) else [items[k] for k in self._present]

    def _write(self, name: str, value: Any) -> None:
        """`fill_` needs no transfer from the host. A tensor is copied inside a captured graph."""
        if isinstance(value, Tensor):
            getattr(self, name).copy_(value)
            self._written.pop(name, None)
        elif self._written.get(name) != value:
            getattr(self, name).fill_(value)
            self._written[name] = value
