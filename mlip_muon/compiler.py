"""Checks that this machine has what a feature needs."""

from importlib.util import find_spec

import torch
from torch.torch_version import TorchVersion

from mlip_muon.errors import InputError


def require_torch(version: str, feature: str, otherwise: str) -> None:
    """The optimizer itself runs on an older torch than some features do."""
    release = ".".join(torch.__version__.split(".")[:2])  # a vendor's 2.11.0a0 counts as 2.11
    if TorchVersion(release) < version:
        raise InputError(
            f"{feature} needs torch {version} or later, and this is {torch.__version__}. Upgrade "
            f"torch, or {otherwise}."
        )


def require_compiler(device: torch.device) -> None:
    require_torch("2.11", "compiling", "turn the compile option off; to export, choose .pt")
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch._inductor.exc import InvalidCxxCompiler

    try:
        get_cpp_compiler()
    except InvalidCxxCompiler:
        raise InputError(
            "compiling needs a C++ compiler, and none was found. Install g++ or clang++, set CXX "
            "to one, or turn the compile option off."
        ) from None
    if device.type == "cuda" and find_spec("triton") is None:
        raise InputError(
            "compiling for CUDA needs Triton. Install it, or turn the compile option off."
        )
