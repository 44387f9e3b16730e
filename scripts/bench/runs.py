"""Whole training runs that differ in the optimizer alone, remembered in a file."""

import inspect
import json
import math
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bench import peers
from bench.timing import interleaved
from mlip_muon import SOAP, Muon, make_plan
from mlip_muon.data import Dataset, Graph, statistics
from mlip_muon.optim.rules.newton_schulz import has_native_bfloat16
from mlip_muon.potential import ModelConfig, Potential
from mlip_muon.potential.model import REVISION
from mlip_muon.training import TrainConfig, setup
from mlip_muon.training.distributed import Team
from mlip_muon.training.loop import Trainer, make_optimizer
from mlip_muon.training.metrics import as_metrics, error_sums, predictions
from mlip_muon.training.objective import Objective

FILES = {
    "acac": ("acac/train_300K.xyz", "acac/test_MD_300K.xyz"),
    "si": ("si/train.xyz", "si/test.xyz"),
}


class Job(NamedTuple):
    model: str
    data: str
    width: int
    batch_size: int
    epochs: int
    optimizer: str
    lr: float
    seed: int


class NequIP(Potential):
    """NequIP's own network, behind the interface that our trainer drives."""

    def __init__(self, config: ModelConfig, *constants: Any) -> None:
        super().__init__(config, *constants)
        del self.embedding, self.layers, self.readout
        options = {"seed": torch.initial_seed(), "avg_num_neighbors": self.neighbours.item()}
        options["compile_mode"] = "compile"  # builds it without TorchScript, so it can be traced
        self.network = peers.nequip_like(config, self.elements, **options).model.func

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def atom_energies(self, graph: Graph) -> Tensor:
        types = (graph.numbers.unsqueeze(1) == self.numbers).int().argmax(1)
        inputs = {
            "atom_types": types,
            "edge_index": torch.cat([graph.pairs, graph.pairs.flip(1)]).T,
            "edge_vectors": torch.cat([graph.vectors, -graph.vectors]),
        }
        return self.network(inputs)["atomic_energy"].flatten() * self.scale + self.shifts[types]


def nequip_muon(model: nn.Module, lr: float) -> torch.optim.Optimizer:
    """On our potential, whose names NequIP does not know, it is given the same kinds of block."""
    from nequip.model import MuonParamGroups
    from nequip.train import MuonWithAuxAdam

    groups = MuonParamGroups(model, {"lr": lr}, {"lr": 0.3 * lr})
    if not isinstance(model, NequIP):
        plan = make_plan(model)
        owners = [model.get_submodule(e.name.removesuffix(".weight")) for e in plan if e.blocks]
        groups[0]["params"] = [owner.weight for owner in owners]
        groups[0]["e3nn_reshaping"] = dict(enumerate(owner.weight_index_slices for owner in owners))
        groups[1]["params"] = [model.get_parameter(e.name) for e in plan if not e.blocks]
    optimizer = MuonWithAuxAdam(groups)
    is_native = has_native_bfloat16(groups[0]["params"][0].device)
    return optimizer if is_native else peers.in_float32(optimizer)


def heavyball_soap(model: nn.Module, lr: float) -> torch.optim.Optimizer:
    """It cannot see blocks, so it is given a 2-D view of each."""
    import heavyball

    views = []
    for entry in make_plan(model):
        p = model.get_parameter(entry.name)
        cuts = [(b.offset, b.shape[1:]) for b in entry.blocks] or [(0, p.shape)]
        views += [(p, slice(at, at + math.prod(shape)), shape) for at, shape in cuts]
    params = [nn.Parameter(p.detach().view(-1)[where].view(shape)) for p, where, shape in views]
    optimizer = heavyball.SOAP(params, lr=lr, weight_decay=0.0)

    def hand_over(*_: Any) -> None:
        for param, (p, where, shape) in zip(params, views, strict=True):
            param.grad = p.grad.view(-1)[where].view(shape).clone()
        model.zero_grad()

    optimizer.register_step_pre_hook(hand_over)
    return peers.uncompiled(optimizer)


MODELS = {"ours": (Potential, ModelConfig()), "nequip": (NequIP, ModelConfig(l_max=1, width=16))}
PEERS = {"nequip-muon": nequip_muon, "heavyball-soap": heavyball_soap}
DEFAULTS = {
    name: {k: p.default for k, p in list(inspect.signature(cls).parameters.items())[1:]}
    for name, cls in [("soap", SOAP), ("muon", Muon)]
}
PACE_ROUNDS, PACE_STEPS = 12, 20  # two of SOAP's periods in a turn


class Runs:
    """`runs[job]` trains, unless the file already holds the result. Processes may share it."""

    def __init__(self, path: Path, data: Path, device: torch.device) -> None:
        self.path, self.data, self.device = path, data, device
        path.touch()
        self._datasets: dict[str, list[Dataset]] = {}
        self._objectives: dict[Any, Objective] = {}

    def __getitem__(self, job: Job) -> dict[str, Any]:
        # What was measured on another potential, or with other defaults, is not used again.
        key = job._asdict() | {"revision": REVISION}
        key |= {"defaults": DEFAULTS[job.optimizer]} if job.optimizer in DEFAULTS else {}
        return self._remembered(key, lambda: self._train(job))

    def paces(self, jobs: list[Job]) -> dict[str, float]:
        """Seconds for a training step under each job's optimizer, on the first job's model.

        They take turns, since a machine's speed drifts between whole runs.
        """

        def measure() -> dict[str, Any]:
            steps = {job.optimizer: self._stepper(job) for job in jobs}
            interleaved(steps, 2, lambda _: PACE_STEPS)  # compiles
            timings = interleaved(steps, PACE_ROUNDS, lambda _: PACE_STEPS)
            return {"paces": {name: round(x.median, 5) for name, x in timings.items()}}

        key = dict(zip(Job._fields[:4], jobs[0], strict=False))
        key |= {"revision": REVISION, "timed": sorted(job.optimizer for job in jobs)}
        return self._remembered(key, measure)["paces"]

    def _remembered(self, key: dict[str, Any], measure: Callable[[], dict]) -> dict[str, Any]:
        for row in map(json.loads, self.path.read_text().splitlines()):
            if key.items() <= row.items():
                return row
        found = measure()
        with self.path.open("a") as file:
            print(json.dumps(key | found), file=file)
        print(*(x for x in key.values() if not isinstance(x, dict)), "->", found, flush=True)
        return key | found

    def _stepper(self, job: Job) -> Callable[[], None]:
        """Steps on the same batches for every job. A tiny rate keeps the shared model sound."""
        trainer, _ = self._trainer(job._replace(lr=1e-4))
        order = np.random.default_rng(0).permutation(trainer.indices)
        batches = cycle(trainer.dataset.partition(order, job.batch_size)[:PACE_STEPS])
        return lambda: trainer.step(next(batches))

    def _trainer(self, job: Job) -> tuple[Trainer, np.ndarray]:
        """A run at its start, and the frames that it holds out."""
        options = {key: getattr(job, key) for key in ("epochs", "batch_size", "seed", "lr")}
        rule = "adamw" if job.optimizer in PEERS else job.optimizer
        network, architecture = MODELS[job.model]
        architecture = replace(architecture, width=job.width)
        config = TrainConfig(optimizer=rule, model=architecture, compile=True, **options)
        if job.data not in self._datasets:
            self._datasets[job.data] = [
                Dataset(self.data / x, config.model.cutoff) for x in FILES[job.data]
            ]
        dataset, _ = self._datasets[job.data]
        kept, held = setup.split(dataset, TrainConfig())
        torch.manual_seed(job.seed)
        fresh = network(architecture, *statistics(dataset, kept))
        if job[:3] not in self._objectives:  # compiled once, for all optimizers
            self._objectives[job[:3]] = Objective(fresh.fuse().to(self.device), compile=True)
        objective = self._objectives[job[:3]]
        model = objective.model
        model.load_state_dict(fresh.state_dict())
        optimizer = (
            PEERS[job.optimizer](model, job.lr)
            if job.optimizer in PEERS
            else make_optimizer(model, config)
        )
        return Trainer(objective, optimizer, dataset, kept, config, Team(self.device)), held

    def _train(self, job: Job) -> dict[str, Any]:
        trainer, held = self._trainer(job)
        dataset, test = self._datasets[job.data]

        def error(frames: Dataset, indices: np.ndarray) -> float | None:
            value = as_metrics(0, error_sums(predictions(trainer.averaged, frames, indices)))[
                "forces_rmse"
            ]
            return round(1e3 * value, 2) if math.isfinite(value) else None

        durations = []
        for _ in range(job.epochs):
            start = time.perf_counter()
            for _ in trainer.epoch():
                durations.append(time.perf_counter() - start)
                start = time.perf_counter()
            trainer.close_epoch()
        # Steps that compile are counted as ordinary ones.
        usual = np.median(durations)
        seconds = float(sum(usual if x > max(1, 20 * usual) else x for x in durations))
        errors = {"validation": error(dataset, held), "test": error(test, np.arange(len(test)))}
        return errors | {"steps": len(durations), "seconds": round(seconds, 1)}
