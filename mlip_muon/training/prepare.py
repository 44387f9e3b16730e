"""Check and build all that a run needs, and write nothing."""

import copy
import logging
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from ase.data import chemical_symbols

from mlip_muon.compiler import require_compiler
from mlip_muon.data import Dataset
from mlip_muon.data.consistency import check_consistency
from mlip_muon.data.labels import KINDS
from mlip_muon.data.sources import Sources
from mlip_muon.data.statistics import is_isolated, reference_energies
from mlip_muon.errors import InputError
from mlip_muon.optim import Auto
from mlip_muon.potential import ModelConfig, Potential, forces_of, load_potential
from mlip_muon.potential.limits import Limits
from mlip_muon.potential.new_elements import with_elements
from mlip_muon.potential.storage import restored
from mlip_muon.sensitivity.memory import Memory, remember
from mlip_muon.training import choice, setup, split, timing
from mlip_muon.training.checkpoint import as_it_began, check_same_data, check_same_options, identity
from mlip_muon.training.config import TrainConfig
from mlip_muon.training.distributed import Team
from mlip_muon.training.extension import Earlier, with_multiplier
from mlip_muon.training.loop import Trainer, make_optimizer
from mlip_muon.training.migration import add_split
from mlip_muon.training.objective import Objective
from mlip_muon.training.tracking import require_logger

MOST_BINDING = 20  # eV/atom; tungsten has 9

logger = logging.getLogger("mlip_muon")


def prepare(
    data: Sources,
    config: TrainConfig,
    checkpoint: Any,
    team: Team,
    started: float = 0.0,
    earlier: Earlier | None = None,
) -> tuple[Trainer, np.ndarray, Limits | None]:
    """The trainer, the indices of the validation frames, and the limits of the finished model.

    The options' minutes count from `started`, on the clock of `time.monotonic`.
    """
    require_logger(config.log)
    config, model = _resumed(config, checkpoint) if checkpoint else _fresh(config)
    if config.compile:
        require_compiler(team.device)
    minutes, is_choosing = config.minutes, config.epochs is None
    deadline = minutes and started + 60 * minutes
    data, config = choice.with_cutoff(data, config)
    dtype, doubt = getattr(torch, config.dtype), partial(refuse, config)
    dataset = Dataset(data, config.model.cutoff, config, None, dtype, doubt=doubt)
    known, count = model.elements if model else (), len(dataset)
    elements = sorted({*known, *split.trained_elements(dataset)})
    indices = split.usable(dataset, elements)
    if config.validation:
        dataset.extend(config.validation, elements)
    if checkpoint:
        if checkpoint["split"] is None:
            add_split(checkpoint, dataset, count, config)
        check_same_data(checkpoint, identity(config, dataset)["data"])
        kept, held = (x.numpy() for x in checkpoint["split"])
    else:
        if not config.trust_labels:
            check_consistency(dataset, doubt)
        is_replaced = is_isolated(dataset) & dataset.composition[:, [*config.references]].any(1)
        indices = indices[~is_replaced[indices]]
        config = choice.with_validation(config, len(indices))
        kept, held = _split(dataset, indices, count, config, earlier)
        _check_isolated(dataset, kept, elements, config)
        config = choice.with_work(config, dataset, kept, team, deadline)
    if team.leads:
        _describe(dataset, kept, held, config)

    new = [z for z in elements if z not in known] if model else []
    if model and new:
        model = with_elements(model, new)
        if team.leads:
            logger.info("New to the model: %s.", ", ".join(chemical_symbols[z] for z in new))
    model = (model or setup.new_model(dataset, kept, config, elements)).to(team.device, dtype)
    limits = _limits(model, dataset, kept if config.validation else indices, config, checkpoint)
    card = model.card
    if limits and not checkpoint:
        model.withdraw_core(limits)
    model.limits, model.card = None, {}  # they change nothing on training frames, but take time
    model.fuse()
    if config.init and not checkpoint:  # new data often have another zero of energy
        config = _with_isolated_atoms(config, model, card.get("isolated", []), dataset, kept, team)
        setup.refit_shifts(model, dataset, kept, team, config.references)
    if earlier:
        config = with_multiplier(config, model, card, dataset, kept)
    setup.freeze(model, config.freeze)
    keep = _memory(model, known, checkpoint, team) if config.keep else None
    optimizer = partial(_optimizer, model, config, keep, new)
    objective = Objective(model, bool(config.compile))
    trainer = Trainer(objective, optimizer(), dataset, kept, config, team)
    if minutes and deadline:
        if config.compile and team.leads:
            logger.info("Compiling the training step.")
        start = copy.deepcopy(model.state_dict())
        config = replace(config, epochs=timing.epochs_within(trainer, held, deadline, minutes))
        model.load_state_dict(start)
        with timing.quietly():
            trainer.restart(optimizer(), config)
    if is_choosing and team.leads:
        logger.info("Chose %s.", choice.as_text(config, len(trainer.batches(0))))
    return trainer, held, limits


def _optimizer(
    model: Potential, config: TrainConfig, keep: Memory | None, new: list[int]
) -> torch.optim.Optimizer:
    try:
        optimizer = make_optimizer(model, config, keep)
    except ValueError as error:
        remedy = " Or freeze fewer parts, or use --optimizer adamw." if config.freeze else ""
        if config.lr and config.optimizer == "auto" and re.search(r"\blr\b", str(error)):
            remedy = " Leave --lr out, or give --optimizer adamw, soap or muon with that rate."
        raise InputError(f"{error}{remedy}") from None
    if isinstance(optimizer, Auto):
        optimizer.new_elements = [z in new for z in model.elements]
    return optimizer


def refuse(config: TrainConfig, kind: str, message: str) -> None:
    """Stop at a doubt, unless the options make it harmless."""
    weights = dict(zip(KINDS, config.loss_weights, strict=True))
    weights |= dict.fromkeys(["torque", "turned", "sign"], config.forces_weight)
    weights |= {"energies": weights["energy"], "isolated": not config.isolated_atoms}
    if weights.get(kind, True) and not config.trust_labels:
        raise InputError(f"{message} To train on the labels as they are, give --trust-labels.")


def _split(
    dataset: Dataset, indices: np.ndarray, count: int, config: TrainConfig, earlier: Earlier | None
) -> tuple[np.ndarray, np.ndarray]:
    """The frames after the first `count` are those of `validation`."""
    if earlier:
        earlier.check_present(dataset)
    if not config.validation:
        return (earlier.split if earlier else split.split)(dataset, config, indices)
    given = count + np.flatnonzero(dataset.weights[count:].any(1))
    return split.checked(dataset, config, indices, split.apart(dataset, indices, given))


def _with_isolated_atoms(
    config: TrainConfig,
    model: Potential,
    isolated: Sequence[int],
    dataset: Dataset,
    kept: np.ndarray,
    team: Team,
) -> TrainConfig:
    """With the starting model's `isolated` atoms, if the new frames have its zero of energy."""
    shifts = dict(zip(model.elements, model.shifts.tolist(), strict=True))
    given = reference_energies(dataset, config.references)
    if not (inherited := {chemical_symbols[z]: shifts[z] for z in isolated if z not in given}):
        return config
    agree = all(abs(given[z] - shifts[z]) <= setup.SAME_ZERO for z in isolated if z in given)
    if agree and setup.has_same_zero(model, dataset, kept, team, isolated):
        return replace(config, isolated_atoms=inherited | config.isolated_atoms)
    if team.leads:
        logger.info(
            "These frames have another zero of energy than the starting model, so its isolated "
            "atoms do not hold for them. Give --isolated-atoms if you need cohesive energies."
        )
    return config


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
        if config.init:  # the starting model may have the others
            return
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


def _fresh(config: TrainConfig) -> tuple[TrainConfig, Potential | None]:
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
    return config, model


def _describe(dataset: Dataset, kept: np.ndarray, held: np.ndarray, config: TrainConfig) -> None:
    keys = "; ".join(f"{kind} from {', '.join(k)}" for kind, k in dataset.keys.items() if k)
    logger.info("%d training and %d validation frames; %s.", len(kept), len(held), keys)
    is_unused = dataset.weights.any(1) & (dataset.records["pairs"] > 0)
    is_unused[kept] = is_unused[held] = False
    if is_unused.any():
        logger.info(
            "%d frames are left out, so that no validation frame is nearly a training frame.",
            is_unused.sum(),
        )
    assert config.batch_size
    size = len(kept) / len(dataset.partition(kept, config.batch_size, config.batch_edges))
    if size < len(kept) / math.ceil(len(kept) / config.batch_size):
        logger.warning(
            "To bound memory, a batch has about %.1f frames, not %d. --batch-edges is %d.",
            *(size, config.batch_size, config.batch_edges),
        )
