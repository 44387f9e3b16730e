"""Two real processes, started by torchrun. They are slow to start, so one pair makes many runs."""

import subprocess
import sys
from dataclasses import replace

import torch

from mlip_muon.training import train
from tests.optim.reference import assert_same
from tests.training.test_run import CONFIG, outcome

RULES = "auto", "muon", "soap"
# The command line, with a fault on the second process alone, and a record of what each one did.
WORKER = """
import os, pathlib, signal, sys, torch
from mlip_muon.cli import main
from mlip_muon.training.loop import Trainer
rank, step = os.environ["RANK"], Trainer.step
def patched(self, batch):
    hit = rank == "1" and self.position.step == 2
    if hit and fault == "signal":
        os.kill(os.getpid(), signal.SIGTERM)
    factor = torch.nan if hit and fault == "nan" else 1
    hook = self.model.readout.weight.register_hook(lambda grad: grad * factor)
    step(self, batch)
    hook.remove()
    trail.append(torch.nn.utils.parameters_to_vector(self.model.parameters()))
Trainer.step = patched
if rank == "1":
    pathlib.Path.write_bytes = pathlib.Path.mkdir = pathlib.Path.replace = None
torch.distributed.init_process_group("gloo")
for job in sys.argv[2:]:
    (rule, fault), trail = job.split("-"), []
    out = [f"{rule}-signal", "--resume"] if fault == "resume" else [job]
    try:
        status = main(["train", sys.argv[1], "--config", f"{rule}/config.yaml", "--out", *out])
    except SystemExit as stop:
        status = stop.code
    torch.save((status, trail), f"{job}-{rank}.pt")
    torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


def launch(folder, *words):
    start = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    start += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    start += ["--local-addr", "127.0.0.1"]
    done = subprocess.run([*start, *words], cwd=folder, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def trail(folder, job, status):
    """The weights after each step, on which both processes agree."""
    first, second = (torch.load(folder / f"{job}-{k}.pt", weights_only=True) for k in (0, 1))
    assert_same(first, second)
    assert first[0] == status
    return first[1]


def test_two_processes_stop_resume_and_skip_together_and_equal_one(alloy_file, tmp_path):
    # 11 training frames in batches of 5: shares of 3 and 2, and a last batch for one process.
    config = replace(CONFIG, epochs=2, batch_size=5, dtype="float64")
    for rule in RULES:
        train(alloy_file, tmp_path / rule, replace(config, optimizer=rule))
    (tmp_path / "worker.py").write_text(WORKER)
    jobs = [f"{rule}-{fault}" for rule in RULES for fault in ("signal", "nan")]
    resumes = "muon-resume", "soap-resume"
    done = launch(tmp_path, "worker.py", alloy_file, *jobs, *resumes)
    assert all(trail(tmp_path, job, status=0) for job in resumes)
    assert done.stdout.count("The best model") == len(RULES) + len(resumes)  # once a finished run
    assert done.stderr.count("Stopped and saved") >= len(RULES)
    words = ["-m", "mlip_muon", "train", alloy_file, "--out", "auto-signal", "--resume"]
    assert launch(tmp_path, *words).stdout.count("The best model") == 1

    for rule in RULES:
        assert len(trail(tmp_path, f"{rule}-signal", status=143)) == 3
        resumed, alone = (outcome(tmp_path / name) for name in (f"{rule}-signal", rule))
        torch.testing.assert_close(resumed, alone, atol=1e-7, rtol=1e-7)

        steps = trail(tmp_path, f"{rule}-nan", status=0)
        assert torch.equal(steps[2], steps[1]) and not torch.equal(steps[3], steps[2])
        assert [row["skipped_steps"] for row in outcome(tmp_path / f"{rule}-nan")[-1]] == [1, 0]
