"""Build a C++ kernel, and check that this machine has what a feature needs."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
from torch.torch_version import TorchVersion

from mlip_muon.errors import InputError

# With errno, a square root would take one lane at a time.
FLAGS = "-std=c++17 -O3 -shared -fPIC -ffp-contract=fast -fno-math-errno"
# Not -march=native, since unlike nodes of a cluster may share the cache.
VECTORS = {"AVX2": "-mavx2 -mfma", "AVX512": "-mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma"}


class BuildError(InputError):
    """A kernel cannot be built. The message is one line."""


def load_library(source: str) -> ctypes.CDLL:
    """Compile C++, or find it in torch's cache. Inductor's own loader takes seconds to start, and
    builds in place, so that a killed build leaves a library that never loads.
    """
    from torch._inductor.runtime.runtime_utils import cache_dir

    compiler = shlex.split(os.environ.get("CXX") or "c++")
    vectors = VECTORS.get(torch.backends.cpu.get_cpu_capability(), "")
    flags = (
        f"{FLAGS} {vectors} {'-fopenmp' * (sys.platform != 'darwin')}".split()
    )  # Apple's lacks it
    key = hashlib.sha256(repr([source, compiler, flags, platform.machine()]).encode()).hexdigest()
    try:
        path = Path(cache_dir(), f"mlip-muon-{key[:32]}.so")
        with suppress(OSError):  # not there yet, or damaged
            return ctypes.CDLL(str(path))
        if not shutil.which(compiler[0]):
            raise BuildError(f"{compiler[0]} was not found. Install g++, or set CXX to a compiler.")
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            command = [*compiler, *flags, "-x", "c++", "-", "-o", f"{folder}/library"]
            subprocess.run(command, input=source, text=True, capture_output=True, check=True)
            os.replace(f"{folder}/library", path)
        return ctypes.CDLL(str(path))
    except subprocess.CalledProcessError as error:
        cause = next((x for x in error.stderr.splitlines() if "error" in x), "no message")
        raise BuildError(f"{compiler[0]} failed ({cause}). Set CXX to another compiler.") from None
    except OSError as error:
        remedy = "Set TORCHINDUCTOR_CACHE_DIR to a folder in which you may write and run programs."
        raise BuildError(f"the cache of kernels cannot be used ({error}). {remedy}") from None


def require_torch(version: str, feature: str, otherwise: str) -> None:
    """The optimizer itself runs on an older torch than some features do."""
    release = ".".join(torch.__version__.split(".")[:2])  # a vendor's 2.11.0a0 counts as 2.11
    if TorchVersion(release) < version:
        raise InputError(
            f"{feature} needs torch {version} or later, and this is {torch.__version__}. Upgrade "
            f"torch, or {otherwise}."
        )


def repays_on(device: torch.device) -> bool:
    """Whether a long run compiles unasked. What that gains is known for CPUs alone."""
    return device.type == "cpu" and _compiles(os.environ.get("CXX"))


@cache
def _compiles(compiler: str | None) -> bool:
    """A compiler may be there and Python's headers not, which must not end a run."""
    try:
        require_compiler(torch.device("cpu"))
        torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.zeros(2, device="cpu"))
    except Exception:
        return False
    return True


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
