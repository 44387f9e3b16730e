"""Check and build all that a run needs, and write nothing."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from ase.data import chemical_symbols

from mlip_muon.compiler import require_compiler
from mlip_muon.data import Dataset
from mlip_muon.data.sources import Sources
from mlip_muon.data.statistics import reference_energies
from mlip_muon.errors import InputError
from mlip_muon.potential import ModelConfig, Potential, forces_of, load_potential
from mlip_muon.potential.elements import with_elements
from mlip_muon.potential.limits import Limits
from mlip_muon.potential.repulsion import OUTER
from mlip_muon.potential.storage import restored
from mlip_muon.sensitivity.memory import Memory, remember
from mlip_muon.training import setup, split
from mlip_muon.training.checkpoint import as_it_began, check_same_data, check_same_options, identity
from mlip_muon.training.config import TrainConfig
from mlip_muon.training.distributed import Team
from mlip_muon.training.loop import Trainer, make_optimizer
from mlip_muon.training.objective import Objective
from mlip_muon.training.tracking import require_logger

MOST_BINDING = 20  # eV/atom; tungsten has 9

logger = logging.getLogger("mlip_muon")


def prepare(
    data: Sources, config: TrainConfig, checkpoint: Any, team: Team
) -> tuple[Trainer, np.ndarray, Limits | None]:
    """The trainer, the indices of the validation frames, and the limits of the finished model."""
    require_logger(config.log)
    if config.compile:
        require_compiler(team.device)
    config, model = _resumed(config, checkpoint) if checkpoint else _fresh(config, team)
    dtype, literal = getattr(torch, config.dtype), bool(checkpoint and checkpoint["literal"])
    dataset = Dataset(data, config.model.cutoff, config, None, dtype, literal=literal)
    known = model.elements if model else ()
    elements = sorted({*known, *split.trained_elements(dataset)})
    indices, count = split.usable(dataset, elements), len(dataset)
    if config.validation:
        dataset.extend(config.validation, elements)
    if checkpoint:
        check_same_data(checkpoint, identity(config, dataset)["data"])
    if config.validation:
        held = count + np.flatnonzero(dataset.weights[count:].any(1))
        kept, held = split.checked(dataset, config, indices, held)
    else:
        kept, held = split.split(dataset, config, indices, literal)
    _check_isolated(dataset, kept, elements, config)
    if team.leads:
        _describe(dataset, kept, held, config)

    new = [z for z in elements if z not in known] if model else []
    if model and new:
        model = with_elements(model, new)
        if team.leads:
            logger.info("New to the model: %s.", ", ".join(chemical_symbols[z] for z in new))
    model = (model or setup.new_model(dataset, kept, config, elements)).to(team.device, dtype)
    limits = _limits(model, dataset, kept if config.validation else indices, config, checkpoint)
    model.limits, model.card = None, {}  # they change nothing on training frames, but take time
    if config.compile and team.device.type == "cpu":
        model.fuse()
    if config.init and not checkpoint:  # new data often have another zero of energy
        setup.refit_shifts(model, dataset, kept, team, config.references)
    setup.freeze(model, config.freeze)
    keep = _memory(model, known, checkpoint, team) if config.keep else None
    try:
        optimizer = make_optimizer(model, config, new, keep)
    except ValueError as error:
        raise InputError(f"{error} Or freeze fewer parts, or use --optimizer adamw.") from None
    objective = Objective(model, config.compile)
    return Trainer(objective, optimizer, dataset, kept, config, team), held, limits


def _memory(model: Potential, known: Sequence[int], checkpoint: Any, team: Team) -> Memory:
    """Of the model that the run began with, and the same in every process."""
    forces = forces_of(model)
    if checkpoint:
        return Memory(model, forces, checkpoint["keep"])
    state = team.from_leader(lambda: remember(model, forces, elements=known).state)
    return Memory(model, forces, state)


def _limits(
    model: Potential, dataset: Dataset, frames: np.ndarray, config: TrainConfig, checkpoint: Any
) -> Limits | None:
    if checkpoint:
        if checkpoint["limits"] is None:
            return None
        limits = Limits(len(model.elements), model.config.cutoff)
        limits.load_state_dict(checkpoint["limits"])
        return limits
    # A starting model without limits may know shorter distances than the new frames have.
    if not config.repulsion or (config.init and model.limits is None):
        return None
    return setup.widened_limits(model, dataset, frames)


def _check_isolated(
    dataset: Dataset, kept: np.ndarray, elements: list[int], config: TrainConfig
) -> None:
    """Energies in another unit, or from another program, would give a wrong model in silence."""
    if not config.references:
        return
    known = reference_energies(dataset, config.references)
    if missing := [chemical_symbols[z] for z in elements if z not in known]:
        raise InputError(f"isolated_atoms lacks {', '.join(missing)}. Give every element's energy.")
    rows = dataset.records[kept]
    apart = dataset.composition[:, elements][kept] @ [known[z] for z in elements]
    binding = ((apart - rows["energy"]) / rows["atoms"])[np.isfinite(rows["energy"])]
    if len(binding) and abs(typical := np.median(binding)) > MOST_BINDING:
        raise InputError(
            f"with these isolated_atoms, the frames are bound by {typical:.4g} eV/atom. Give the "
            "energies in eV, from the same program and settings as the frames'."
        )


def _resumed(config: TrainConfig, checkpoint: Any) -> tuple[TrainConfig, Potential]:
    """The file of `init` may be gone by now, and is not needed."""
    architecture = ModelConfig(**checkpoint["config"]["model"])
    config = as_it_began(checkpoint, config)
    if config.init:
        config = setup.with_architecture(config, architecture)
    check_same_options(checkpoint, config)
    return config, restored(architecture, checkpoint["elements"], checkpoint["trainer"]["model"])


def _fresh(config: TrainConfig, team: Team) -> tuple[TrainConfig, Potential | None]:
    if config.optimizer is None and config.chosen_optimizer == "soap" and team.leads:
        logger.warning(
            "Training with soap, since lr or a soap_ option is given and no optimizer is named. "
            "For the default optimizer, give --optimizer auto --lr X, where X is a multiplier."
        )
    config, model = replace(config, optimizer=config.chosen_optimizer), None
    if config.init:
        model = load_potential(config.init)
        if model.radii is not None and not config.repulsion:
            raise InputError(
                f"{config.init} has repulsion, which fine-tuning cannot remove. Leave that option "
                "out."
            )
        config = setup.with_architecture(config, model.config)
        config = replace(config, repulsion=model.radii is not None)
    return replace(config, batch_edges=config.batch_edges or setup.most_edges(config, team)), model


def _describe(dataset: Dataset, kept: np.ndarray, held: np.ndarray, config: TrainConfig) -> None:
    keys = "; ".join(f"{kind} from {', '.join(k)}" for kind, k in dataset.keys.items() if k)
    logger.info("%d training and %d validation frames; %s.", len(kept), len(held), keys)
    close = np.count_nonzero(dataset.records["closeness"][kept] < OUTER)
    if config.repulsion and close > 0.01 * len(kept):
        logger.warning(
            "%d training frames have atoms so close that the built-in repulsion takes over from "
            "the network. A new model fits them better with --no-repulsion, but may then collapse.",
            close,
        )
    size = len(kept) / len(dataset.partition(kept, config.batch_size, config.batch_edges))
    if size < len(kept) / math.ceil(len(kept) / config.batch_size):
        logger.warning(
            "To bound memory, a batch has about %.1f frames, not %d. --batch-edges is %d.",
            *(size, config.batch_size, config.batch_edges),
        )
