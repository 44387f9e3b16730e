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
    """

    before: Tensor
    active: Tensor
    rate: Tensor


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
        refresh: `(state, options)` -> the blocks' state after work that is done now and then: at
            each of the first `options.refresh` steps, and then once in so many.
        fused: A kernel that updates lists of tensors in place, instead of all the above.
        squares: Whether a gradient whose square overflows makes the step be skipped.
        coupled: Whether weight decay is added to the gradient.
        decay_rate: The rate at which weights decay when the step's rate is 1.
        length: `(inputs, outputs)` -> the direction's length, if it is the same for any weights.
        by_element: Whether a batch is [count, elements, rows, cols], so that the matrices of one
            block can share state. `active` is then [count, elements, 1, 1].
        unblocked: A rule with the same options for parameters that have no blocks, each of which
            it gets as one column. With it, the rule takes every group, and AdamW none.
    """

    name: str
    options: type[Options]
    entries: Stage | None = None
    blocks: Stage | None = None
    scale: Callable[[int, int, Any], float] = lambda inputs, outputs, options: 1.0
    refresh: Callable[[Any, Any], Any] | None = None
    fused: Stage | None = None
    squares: bool = False
    coupled: bool = False
    decay_rate: float = 1.0
    length: Callable[[int, int], float] | None = None
    by_element: bool = False
    unblocked: "Rule | None" = None

    def for_blocks(self, has_blocks: bool) -> "Rule":
        return self if has_blocks else self.unblocked or self
