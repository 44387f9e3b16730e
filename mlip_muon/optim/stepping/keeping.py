"""Tie what `remember` measured to an optimizer's parameters, and to its stored state."""

import json
import warnings
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from mlip_muon.errors import InputError, check_format
from mlip_muon.optim import _torch
from mlip_muon.optim.stepping.flat import alike
from mlip_muon.optim.stepping.projection import FORMAT, Projection, check_shapes, unpacked

WHOLE_WEIGHTS = "keep needs whole weights on each process. Use DDP in place of fully_shard."


@runtime_checkable
class MemoryLike(Protocol):
    """What the optimizer needs of the result of `remember`."""

    parameters: dict[str, Tensor]
    state: dict[str, Any]


class Keeping:
    """A memory at work in one optimizer.

    Args:
        state: A memory's.
        parameters: Those that it acts on, by the names that the memory has for them.
    """

    def __init__(self, state: dict[str, Any], parameters: Mapping[str, Tensor]) -> None:
        if any(map(_torch.is_sharded, parameters.values())):
            raise InputError(WHOLE_WEIGHTS)
        self.state, self.parameters = state, dict(parameters)
        self._made_for: Any = None

    @classmethod
    def of(cls, keep: MemoryLike, names: Mapping[Tensor, str]) -> "Keeping":
        """`names` has the optimizer's parameters. One that was not remembered moves freely."""
        if not isinstance(keep, MemoryLike):
            raise TypeError(
                f"keep is {keep!r}. Give the result of mlip_muon.remember(model, forces)."
            )
        found, named = unpacked(keep.state), keep.parameters
        if not any(p in names for p in named.values()):
            named = {name: p for p, name in names.items()}
            check_shapes(found, named, "keep")
            warnings.warn(
                "keep was made from another copy of this model, and keep.drift() measures that "
                "copy. To follow this one, call remember or Memory.load with it.",
                stacklevel=4,
            )
        return cls(keep.state, {name: named[name] for name in found})

    def saved(self, names: Mapping[Tensor, str]) -> dict[str, Any]:
        """With the optimizer's name for each parameter, which may have a wrapper's prefix."""
        own = {name: names[p] for name, p in self.parameters.items() if p in names}
        return self.state | {"names": json.dumps(own)}

    @classmethod
    def restored(cls, saved: Mapping[str, Any], names: Mapping[Tensor, str]) -> "Keeping":
        check_format("The state's keep", saved["format"], FORMAT)
        state = dict(saved) | {key: x.cpu() for key, x in saved.items() if isinstance(x, Tensor)}
        named = {name: p for p, name in names.items()}
        pairs = json.loads(str(state.pop("names"))).items()
        parameters = {name: named[own] for name, own in pairs if own in named}
        found = {name: x for name, x in unpacked(state).items() if name in parameters}
        check_shapes(found, parameters, "The state's keep")
        return cls(state, parameters)

    def acts_as(self, other: "Keeping") -> bool:
        mine, theirs = self.state, other.state
        return mine["layout"] == theirs["layout"] and mine["directions"].equal(theirs["directions"])

    @contextmanager
    def around_a_step(self, trained: Container[Tensor]) -> Iterator[None]:
        """`trained` is the same object until the parameters, their device or their dtype change."""
        if trained is not self._made_for:
            found = unpacked(self.state)
            members = {p: found[name] for name, p in self.parameters.items() if p in trained}
            self._projections = [Projection({p: members[p] for p in x}) for x in alike(members)]
            self._made_for = trained
        for projection in self._projections:
            projection.before_a_step()
        yield
        for projection in self._projections:
            projection.after_a_step()
