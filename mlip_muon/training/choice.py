"""The options that a run chooses for itself. docs/training.md gives the reasons."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import tee
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

from mlip_muon.compiler import repays_on
from mlip_muon.data import Dataset
from mlip_muon.data.sources import Sources, structures
from mlip_muon.data.statistics import reference_energies
from mlip_muon.potential import ModelConfig
from mlip_muon.training import setup, timing
from mlip_muon.training.config import USUAL, TrainConfig
from mlip_muon.training.distributed import Team
from mlip_muon.training.networks import LARGE, MEDIUM, NETWORKS, SIZES, SMALL, Network

FEW_ATOMS = 3000  # in all frames. A longer cutoff then only overfits.
LIGHT = 0.7  # Å: the mean covalent radius below which a second shell ends well inside 4 Å
SHORT_RANGE: dict[str, Any] = {
    "cutoff": 4.0,
    "radial_basis": 6,
}  # the same finest wave as the default's
# So small a molecule lies within the usual cutoff, where a longer one adds next to no edges.
SMALL_MOLECULE, LONG_RANGE = 12, {"cutoff": 7.0}  # atoms; Å
SAMPLE = 100_000  # atoms, of the first frames, from which the cutoff is chosen
OUTPUT_SCALE = 0.2  # what a network starts with stays in it, wherever the data do not reach
SMALL_FRAME = 8  # atoms. In larger ones, the error in energy per atom falls as 1 / √atoms.
FIXED_ATOMS = 45  # that take as long as the fixed part of a step does, on a CPU
COMPILE_STEPS = 12_000  # Compiling and a step slow down alike, with the network and the machine.
# A run of so many steps and epochs has the time for shorter steps, which end lower.
LONG_STEPS, LONG_EPOCHS, LONG_LR = 5000, 30, 0.2
COMPILING, COMPILED = 8000, 0.4  # its time, and what is left of one, in fixed parts of a step


def with_cutoff(data: Sources, config: TrainConfig) -> tuple[Sources, TrainConfig]:
    """It reads the first few frames, so take the `data` that it returns."""
    if config.epochs or config.init or "cutoff" in config.model.given:
        return data, config
    data, first = tee(data) if isinstance(data, Iterator) else (data, data)
    reach = _reach((x.atoms for x in structures(first)), may_grow=not config.size)
    return data, replace(config, model=ModelConfig(**reach | config.model.given))


def _reach(frames: Iterable[Atoms], may_grow: bool) -> dict[str, Any]:
    """The model's options. One of several molecules may meet larger ones, so it does not grow."""
    count, radii, formulas = 0, 0.0, set[str]()
    for atoms in frames:
        count, radii = count + len(atoms), radii + covalent_radii[atoms.numbers].sum()
        if len(atoms) > 1:  # isolated atoms do not count
            formulas.add(atoms.get_chemical_formula())
        may_grow &= len(formulas) < 2 and len(atoms) <= SMALL_MOLECULE and not atoms.pbc.any()
        if count > (SAMPLE if may_grow else FEW_ATOMS):
            break
    if count > FEW_ATOMS:
        return LONG_RANGE if may_grow else {}
    return SHORT_RANGE if radii < LIGHT * count else {}


def with_validation(config: TrainConfig, frames: int) -> TrainConfig:
    """Many frames need not lose a tenth to tell two models apart."""
    return _filled(config, validation_fraction=round(min(0.1, 0.8 / math.sqrt(frames or 1)), 4))


def with_work(
    config: TrainConfig, dataset: Dataset, kept: np.ndarray, team: Team, deadline: float | None
) -> TrainConfig:
    """With the network, the batch and the epochs. For a `deadline`, the last is an estimate."""
    atoms = int(dataset.records["atoms"][kept].sum())
    networks = _networks(config, atoms)
    if config.epochs:
        network, epochs, batch = networks[0], config.epochs, config.batch_size
    elif deadline is None:
        epochs = round(np.clip(4000 / math.sqrt(atoms), 2, 200))
        usual = [x for x in networks if MEDIUM.needs <= x.needs <= LARGE.needs] or networks
        network = [x for x in usual if x.needs <= epochs * atoms or x is usual[0]][-1]
        batch = config.batch_size or _batch(FIXED_ATOMS * len(kept) / atoms, atoms, kept, team)
    else:
        network, epochs, batch = _within(networks, config, dataset, kept, team, deadline)
    assert batch
    steps = epochs * math.ceil(len(kept) / batch)
    config = replace(config, model=config.model.over(network.config), size=None)
    # With isolated atoms, the network must give the whole binding energy.
    scale = 1.0 if reference_energies(dataset, config.references) else OUTPUT_SCALE
    config = _filled(
        config,
        batch_size=batch,
        batch_edges=setup.most_edges(config, team),
        # Weights drift along curved valleys, and a mean over thousands of steps lies off them.
        averaging=USUAL["averaging"],
        output_scale=scale,
        energy_weight=round(
            USUAL["energy_weight"] * max(atoms / len(kept) / SMALL_FRAME, 1) ** 0.5, 1
        ),
        compile=_repays_compiling(steps, team),
    )
    is_long = not config.epochs and steps >= LONG_STEPS and epochs >= LONG_EPOCHS
    if is_long and config.chosen_optimizer == "auto" and not config.init:
        config = _filled(config, lr=LONG_LR)
    return replace(config, minutes=None, epochs=epochs)


def _filled(config: TrainConfig, **chosen: Any) -> TrainConfig:
    return replace(config, **{k: x for k, x in chosen.items() if getattr(config, k) is None})


def _networks(config: TrainConfig, atoms: int) -> list[Network]:
    """Those that the options leave, from the smallest."""
    if config.size:
        return [SIZES[config.size]]
    if config.epochs or config.model.given.keys() & {"layers", "l_max", "width"}:
        return [MEDIUM._replace(config=config.model)]
    return [x for x in NETWORKS if x.data <= atoms]


def _batch(fixed: float, atoms: int, kept: np.ndarray, team: Team) -> int:
    """Frames in a step. `fixed` frames take as long as the fixed part of a step does.

    Batches below some size learn as much from each frame, and larger ones less (McCandlish et
    al., arXiv 1812.06162). The least time is at the geometric mean of that size and `fixed`.
    """
    critical = math.sqrt(atoms) * len(kept) / atoms
    size = min(math.sqrt(critical * fixed), len(kept) / 4)
    return team.size * max(round(size / team.size), 1)


def _repays_compiling(steps: float, team: Team) -> bool:
    return bool(steps >= COMPILE_STEPS) and repays_on(team.device)


def _within(
    networks: list[Network],
    config: TrainConfig,
    dataset: Dataset,
    kept: np.ndarray,
    team: Team,
    deadline: float,
) -> tuple[Network, float, int]:
    """The largest network that can be trained well in the time, its epochs and its batch."""
    # One network is timed for all, since each builds its own kernels.
    timed = SMALL if timing.left(deadline, team) < 45 else MEDIUM
    timed = timed if timed in networks else networks[0]
    model = config.model.over(timed.config)
    fixed, each = timing.step_cost(replace(config, model=model), dataset, kept, team)
    seconds, atoms = timing.left(deadline, team), int(dataset.records["atoms"][kept].sum())

    def fit(seconds: float, fixed: float, each: float) -> tuple[int, float]:
        batch = config.batch_size or _batch(fixed / each, atoms, kept, team)
        return batch, seconds / (fixed + each * min(batch, len(kept)))

    best = None
    for network in networks:
        its_fixed = fixed * network.fixed_cost / timed.fixed_cost
        its_each = each * network.frame_cost / timed.frame_cost
        batch, steps = fit(seconds, its_fixed, its_each)
        if _repays_compiling(steps, team) if config.compile is None else config.compile:
            batch, steps = fit(seconds - COMPILING * its_fixed, COMPILED * its_fixed, its_each)
        epochs = steps / math.ceil(len(kept) / batch)
        # Three, since the errors and the shifts at the end take about one.
        if best is None or epochs * atoms >= max(network.needs, 3 * atoms):
            best = network, max(epochs, 1), batch
    assert best
    return best


def as_text(config: TrainConfig, steps_in_epoch: int) -> str:
    assert config.epochs
    model, steps = config.model, round(config.epochs * steps_in_epoch)
    return (
        f"{model.layers} layers of width {model.width}, l_max {model.l_max}, cutoff "
        f"{model.cutoff:g} Å; batch size {config.batch_size}; {config.epochs:g} epochs, {steps:,} "
        f"steps{', compiled' * bool(config.compile)}{f'; lr {config.lr:g}' if config.lr else ''}"
    )
