"""The model that a run starts from."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from mlip_muon.data import Dataset, statistics
from mlip_muon.data.statistics import fit_shifts, reference_energies
from mlip_muon.errors import InputError
from mlip_muon.optim import parameters_by_name
from mlip_muon.potential import ModelConfig, Potential
from mlip_muon.potential.limits import Limits
from mlip_muon.training.config import TrainConfig
from mlip_muon.training.distributed import Team
from mlip_muon.training.misfits import frame_errors

EDGE_FEATURES = 35_000_000  # 40,000 edges of the default architecture
SAME_ZERO = 0.1  # eV/atom; other settings of one method stay within it


def most_edges(config: TrainConfig, team: Team) -> int:
    """A bound on a batch that keeps a step within about 2 GB on a CPU, and 10 GB on each GPU."""
    model = config.model
    features = model.layers * model.width * (model.l_max + 1) ** 2
    return max(1, EDGE_FEATURES // features * (5 * team.size if team.device.type == "cuda" else 1))


def with_architecture(config: TrainConfig, architecture: ModelConfig) -> TrainConfig:
    """The options of a run that fine-tunes a model of this architecture."""
    if config.model != ModelConfig() and config.model.over(architecture) != architecture:
        raise InputError(
            f"{config.init} has the architecture {architecture}, which fine-tuning cannot change. "
            "Leave the model options out."
        )
    return replace(config, model=replace(architecture))  # with all of its options given


def new_model(
    dataset: Dataset,
    indices: np.ndarray,
    config: TrainConfig,
    elements: Sequence[int] | None = None,
) -> Potential:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        constants = statistics(dataset, indices, elements, config.references)
        constants = constants._replace(scale=constants.scale * (config.output_scale or 1))
        return Potential(config.model, *constants, config.repulsion)


def widened_limits(model: Potential, dataset: Dataset, indices: np.ndarray) -> Limits:
    """The model's own, if it has any, and those of these frames. On the CPU."""
    assert model.radii is not None
    limits = copy.deepcopy(model.limits or Limits(len(model.elements), model.config.cutoff)).cpu()
    graphs = (dataset.batch(batch)[0] for batch in dataset.partition(indices, 256, 200_000))
    limits.widen(graphs, model.numbers.cpu(), model.radii.cpu())
    return limits


def freeze(model: Potential, patterns: list[str]) -> None:
    for pattern in patterns:
        try:
            found = parameters_by_name(model, pattern)
        except ValueError as error:
            raise InputError(f"freeze: {error}") from None
        if not found:
            names = ", ".join(name for name, _ in model.named_parameters())
            raise InputError(f"freeze: {pattern!r} matches no parameter. The model has {names}.")
        for parameter in found.values():
            parameter.requires_grad_(False)
    if not any(p.requires_grad for p in model.parameters()):
        raise InputError("freeze leaves nothing to train. Freeze fewer parts.")


def refit_shifts(
    model: Potential,
    dataset: Dataset,
    indices: np.ndarray,
    team: Team,
    isolated: Mapping[int, float] | None = None,
    *,
    robust: bool = True,
) -> None:
    """Remove the part of the energy error that is a constant for each element."""
    references = reference_energies(dataset, isolated)
    for number, energy in references.items():
        if number in model.elements:
            model.shifts[model.elements.index(number)] = energy
    residuals = frame_errors(model, dataset, indices, team)[:, 0]
    change = fit_shifts(dataset, indices, model.elements, residuals, references, robust)
    model.shifts += torch.from_numpy(change).to(team.device)


def has_same_zero(
    model: Potential, dataset: Dataset, indices: np.ndarray, team: Team, known: Collection[int]
) -> bool:
    """Whether these frames' energies fit the shifts that the model has for the `known` elements."""
    residuals = frame_errors(model, dataset, indices, team)[:, 0]
    change = fit_shifts(dataset, indices, model.elements, residuals, known)
    residuals -= dataset.composition[:, model.elements][indices] @ change
    errors = (residuals / dataset.records["atoms"][indices])[np.isfinite(residuals)]
    # Frames of a new kind have large errors, so it is enough if a quarter of them fit.
    low, high = np.quantile(errors, [0.25, 0.75]) if len(errors) else (0, 0)
    return bool(low <= SAME_ZERO and high >= -SAME_ZERO)
