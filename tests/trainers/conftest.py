"""Trainers whose pins clash with NequIP's run in environments of their own."""

import os
import re
import subprocess
import sys
from math import prod
from pathlib import Path

import pytest

from mlip_muon.optim.structure.plan import Entry
from tests.conftest import ROOT, missing

NO_MATRIX = ("embedding", "readout", "bias", "normalisation", "contraction", "per-element")


def caller(folder, cwd):
    path = f"{folder}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}

    def call(*words, status=0):
        done = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == status, (done.stdout + done.stderr)[-3000:]
        return done.stdout + done.stderr

    return call


@pytest.fixture
def call(tmp_path):
    return caller(Path(sys.executable).parent, tmp_path)


@pytest.fixture
def in_mace(tmp_path):
    if not (ROOT / ".venv-mace").is_dir():
        missing("MACE's environment is not here; `scripts/test --mace` makes it")
    return caller(ROOT / ".venv-mace/bin", tmp_path)


@pytest.fixture
def in_large(tmp_path):
    if not (ROOT / ".venv-large").is_dir():
        pytest.skip("fairchem and MatterSim need gigabytes; `scripts/test --large` installs them")
    return caller(ROOT / ".venv-large/bin", tmp_path)


def drifts(printed):
    """What was printed after each epoch, in eV/Å."""
    return [float(x) for x in re.findall(r"remembered forces: (\d+\.\d+) eV", printed)]


def entries_of(groups):
    return {x[0]: Entry.from_plain(x) for group in groups for x in group["plan"]}


def assert_ran(groups, steps, pretrained):
    """So many steps were taken, with nearly all hidden maps under the matrix rule."""
    assert {(x["steps"], x["skipped"], x["pretrained"]) for x in groups} == {(steps, 0, pretrained)}
    hidden = [x for x in entries_of(groups).values() if not x.reason.startswith(NO_MATRIX)]
    sizes = [sum(prod(x.shape) for x in hidden if x.rule == k) for k in ("auto", "entrywise")]
    assert sizes[0] >= 0.95 * sum(sizes) > 0
