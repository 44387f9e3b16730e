"""Find a model's parameters by type or name, and move them to and from one vector."""

import re
from collections.abc import Iterable, Iterator, Sequence
from math import prod

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mlip_muon.optim._torch import WRAPPERS, scripted_class


def type_name(cls: type | str) -> str:
    """The dotted name of a class, less the prefix that `torch.package` gives its copies."""
    if isinstance(cls, str):
        return cls
    return re.sub(r"^<torch_package_\d+>\.", "", f"{cls.__module__}.{cls.__name__}")


def type_names(module: nn.Module) -> list[str]:
    """The module's class and its bases, most specific first. Scripting does not change them."""
    is_scripted = isinstance(module, torch.jit.RecursiveScriptModule)
    cls = scripted_class(module) if is_scripted else type(module)
    return [cls] if isinstance(cls, str) else [type_name(base) for base in cls.__mro__]


def names_match(wanted: str, actual: str) -> bool:
    """`Linear`, `e3nn.Linear` and `e3nn.o3.Linear` all match `e3nn.o3._linear.Linear`."""
    *path, name = wanted.split(".")
    *actual_path, actual_name = actual.split(".")
    parts = iter(actual_path)
    return (
        name == actual_name and path[:1] in ([], actual_path[:1]) and all(p in parts for p in path)
    )


def is_a(module: nn.Module, cls: type | str) -> bool:
    return any(names_match(type_name(cls), name) for name in type_names(module))


def walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module, parents first, with the prefix of its parameters' names."""
    for wrapper, attribute in WRAPPERS.items():
        if is_a(module, wrapper):
            yield from walk(getattr(module, attribute), prefix)
            return
    yield prefix, module
    for name, child in module.named_children():
        yield from walk(child, f"{prefix}{name}.")


def is_frozen(p: Tensor) -> bool:
    """A tensor that is no `Parameter` may be given its gradient by hand."""
    return isinstance(p, nn.Parameter) and not p.requires_grad


def can_train(p: Tensor) -> bool:
    return not (is_frozen(p) or is_lazy(p))


def places(model: nn.Module) -> Iterator[tuple[str, Tensor, nn.Module, str]]:
    """Each full name of a parameter, the parameter, and the module that has it under a key."""
    for prefix, module in walk(model):
        for key, parameter in module.named_parameters(recurse=False):
            yield prefix + key, parameter, module, key


def named_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Each parameter once, under the first name that it has in the unwrapped model."""
    first: dict[Tensor, str] = {}
    for name, parameter, *_ in places(model):
        first.setdefault(parameter, name)
    return {name: parameter for parameter, name in first.items()}


def _among(model: nn.Module, chosen: set[Tensor]) -> dict[str, Tensor]:
    return {name: p for name, p in named_parameters(model).items() if p in chosen}


def parameters_by_type(model: nn.Module, cls: type | str) -> dict[str, Tensor]:
    """The parameters inside modules of a class, which may be given by name."""
    return _among(model, {p for _, m in walk(model) if is_a(m, cls) for p in m.parameters()})


def parameters_by_name(model: nn.Module, pattern: str | re.Pattern[str]) -> dict[str, Tensor]:
    """The parameters in whose name a regular expression is found."""
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}.") from None
    return _among(model, {p for name, p, *_ in places(model) if regex.search(name)})


def parameter_shapes(parameters: Iterable[Tensor]) -> list[tuple[int, ...]]:
    return [tuple(p.shape) for p in parameters]


def flatten(tensors: Iterable[Tensor]) -> Tensor:
    """A copy of the tensors in one vector."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def unflatten(vector: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Views of `vector` in these shapes: the inverse of `flatten`."""
    sizes = [prod(shape) for shape in shapes]
    if vector.shape != (sum(sizes),):
        raise ValueError(f"The shapes need a vector of {sum(sizes)}, not {list(vector.shape)}.")
    return [part.view(shape) for part, shape in zip(vector.split(sizes), shapes, strict=True)]
