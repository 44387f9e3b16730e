"""What a rule is made of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from mlip_muon.optim.rules.options import Options


class Step(NamedTuple):
    """What a rule is told about the step.

    Attributes:
        before: The steps that its group has taken before this one. A scalar.
        active: 1, or 0 in a skipped step. For a batch it is [count, 1, 1], and is also 0 for a
            block whose gradient is zero.
        rate: By which the engine will multiply the direction. A scalar.
        scale: For a `Pace`, the further factor on each matrix's direction. It is negative.
    """

    before: Tensor
    active: Tensor
    rate: Tensor
    scale: Tensor | float = -1.0


class NoState(NamedTuple):
    pass


class Stage(NamedTuple):
    """`init(weights, options)` gives the state, a named tuple whose fields are tensors or None.
    For a batch it is `init(weights, entries, options)`, where `entries`, [count, 1, 1], counts
    each block's entries that are not padding.

    `update(*inputs, state, step, options)` gives an output and the next state. The engine keeps
    the old state where `step.active` is 0. That costs two passes over memory, so a rule may
    instead write a field in place, leave its bits where `active` is 0, and return the same tensor.
    The engine may overwrite the output of `Rule.blocks`, which must then not be such a field.
    """

    update: Callable[..., tuple[Any, Any]]
    init: Callable[..., Any] = lambda *_: NoState()


class Pace(NamedTuple):
    """Work on one number for each matrix. It is done for all batches at once, on [matrices, 1, 1].

    Attributes:
        init: As a batch's. It gives fields of [count, elements, 1, 1], to be written in place.
        before: `(lengths of the gradients, state, step, options)` -> a tuple of such numbers, which
            `Rule.blocks` gets after the gradient. That then gives a direction and more numbers.
        after: `(those numbers, what `before` gave, state, step, options)` -> a factor.
    """

    init: Callable[..., Any]
    before: Callable[..., Any]
    after: Callable[..., Tensor]


def _first_and_periodic(calls: Any, options: Any) -> Any:
    return (calls < options.refresh) | (calls % options.refresh == 0)


@dataclass(frozen=True)
class Rule:
    """The weights move by −rate × scale × direction. No function may read a tensor's value.

    Attributes:
        name: In the plan and in stored states.
        options: Its options.
        entries: Works on one vector of all gradients, which it may overwrite, and gives a tuple of
            such vectors. Its state has each parameter's shape.
        blocks: Takes the gradient, or what `entries` gave, in batches of [count, rows, cols] with
            rows ≤ cols, and gives the direction. Smaller blocks are padded with zeros, and own the
            leading corner of each field of the state. Without it, `entries` gives the direction.
        scale: `(inputs, outputs, options)` -> the factor on a block's direction.
        refresh: `(state, options)` -> the blocks' state after work that is done now and then.
        is_due: `(earlier steps, options)` -> whether it is now. The count may be a tensor.
        fused: A kernel that updates lists of tensors in place, instead of all the above.
        squares: Whether a gradient whose square overflows makes the step be skipped.
        coupled: Whether weight decay is added to the gradient.
        decay_rate: The rate at which weights decay when the step's rate is 1.
        length: `(inputs, outputs)` -> the direction's length, if it is the same for any weights.
        pace: What comes before and after `blocks`. With it, a batch is
            [count, elements, rows, cols], so that a block's matrices can share state.
        longest: `(count, inputs, outputs, options)` -> the most inputs and outputs of a tile.
        max_side: `(options)` -> the longest side that has a basis, for a rule that rotates.
        unblocked: A rule with the same options for parameters that have no blocks, each of which
            it gets as one column. With it, the rule takes every group, and AdamW none.
    """

    name: str
    options: type[Options]
    entries: Stage | None = None
    blocks: Stage | None = None
    scale: Callable[[int, int, Any], float] = lambda inputs, outputs, options: 1.0
    refresh: Callable[[Any, Any], Any] | None = None
    is_due: Callable[[Any, Any], Any] = _first_and_periodic
    fused: Stage | None = None
    squares: bool = False
    coupled: bool = False
    decay_rate: float = 1.0
    length: Callable[[int, int], float] | None = None
    pace: Pace | None = None
    longest: Callable[[int, int, int, Any], tuple[int, int]] | None = None
    max_side: Callable[[Any], int] | None = None
    unblocked: "Rule | None" = None

    @property
    def by_element(self) -> bool:
        return self.pace is not None

    def for_blocks(self, has_blocks: bool) -> "Rule":
        return self if has_blocks else self.unblocked or self
