"""The split and the model that a run starts from."""

from dataclasses import replace

import numpy as np
import torch

from mlip_muon.data import Dataset, statistics
from mlip_muon.data.statistics import fit_shifts, is_isolated, reference_energies
from mlip_muon.errors import InputError
from mlip_muon.optim import parameters_by_name
from mlip_muon.potential import ModelConfig, Potential
from mlip_muon.training.config import TrainConfig
from mlip_muon.training.distributed import Team
from mlip_muon.training.loss import label_counts
from mlip_muon.training.metrics import predictions

EDGE_FEATURES = 35_000_000  # 40,000 edges of the default architecture


def split(dataset: Dataset, config: TrainConfig) -> tuple[np.ndarray, np.ndarray]:
    """Indices for training and for validation. Isolated atoms always train."""
    candidates = np.flatnonzero(~is_isolated(dataset))
    if len(candidates) < 2:
        raise InputError(
            f"training needs at least 2 frames besides isolated atoms, and got {len(candidates)}. "
            "Add frames."
        )
    count = min(max(round(len(candidates) * config.validation_fraction), 1), len(candidates) - 1)
    held = np.sort(np.random.default_rng(config.seed).permutation(candidates)[:count])
    kept = np.setdiff1d(np.arange(len(dataset)), held)
    for name, indices in ("training", kept), ("validation", held):
        if not np.dot(label_counts(dataset.records[indices]), config.loss_weights):
            raise InputError(
                f"no {name} frame has a label with a weight in the loss. Check the weights."
            )
    if not dataset.records["pairs"][kept].any():
        raise InputError(
            f"no two atoms are within the cutoff of {config.model.cutoff:g} Å. Check the unit of "
            "length, or raise --model.cutoff."
        )
    return kept, held


def most_edges(config: TrainConfig, team: Team) -> int:
    """A bound on a batch that keeps a step within about 2 GB on a CPU, and 10 GB on each GPU."""
    model = config.model
    features = model.layers * model.width * (model.l_max + 1) ** 2
    return max(1, EDGE_FEATURES // features * (5 * team.size if team.device.type == "cuda" else 1))


def with_architecture(config: TrainConfig, architecture: ModelConfig) -> TrainConfig:
    """The options of a run that fine-tunes a model of this architecture."""
    if config.model not in (ModelConfig(), architecture):
        raise InputError(
            f"{config.init} has the architecture {architecture}, which fine-tuning cannot change. "
            "Leave the model options out."
        )
    return replace(config, model=architecture)


def new_model(dataset: Dataset, indices: np.ndarray, config: TrainConfig) -> Potential:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        return Potential(config.model, *statistics(dataset, indices))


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


def refit_shifts(model: Potential, dataset: Dataset, indices: np.ndarray, team: Team) -> None:
    """Remove the part of the energy error that is a constant for each element."""
    for number, energy in reference_energies(dataset).items():
        model.shifts[model.elements.index(number)] = energy
    residuals = torch.zeros(len(indices), dtype=torch.float64)
    mine = slice(team.rank, None, team.size)
    errors = [
        labels.energy - p.energy for p, _, labels in predictions(model, dataset, indices[mine])
    ]
    if errors:
        residuals[mine] = torch.cat(errors).cpu()
    change = fit_shifts(dataset, indices, model.elements, team.total(residuals).numpy())
    model.shifts += torch.from_numpy(change).to(team.device)
