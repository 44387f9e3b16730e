"""The interface between the mathematics and the stepper."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from mlip_muon.optim.rules.options import Options

RuleOptions = TypeVar("RuleOptions", bound=Options)


class Step(NamedTuple):
    """Scalars on the device."""

    count: Tensor  # type: ignore[assignment]  # of the steps that were taken before this one
    taken: Tensor  # 1; or 0 in a skipped step, whose gradient and scheduled options are 0 too
    rate: Tensor  # by which the stepper will multiply the update
    last_rate: Tensor  # of the last step that was taken, or 0


class Piece(NamedTuple):
    """Where a part of a block lies in the vector, and where in the block."""

    offset: int
    per_element: int  # a stride, as `down` and `across` are
    rows: int
    cols: int
    down: int
    across: int
    top: int
    left: int


class Blocks(Protocol):
    """What a rule steps. A vector is [entries], and numbers are [matrices].

    A batch is [count, elements, rows, cols] with rows ≤ cols, and is padded with zeros. State is
    stored under its `key`, and starts at zero.
    """

    states: list[Any]  # what `Rule.init` gave for each batch
    elements: tuple[int, ...]  # the model's atomic numbers, if it says them

    def gather(self, vector: Tensor) -> list[Tensor]:
        """New batches of its entries."""

    def scatter(self, batches: Sequence[Tensor], factors: Tensor | None, vector: Tensor) -> None:
        """Scale each matrix of the batches in place, and write them into the vector."""

    def pieces(self) -> list[list[tuple[tuple[int, int], list[Piece]]]]:
        """For a kernel that gathers: by batch, each block's rows and columns, and its pieces."""

    def split(self, numbers: Tensor) -> list[Tensor]:
        """[..., matrices] -> [..., count, elements, 1, 1] for each batch."""

    def by_shape(self, function: Callable[[int, int], float]) -> Tensor:
        """Numbers, from each matrix's inputs and outputs."""

    def is_nonzero(self, vector: Tensor) -> Tensor:
        """Numbers, 1 or 0."""

    def views(self, vector: Tensor) -> list[Tensor]:
        """Each parameter's part."""

    def entry_state(self, key: str, dtype: torch.dtype | None = None) -> Tensor: ...

    def matrix_state(self, key: str) -> Tensor: ...

    def parameter_state(self, key: str) -> Tensor: ...


class Rule(Generic[RuleOptions]):
    """The weights move by −rate × update. No method may read a tensor's value.

    State is written in place, and must keep its bits in a skipped step: average it with a share
    that is multiplied by `step.taken`, or by whether the block has a gradient.
    """

    name: ClassVar[str]  # in the plan and in stored states
    options_type: ClassVar[type[Options]]
    stored_as: ClassVar[dict[str, str]] = {}  # the keys of `init`'s fields, where they differ
    squares_gradient: ClassVar = False  # if so, a square that overflows skips the step
    # How fast weights decay at a rate of 1. With None, the decay is added to the gradient.
    decay_rate: ClassVar[float | None] = 1.0
    # The rule for parameters with no blocks, each as one column. With it, AdamW takes none, and
    # the elements of a block lie along a batch's second axis, so that they can share state.
    entrywise: ClassVar["type[Rule[Any]] | None"] = None
    norms: Tensor | None = None  # of each matrix's update, if they do not follow the weights

    def __init__(self, blocks: Blocks, weights: Tensor, options: RuleOptions) -> None:
        self.blocks, self.options = blocks, options

    @classmethod
    def init(cls, batch: Tensor, options: RuleOptions) -> Any:
        """A batch's state: a named tuple of [count, ...] or None. A block owns a leading corner."""
        return ()

    def update(self, grad: Tensor, step: Step) -> None:
        """Overwrite the gradient, a vector, with the update."""
        raise NotImplementedError

    def use_kernel(self) -> bool:
        """Take a kernel for the work on matrices from now on, if there is one for the device."""
        return False

    def is_refresh_due(self, steps: Any) -> Any:
        """After so many steps, which may be a tensor."""
        return False

    def refresh(self, is_due: Tensor) -> None:
        """The work that is done now and then. It changes nothing if `is_due` is 0, not 1."""

    @classmethod
    def tile(cls, inputs: int, outputs: int) -> tuple[int, int]:
        """The most inputs and outputs of a piece that is taken as a block of its own."""
        return inputs, outputs

    @classmethod
    def for_blocks(cls, has_blocks: bool) -> "type[Rule[Any]]":
        return cls if has_blocks else cls.entrywise or cls
