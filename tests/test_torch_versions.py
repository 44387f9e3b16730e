"""What differs between versions of torch. `scripts/test_old_torch` runs this on the oldest too."""

import re
import tomllib
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mlip_muon import Auto
from mlip_muon.calculator import PotentialCalculator
from mlip_muon.cli import main
from mlip_muon.compiler import require_torch
from mlip_muon.errors import InputError
from mlip_muon.optim.rules.newton_schulz import has_native_bfloat16
from mlip_muon.potential import ModelConfig, Potential
from mlip_muon.potential.export import export
from tests.conftest import ROOT


def test_the_oldest_torch_that_we_allow_is_the_one_that_is_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    oldest = re.search(r"release=(\d+\.\d+)", (ROOT / "scripts/test_old_torch").read_text())[1]
    assert f"torch>={oldest}" in project["dependencies"]


def test_all_that_compiles_names_the_torch_that_it_needs(monkeypatch, tmp_path, alloy_file, capsys):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0+cu124"))
    model = Potential(ModelConfig(layers=1, width=2), [29])
    words = "needs torch 2.11 or later, and this is 2.6.0+cu124"
    for feature in (
        lambda: Auto(model, compile=True),
        lambda: PotentialCalculator(model, compile=True),
        lambda: export(model, tmp_path / "model.pt2"),
    ):
        with pytest.raises(InputError, match=re.escape(words)):
            feature()
    assert main(["train", str(alloy_file), "--out", str(tmp_path), "--compile"]) == 2
    assert words in capsys.readouterr().err


def test_versions_compare_as_numbers(monkeypatch):
    for version in "2.11.0a0+nv26.1", "2.100.1", "3.0.0":
        monkeypatch.setattr(torch, "__version__", version)
        require_torch("2.11", "this", "do without")
    monkeypatch.setattr(torch, "__version__", "2.9.1")
    with pytest.raises(InputError, match=r"this needs torch 2\.11 .* or do without"):
        require_torch("2.11", "this", "do without")


@pytest.mark.skipif(torch.__version__ >= "2.9", reason="this torch has a precision for each level")
def test_an_old_torchs_one_precision_is_full_in_the_step_alone():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "bmm" in func.__name__:
                seen.add(torch.get_float32_matmul_precision())
            return func(*args, **(kwargs or {}))

    layer, seen = torch.nn.Linear(4, 4), set()
    layer(torch.randn(4)).sum().backward()
    torch.set_float32_matmul_precision("medium")
    try:
        with Watch():
            Auto(layer, compile=False).step()
        assert (seen, torch.get_float32_matmul_precision()) == ({"highest"}, "medium")
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="it needs Linux's list of features")
def test_native_bfloat16_is_found_where_the_kernel_lists_it():
    listed = {"avx512_bf16", "amx_bf16"} & set(Path("/proc/cpuinfo").read_text().split())
    assert has_native_bfloat16(torch.device("cpu")) == bool(listed)
