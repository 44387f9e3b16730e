"""Every name of torch's that is private, and may change between its versions."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

add_all = torch._foreach_add_
copy_all = torch._foreach_copy_
multiply_all = torch._foreach_mul_
products = torch._foreach_mul

# Wrappers, and the attribute that holds the model: it is no part of a parameter's name.
WRAPPERS = {
    "torch.OptimizedModule": "_orig_mod",
    "torch.DistributedDataParallel": "module",
    "torch.DataParallel": "module",
}
BATCH_NORMS = "torch.nn._NormBase"
REDUCED = "tf32", "bf16"


class Optimizer(torch.optim.Optimizer):
    """`GradScaler` leaves `found_inf` and `grad_scale` on it, and does not wait for the device."""

    _step_supports_amp_scaling = True

    def _hooks_before_load(self) -> Iterable[Callable[..., Any]]:
        return self._optimizer_load_state_dict_pre_hooks.values()

    def _hooks_after_load(self) -> Iterable[Callable[..., Any]]:
        return self._optimizer_load_state_dict_post_hooks.values()


def has_values(x: Tensor) -> bool:
    return not (isinstance(x, FakeTensor | nn.UninitializedParameter) or x.is_meta)


def own_parameter(module: nn.Module, key: str) -> Tensor | None:
    """At every step, where `getattr` would take ten times as long."""
    return module._parameters[key] if key in module._parameters else None  # noqa: SIM401  # scripted


def adam_update(grads: list[Tensor], state: Any, skipped: Tensor, options: Any) -> None:
    """Overwrite gradients with Adam's update. `state` has the kernel's four lists.

    Each gradient stands for its weights too: at these rates the kernel wipes them, and adds.
    """
    beta1, beta2 = options.betas
    torch._fused_adamw_(
        grads, grads, *state, lr=-1.0, weight_decay=-1.0, beta1=beta1, beta2=beta2,
        eps=options.eps, amsgrad=options.amsgrad, maximize=False, found_inf=skipped,
    )  # fmt: skip


def is_sharded(p: Tensor) -> bool:
    return any(hasattr(p, name) for name in ("placements", "local_shards", "_fsdp_flattened"))


def shard_place(p: Any) -> tuple[int, int] | None:
    """Which of how many shards this is, if `fully_shard` has cut the first axis and no other."""
    axes = [k for k, x in enumerate(getattr(p, "placements", ())) if not x.is_replicate()]
    if len(axes) != 1 or type(cut := p.placements[axes[0]]).__name__ != "Shard" or cut.dim:
        return None
    return p.device_mesh.get_local_rank(axes[0]), p.device_mesh.size(axes[0])


def local(x: Tensor) -> Tensor:
    return getattr(x, "_local_tensor", x)


def whole(part: Tensor, like: Any) -> Tensor:
    """Of a tensor that is sharded as `like` is. Every process must ask."""
    if not hasattr(like, "placements"):
        return part
    layout = {"shape": like.shape, "stride": like.stride()}
    return type(like).from_local(part, like.device_mesh, like.placements, **layout).full_tensor()


def scripted_class(module: nn.Module) -> type | str:
    """The class that was scripted. If the module is from a file, only its name is left."""
    script: Any = module
    name = re.sub(r"___torch_mangle_\d+\.", "", script._c.qualified_name)
    return getattr(script._concrete_type, "py_class", None) or name.removeprefix("__torch__.")


def cpu_has_bfloat16() -> bool:
    if not hasattr(torch.cpu, "get_capabilities"):  # an older torch
        return torch.cpu._is_avx512_bf16_supported()
    features = torch.cpu.get_capabilities()
    return bool(features.get("amx_bf16") or features.get("avx512_bf16"))


def has_conditional_nodes() -> bool:
    """Every newer torch has the methods. They raise on ROCm, which has no CUDA version, below
    CUDA 12.4, and under another allocator than torch's own.
    """
    version = tuple(map(int, (torch.version.cuda or "0").split(".")))
    has_methods = hasattr(torch.cuda.CUDAGraph, "begin_capture_to_if_node")
    return has_methods and version >= (12, 4) and torch.cuda.get_allocator_backend() == "native"


def _capturing_graph(flag: Tensor) -> Any:
    """The CUDA graph under capture, if it can be given a conditional node."""
    is_able = flag.is_cuda and has_values(flag) and has_conditional_nodes()
    return torch.cuda.CUDAGraph.get_currently_capturing_graph() if is_able else None


@contextmanager
def replayed_only_if(flag: Tensor) -> Iterator[None]:
    """Within a capture, around work that changes nothing when `flag` is 0. It only saves time."""
    if graph := _capturing_graph(flag):
        graph.begin_capture_to_if_node(flag.bool())
    try:
        yield
    finally:
        if graph:
            graph.end_capture_to_conditional_node()


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No autocast, and no TF32: its rounding is larger than the directions that SOAP amplifies."""
    is_cast = torch.is_autocast_enabled(device.type)
    uncast = torch.autocast(device.type, enabled=False) if is_cast else nullcontext()
    has_levels = hasattr(torch._C, "_get_fp32_precision_getter")
    with _ieee_at_each_level(device) if has_levels else _ieee_globally(), uncast:
        yield


@contextmanager
def _ieee_at_each_level(device: torch.device) -> Iterator[None]:
    backend, changed = "cuda" if device.type == "cuda" else "mkldnn", []
    # The public attributes cost ten times as much, at every step.
    get, put = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    try:
        # A level that is not set reads as the one above it. Going down finds where a value was
        # set, so that putting it back does not turn an inherited value into one of its own.
        for level in ("generic", "all"), (backend, "all"), (backend, "matmul"):
            if get(backend, "matmul") in REDUCED and (before := get(*level)) in REDUCED:
                changed.append((*level, before))
                put(*level, "ieee")
        yield
    finally:
        for setting in changed:
            put(*setting)


@contextmanager
def _ieee_globally() -> Iterator[None]:
    """An older torch has one setting for all devices."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
