import gc
import logging
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.structures import emt_frames

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
# Tests run side by side, and so do the processes that they start.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
gc.set_threshold(50_000)  # the compiler makes millions of objects, and collections would slow it

# Tests that compile or start trainers, and take up to minutes each.
LONG = (
    "tests/potential/test_export.py",
    "tests/trainers/test_mace.py",
    "tests/trainers/test_nequip.py",
    "tests/training/test_objective.py",
    "tests/trainers/test_foundation.py",
    "tests/optim/test_sharing.py",
    "tests/training/test_distributed.py",
    "tests/nn/",
    "tests/acceleration/",
    "tests/gpu/",
    "tests/distillation/",
)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Start the long tests first, so that no worker idles at the end while another runs one.

    Each worker gets an equal run of the list, and a free one takes over the end of another's.
    """
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    short, ordered = [x for x in items if not x.nodeid.startswith(LONG)], []
    for k in range(workers):
        ordered += [x for name in LONG[k::workers] for x in items if x.nodeid.startswith(name)]
        room = max(len(items) * (k + 1) // workers - len(ordered), 0)
        ordered, short = ordered + short[:room], short[room:]
    assert len(ordered) == len(items), "a test is named twice in LONG"
    items[:] = ordered


def missing(reason):
    """Skip on a user's machine. In CI nothing may be missing."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    yield
    torch.set_default_dtype(torch.float32)  # NequIP changes it
    # Other trainers leave a handler on this test's captured stream, which is about to close.
    logging.root.handlers[:] = [
        x for x in logging.root.handlers if type(x) is not logging.StreamHandler
    ]


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        missing("the reference data in ../shared is not here")
    return SHARED


@pytest.fixture(scope="session")
def alloy_file(tmp_path_factory):
    import ase.io

    path = tmp_path_factory.mktemp("data") / "alloy.xyz"
    ase.io.write(path, emt_frames(12))
    return path
