"""Stop a real trainer whose processes share the state, and resume it on another number of them.

In an empty folder: `python -m tests.trainers.shared_runs nequip|mace|sevennet FIRST [THEN ...]`.
Each count divides 6, and one process has no `process_group`. Every step takes all frames, so that
its gradient is the same on any count. Last, the first count fine-tunes the result with `keep`, on
frames with another zero of energy.
"""

import multiprocessing
import os
import sys
from contextlib import chdir
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path
from unittest.mock import patch

import ase.io
import torch
import torch.distributed as dist
import yaml

from mlip_muon import Auto
from mlip_muon.trainers import keeping
from mlip_muon.trainers.report import Report
from tests.structures import molecule_frames
from tests.trainers.other_zero import ZEROS, molecules

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
FRAMES, MIDDLE, LAST = 6, 3, 7  # the steps after the middle take in a refresh


class NequIP:
    module, tolerance = "nequip.scripts.train", 1e-6

    def train(self, processes, rank, start, base):
        config = yaml.safe_load((EXAMPLES / "nequip.yaml").read_text())
        data, trainer, module = (config[x] for x in ("data", "trainer", "training_module"))
        del data["split_dataset"]
        data |= {"train_file_path": "../frames.xyz", "val_file_path": "../frames.xyz"}
        data["train_dataloader"]["batch_size"] = FRAMES // processes
        trainer |= {"max_epochs": LAST, "accelerator": "cpu", "devices": processes}
        trainer["callbacks"][0] |= {"dirpath": ".", "filename": "{step}", "save_top_k": -1}
        module["model"] |= {"num_features": 4, "l_max": 0, "model_dtype": "float64"}
        module["optimizer"]["process_group"] = "world"
        if base:
            path = str(self.checkpoint(base, LAST))
            module["model"] = {
                "_target_": "nequip.model.ModelFromCheckpoint",
                "checkpoint_path": path,
            }
            trainer["callbacks"].append({"_target_": "mlip_muon.nequip.Keep"})
        Path(f"{rank}.yaml").write_text(yaml.safe_dump(config))
        sys.argv = ["train", "-cp", os.getcwd(), "-cn", str(rank), f"hydra.run.dir=out{rank}"]
        sys.argv += [f"+ckpt_path='{start}'"] * bool(start)
        import_module(self.module).main()

    def checkpoint(self, folder, steps, is_resumed=False):
        return folder / f"step={steps}.ckpt"

    def read(self, path):
        saved = torch.load(path, weights_only=True)
        return saved["state_dict"], saved["optimizer_states"][0]


class MACE:
    module, tolerance = "mace.cli.run_train", 1e-6

    def train(self, processes, rank, start, base):
        from mlip_muon.mace import main

        words = f"""mace --name run --seed 0 --train_file ../frames.xyz
            --valid_file ../frames.xyz --energy_key energy --forces_key forces --E0s average
            --r_max 4.0 --hidden_irreps 4x0e --max_ell 1 --correlation 1 --radial_MLP [8]
            --batch_size {FRAMES // processes} --valid_batch_size 6 --plot False
            --save_all_checkpoints --keep_checkpoints --restart_latest
            --max_num_epochs {LAST - bool(start)}"""
        sharing = " --distributed --launcher torchrun --share_optimizer" * (processes > 1)
        sys.argv = (words + sharing).split()
        if base:
            sys.argv += ["--keep", "--foundation_model", str(base / "run.model")]
        if start and rank == 0:
            Path("checkpoints").mkdir()
            Path("checkpoints", start.name).write_bytes(start.read_bytes())
        if processes > 1:
            dist.barrier()
        main()

    def checkpoint(self, folder, steps, is_resumed=False):
        """MACE counts from 0, and gives a restart's first epoch the number of the stored one."""
        return folder / f"checkpoints/run_run-0_epoch-{steps - 1 - is_resumed}.pt"

    def read(self, path):
        saved = torch.load(path, weights_only=True)
        return saved["model"], saved["optimizer"]


class SevenNet:
    module, tolerance = "sevenn.scripts.train", 1e-3  # it has only float32

    def train(self, processes, rank, start, base):
        from mlip_muon.trainers.sevennet import main

        config = yaml.safe_load((EXAMPLES / "sevennet.yaml").read_text())
        config["model"] = {"chemical_species": "Auto", "cutoff": 2.5, "channel": 4, "lmax": 0}
        config["model"] |= {"num_convolution_layer": 1, "weight_nn_hidden_neurons": [8]}
        config["data"] = {"batch_size": FRAMES // processes, "load_trainset_path": "../frames.xyz"}
        # Under reset_epoch, it saves what it has loaded as epoch 0.
        resumed = {"continue": {"checkpoint": str(start), "reset_epoch": True}}
        del config["train"]["continue"]
        config["train"] |= resumed | {"epoch": LAST - MIDDLE} if start else {"epoch": LAST}
        if base:
            resets = {f"reset_{x}": True for x in ("optimizer", "scheduler", "epoch")}
            config["train"]["continue"] = {"checkpoint": str(self.checkpoint(base, LAST)), **resets}
        Path(f"{rank}.yaml").write_text(yaml.safe_dump(config))
        sys.argv = ["sevenn", f"{rank}.yaml", "-w", f"node{rank}", *["--keep"] * bool(base)]
        sys.argv += ["-d", "--distributed_backend", "mpi", "--share_optimizer"] * (processes > 1)
        # SevenNet knows only NCCL and MPI, so gloo stands in for MPI, with one process a node.
        place = {"LOCAL_RANK": "0", "RANK": str(rank), "SIZE": str(processes)}
        os.environ |= {f"OMPI_COMM_WORLD_{key}": x for key, x in place.items()}
        os.environ["LOCAL_RANK"] = "0"
        with patch.object(dist, "init_process_group"), patch.object(torch.cuda, "set_device"):
            main()
        assert rank == 0 or not list(Path(f"node{rank}").glob("*.pth"))
        if start and rank == 0:
            again, stored = (self.read(x)[1]["state"] for x in ("node0/checkpoint_0.pth", start))
            torch.testing.assert_close(again, stored, rtol=0, atol=0)

    def checkpoint(self, folder, steps, is_resumed=False):
        return folder / f"node0/checkpoint_{steps - MIDDLE * is_resumed}.pth"

    def read(self, path):
        saved = torch.load(path, weights_only=False)
        return saved["model_state_dict"], saved["optimizer_state_dict"]


def tiles(states):
    return sum(key.startswith("size_") for state in states for key in state)


def work(trainer, folder, processes, rank, start, base):
    if processes > 1:
        os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(processes)}
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=processes)
    with (
        chdir(folder),
        patch.object(Auto, "zero_grad", autospec=True, side_effect=Auto.zero_grad) as called,
        patch.object(keeping, "remember", side_effect=keeping.remember) as remembered,
        patch.object(Report, "closing", autospec=True, side_effect=Report.closing) as closed,
    ):
        trainer.train(processes, rank, start, base)
    optimizer = called.call_args.args[0]
    assert closed.call_count == (rank == 0)
    if base:
        assert remembered.call_count == (rank == 0)
        assert rank or closed.call_args.args[0].before.energy < 500  # meV/atom
        own = optimizer.keep.state["directions"], [*optimizer.keep.parameters.values()]
        torch.save(own, folder / f"kept{rank}.pt")
    states = optimizer.state.values()
    is_share = tiles(states) < sum(state["tiles"] for state in states)
    assert is_share == (processes > 1)


def run(trainer, name, processes, start=None, base=None):
    """Forks, since importing a trainer takes longer than these runs."""
    (folder := Path(name).resolve()).mkdir()
    fork = multiprocessing.get_context("fork").Process
    jobs = [(trainer, folder, processes, rank, start, base) for rank in range(processes)]
    workers = [fork(target=work, args=job) for job in jobs]
    for worker in workers:
        worker.start()
    running = {x.sentinel: x for x in workers}
    try:
        while running:
            ended = wait(running, timeout=300)
            assert ended, "the trainer hangs"
            for worker in map(running.pop, ended):
                worker.join()
                assert worker.exitcode == 0
    finally:
        for worker in running.values():
            worker.kill()
    return folder


def distance(a, b):
    is_weight = [k for k, x in a.items() if torch.is_tensor(x) and x.is_floating_point()]
    return torch.stack([(a[k] - b[k]).double().norm() for k in is_weight]).norm().item()


def main(name, first, *counts):
    trainer = {"nequip": NequIP, "mace": MACE, "sevennet": SevenNet}[name]()
    import_module(trainer.module)
    ase.io.write("frames.xyz", molecule_frames(FRAMES))
    folder = base = run(trainer, "uninterrupted", int(first))
    start = trainer.checkpoint(folder, MIDDLE)
    (before, _), (expected, whole) = map(trainer.read, (start, trainer.checkpoint(folder, LAST)))
    for count in counts:
        folder = run(trainer, f"resumed-{count}", int(count), start)
        found, optimizer = trainer.read(trainer.checkpoint(folder, LAST, is_resumed=True))
        for stored in whole, optimizer:
            assert {(x["steps"], x["skipped"]) for x in stored["param_groups"]} == {(LAST, 0)}
            states = stored["state"].values()
            assert tiles(states) == sum(state["tiles"] for state in states)
        error = distance(found, expected) / distance(before, expected)
        print(f"{name}, from {first} to {count}: off by {error:.1e} of the weights' change")
        assert error < trainer.tolerance
    ase.io.write("frames.xyz", molecules(FRAMES, ZEROS))
    folder = run(trainer, "tuned", int(first), base=base)
    kept = [torch.load(folder / f"kept{rank}.pt") for rank in range(int(first))]
    torch.testing.assert_close(kept, kept[:1] * len(kept), rtol=0, atol=0)


if __name__ == "__main__":
    main(*sys.argv[1:])
