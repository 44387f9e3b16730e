"""Two real processes, started by torchrun."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from mlip_muon.training import train
from tests.optim.reference import assert_same
from tests.training.test_run import CONFIG, outcome

# The command line, with a fault on the second process alone, and a record of what each one did.
WORKER = """
import os, pathlib, signal, sys, torch
from mlip_muon.cli import main
from mlip_muon.training.loop import Trainer
rank, fault, step = os.environ["RANK"], sys.argv[1], Trainer.step
trail = []
def patched(self, batch):
    hit = rank == "1" and self.position.step == 2
    if hit and fault == "signal":
        os.kill(os.getpid(), signal.SIGTERM)
    factor = torch.nan if hit and fault == "nan" else 1
    hook = self.model.readout.weight.register_hook(lambda grad: grad * factor)
    step(self, batch)
    hook.remove()
    trail.append(torch.nn.utils.parameters_to_vector(self.model.parameters()))
    torch.save(trail, f"trail{rank}.pt")
Trainer.step = patched
if rank == "1":
    pathlib.Path.write_bytes = pathlib.Path.mkdir = pathlib.Path.replace = None
sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture(params=["auto", "muon", "soap"])
def launch(alloy_file, tmp_path, request):
    # 11 training frames in batches of 5: shares of 3 and 2, and a last batch for one process.
    config = replace(CONFIG, epochs=2, batch_size=5, dtype="float64", optimizer=request.param)
    train(alloy_file, tmp_path / "one", config)
    (tmp_path / "worker.py").write_text(WORKER)

    def run(*program, more=()):
        start = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
        start += [
            "--rdzv-backend",
            "c10d",
            "--rdzv-endpoint",
            "127.0.0.1:0",
            "--local-addr",
            "127.0.0.1",
        ]
        words = ["train", alloy_file, "--out", "two", "--config", "one/config.yaml", *more]
        return subprocess.run(
            [*start, *program, *words], cwd=tmp_path, capture_output=True, text=True, timeout=400
        )

    return run


def trails(path):
    return [torch.load(path / f"trail{rank}.pt", weights_only=True) for rank in (0, 1)]


def test_two_processes_stop_resume_and_equal_one(launch, tmp_path):
    assert "Stopped and saved" in launch("worker.py", "signal").stderr
    assert len(trails(tmp_path)[0]) == 3
    assert_same(*trails(tmp_path))
    done = launch("-m", "mlip_muon", more=["--resume"])
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("The best model") == 1
    torch.testing.assert_close(
        outcome(tmp_path / "two"), outcome(tmp_path / "one"), atol=1e-7, rtol=1e-7
    )


def test_a_nan_on_one_process_skips_the_step_on_all(launch, tmp_path):
    done = launch("worker.py", "nan")
    assert done.returncode == 0, done.stderr[-3000:]
    first, second = trails(tmp_path)
    assert_same(first, second)
    assert torch.equal(first[2], first[1]) and not torch.equal(first[3], first[2])
    assert [row["skipped_steps"] for row in outcome(tmp_path / "two")[-1]] == [1, 0]
