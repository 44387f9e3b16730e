"""The check that `torch.compile` can work here."""

from importlib.util import find_spec

import torch

from mlip_muon.errors import InputError


def require_compiler(device: torch.device) -> None:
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
