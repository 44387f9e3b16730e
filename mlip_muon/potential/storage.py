"""A potential as one safetensors file that carries its configuration."""

from collections.abc import Sequence
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlip_muon.errors import InputError
from mlip_muon.potential.config import ModelConfig
from mlip_muon.potential.model import Potential
from mlip_muon.tensor_file import fingerprint, read_tensors, write_tensors

FORMAT, KEY = 5, "mlip_muon"


def save_potential(model: Potential, path: str | PathLike[str]) -> None:
    card = dict(model.card)
    if card.get("weights") != fingerprint(model):  # it has been trained on since
        card = {"isolated": card.get("isolated", [])}
    header = {"format": FORMAT, "config": asdict(model.config), "elements": model.elements}
    write_tensors(path, KEY, header | {"card": card}, model.state_dict())


def restored(
    config: ModelConfig,
    elements: Sequence[int],
    tensors: dict[str, Tensor],
    card: dict[str, Any] | None = None,
) -> Potential:
    with torch.random.fork_rng(devices=[]):  # the initial weights are thrown away
        model = Potential(config, elements)
    model.to(tensors["embedding.weight"].dtype).load_state_dict(tensors)
    model.card = dict(card or {})
    return model


def load_potential(path: str | PathLike[str]) -> Potential:
    """The saved model, on the CPU and in evaluation mode. Nothing in the file is executed."""
    if not Path(path).is_file():
        raise InputError(f"{path} is not a file. Give the path of a model.safetensors.")
    with read_tensors(path, KEY, FORMAT, "an mlip-muon model") as (header, tensors):
        config = ModelConfig(**header["config"])
        return restored(config, header["elements"], tensors, header.get("card")).eval()
