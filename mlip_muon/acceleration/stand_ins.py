"""The stand-ins for one call of a model, and what they share."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from mlip_muon.acceleration import layer
from mlip_muon.acceleration.features import Features, flat
from mlip_muon.acceleration.graph import Edges, Tiles, edges_of, is_traced, tiles_of
from mlip_muon.acceleration.layer import Layer, Unsupported, is_a, require
from mlip_muon.acceleration.products import Convolution
from mlip_muon.compiler import BuildError

L = TypeVar("L", bound=Layer)


class Hooked(Exception):
    """A hook on a layer expects that layer to run, on tensors. So the whole model runs its own."""


class _Reading:
    """A module's stand-in or the reason for none, while its dtype and its tables stay the same."""

    def __init__(self, cls: type[Layer], module: nn.Module, dtype: torch.dtype) -> None:
        self.dtype, self.result = dtype, _read(cls, module, dtype)
        buffers = list(module.buffers()) if cls.reads_buffers else []
        self.tables = [x.clone() for x in buffers]
        self.versions = _versions(buffers)

    def holds(self, module: nn.Module, dtype: torch.dtype) -> bool:
        if dtype != self.dtype or not self.tables or is_traced():
            return dtype == self.dtype
        buffers = list(module.buffers())
        if (versions := _versions(buffers)) == self.versions:
            return True
        self.versions = versions  # DDP writes the same values before every call
        return all(map(torch.equal, buffers, self.tables))


def _versions(tensors: list[Tensor]) -> list[tuple[int, int]]:
    return [(x.data_ptr(), 0 if x.is_inference() else x._version) for x in tensors]


def _read(cls: type[Layer], module: nn.Module, dtype: torch.dtype) -> Layer | str:
    try:
        require(is_a(module, cls.package, *cls.classes), f"it is a {type(module).__name__}")
        # TorchScript would spend seconds on optimizing a function that is not called again.
        with torch.inference_mode(False), torch.no_grad(), torch.jit.optimized_execution(False):
            return cls(module, dtype)
    except (Unsupported, BuildError) as reason:
        return str(reason)
    except AttributeError as error:
        return f"it is of another version ({error})"


_READINGS: WeakKeyDictionary[nn.Module, _Reading] = WeakKeyDictionary()


def unhooked(module: nn.Module) -> Any:
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks
    if any(hooks) or "forward" in vars(module):
        raise Hooked
    return module


class StandIns:
    """Attributes:
    may_pair: Whether a pair may stand for its two edges. The derivative by one edge's vector
        then falls to the pair, which changes no force and no total stress.
    kinds: [atoms], where atoms of a kind have the same attributes by construction.
    taken: The count of stand-ins of each kind.
    left: The reason for each module that has none.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.is_traced = dtype, is_traced()
        self.may_pair = not self.is_traced
        self.kinds: Tensor | None = None
        self.taken: Counter[str] = Counter()
        self.left: dict[nn.Module, str] = {}
        # By the identity of tensors, which are kept alive beside the result.
        self._edges: dict[tuple[int, ...], tuple[Edges, Any]] = {}
        self._tiles: dict[int, tuple[Tiles, Tensor]] = {}

    def twin(self, module: nn.Module, **children: Callable[..., Any]) -> Any:
        return layer.twin(unhooked(module), **children)

    def read(self, cls: type[L], module: nn.Module) -> L | None:
        reading = _READINGS.get(unhooked(module))
        if not (reading and reading.holds(module, self.dtype)):
            if self.is_traced:  # its tensors have no values to read
                return None
            reading = _READINGS[module] = _Reading(cls, module, self.dtype)
        if isinstance(reading.result, cls):
            self.taken[cls.kind] += 1
            return reading.result
        self.left[module] = str(reading.result)
        return None

    def of(self, cls: type[Layer], module: nn.Module) -> Callable[..., Any]:
        """Takes `Features` or a tensor, and then the atoms' attributes if the module does."""
        found = self.read(cls, module)
        if found is None:
            return lambda x, *attributes: module(flat(x), *attributes)
        return partial(self.call, found, module)

    def call(self, found: Layer, module: nn.Module, x: Any, *attributes: Tensor) -> Any:
        return found(module, x, *map(self._tiles_of, attributes))

    def _tiles_of(self, attributes: Tensor) -> Tiles:
        if id(attributes) not in self._tiles:
            kinds = self.kinds if attributes.requires_grad else attributes.argmax(1)
            tiles = tiles_of(attributes, None if self.is_traced else kinds)
            self._tiles[id(attributes)] = tiles, attributes
        return self._tiles[id(attributes)][0]

    def convolution(
        self, product: nn.Module, network: nn.Module, may_pair: bool = True
    ) -> Callable[..., Features] | None:
        """`(features, harmonics, the network's input, receivers, senders, factor)` -> features."""
        found, network = self.read(Convolution, product), unhooked(network)
        if found is None:
            return None

        def convolve(
            x: Any, y: Tensor, radial: Tensor, to: Tensor, by: Tensor, factor: Tensor | None = None
        ) -> Features:
            key = id(y), id(radial), id(factor), may_pair
            if key not in self._edges:
                odd = found.odd if may_pair and self.may_pair else None
                edges = edges_of(torch.stack([to, by], 1), y, radial, factor, odd)
                self._edges[key] = edges, (y, radial, factor)
            edges = self._edges[key][0]
            return found(x, edges, network(edges.radial))

        return convolve
