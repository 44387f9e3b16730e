"""Check and build all that a run needs, and write nothing."""

import logging
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from ase.data import chemical_symbols

from mlip_muon.compiler import require_compiler
from mlip_muon.data import Dataset
from mlip_muon.data.sources import Sources
from mlip_muon.errors import InputError
from mlip_muon.potential import ModelConfig, Potential, load_potential
from mlip_muon.potential.elements import with_elements
from mlip_muon.potential.repulsion import OUTER
from mlip_muon.potential.storage import restored
from mlip_muon.training import setup, split
from mlip_muon.training.checkpoint import as_it_began, check_same_data, check_same_options, identity
from mlip_muon.training.config import TrainConfig
from mlip_muon.training.distributed import Team
from mlip_muon.training.loop import Trainer, make_optimizer
from mlip_muon.training.objective import Objective

logger = logging.getLogger("mlip_muon")


def prepare(
    data: Sources, config: TrainConfig, checkpoint: Any, team: Team
) -> tuple[Trainer, np.ndarray]:
    """The trainer, and the indices of the validation frames."""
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
    if team.leads:
        _describe(dataset, kept, held, config)

    new = [z for z in elements if z not in known] if model else []
    if model and new:
        model = with_elements(model, new)
        if team.leads:
            logger.info("New to the model: %s.", ", ".join(chemical_symbols[z] for z in new))
    model = (model or setup.new_model(dataset, kept, config, elements)).to(team.device, dtype)
    if config.compile and team.device.type == "cpu":
        model.fuse()
    if config.init and not checkpoint:  # new data often have another zero of energy
        setup.refit_shifts(model, dataset, kept, team)
    setup.freeze(model, config.freeze)
    try:
        optimizer = make_optimizer(model, config, bool(new))
    except ValueError as error:
        raise InputError(f"{error} Or freeze fewer parts, or use --optimizer adamw.") from None
    return Trainer(Objective(model, config.compile), optimizer, dataset, kept, config, team), held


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
