"""A second device with real values, which refuses to mix with the CPU where CUDA does.

It says nothing of speed, races or capture, and code that asks for "cuda" by name is not reached.
Importing this changes torch for good, so it needs a process of its own.
"""

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("emulated")
torch._C._set_only_lift_cpu_tensors(True)  # or `torch.tensor(device=)` would pass the mode by
torch.autograd.set_multithreading_enabled(False)

DEVICE = torch.device("emulated:0")
COPIES = {"copy_", "_foreach_copy_", "_to_copy", "_has_compatible_shallow_copy_type"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
TAKE_SCALARS = {"fill_", "masked_fill", "masked_fill_", "_foreach_mul", "_foreach_mul_", *INDEXING}
READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_linalg_check_errors"}


class Emulated(Tensor):
    """Its values are those of `held`, on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = held.shape, held.stride(), held.storage_offset()
        self = Tensor._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=DEVICE)
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError(f"{func} was called outside `Emulation`.")

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        self.held = other.held

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"Emulated({self.held})"

    def __reduce_ex__(self, protocol):
        """A file holds it as if it were to be loaded with `map_location="cpu"`."""
        return self.held.__reduce_ex__(protocol)


def mapped(function, x):
    """Over the tensors in nested lists and tuples. torch's pytrees would take most of the time."""
    if isinstance(x, list | tuple):
        return type(x)([mapped(function, y) for y in x])
    return function(x) if isinstance(x, Tensor) else x


def tensors_in(x):
    found = []
    mapped(found.append, x)
    return found


def unwrapped(x):
    return x.held if isinstance(x, Emulated) else x


def check_devices(func, args, kwargs):
    """For a call that has tensors on both devices."""
    name = func._opname
    if name in COPIES:
        return
    if name in INDEXING and isinstance(args[0], Emulated):  # indices may be on the CPU
        args = args[0], *args[2:]
    takes_scalars = torch.Tag.pointwise in func.tags or name in TAKE_SCALARS
    written = tensors_in([args[0] if name.endswith("_") else None, kwargs.get("out")])
    for x in tensors_in([args, *kwargs.values()]):
        is_scalar = takes_scalars and not x.ndim and all(x is not y for y in written)
        if not (isinstance(x, Emulated) or is_scalar):
            raise RuntimeError(f"{func} got tensors on two devices, {DEVICE} and {x.device}.")


class Emulation(TorchDispatchMode):
    """`reads` names each operator for which the host would have waited for the device."""

    def __init__(self):
        super().__init__()
        self.reads = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and the guard against it is slow

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func._opname
        asked, has_input = kwargs.get("device"), Emulated in types
        has_result = asked.type == DEVICE.type if asked else has_input
        if not (has_input or has_result):
            return func(*args, **kwargs)
        given = tensors_in([args, *kwargs.values()])
        if has_input and not all(isinstance(x, Emulated) for x in given):
            check_devices(func, args, kwargs)
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"{func} got a generator of the CPU's for {DEVICE}.")
        is_copied_back = name == "copy_" and not isinstance(args[0], Emulated)
        is_masked = name in INDEXING and any(x.dtype == torch.bool for x in tensors_in(args[1]))
        if name in READS or is_copied_back or is_masked or not has_result:
            self.reads.append(name)

        kwargs = {key: mapped(unwrapped, x) for key, x in kwargs.items()}
        found = func(*mapped(unwrapped, args), **kwargs | ({"device": "cpu"} if asked else {}))
        if not func._schema.is_mutable:
            return mapped(Emulated, found) if has_result else found
        if torch.Tag.inplace_view in func.tags:
            raise NotImplementedError(f"{func} changes a shape in place, which is not emulated.")
        own = {id(unwrapped(x)): x for x in given}
        return mapped(lambda x: own[id(x)], found)
