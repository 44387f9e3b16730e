"""A potential as one safetensors file that carries its configuration."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from os import PathLike
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mlip_muon.errors import InputError, check_format
from mlip_muon.files import write_atomically
from mlip_muon.potential.config import ModelConfig
from mlip_muon.potential.model import Potential

FORMAT = 3


def _checksum(tensors: dict[str, Tensor]) -> str:
    content = b"".join(tensors[name].numpy().tobytes() for name in sorted(tensors))
    return hashlib.sha256(content).hexdigest()


def save_potential(model: Potential, path: str | PathLike[str]) -> None:
    tensors = {name: x.detach().cpu().contiguous() for name, x in model.state_dict().items()}
    header = {
        "format": FORMAT,
        "config": asdict(model.config),
        "elements": model.elements,
        "sha256": _checksum(tensors),
    }
    write_atomically(Path(path), safetensors.torch.save(tensors, {"mlip_muon": json.dumps(header)}))


def restored(config: ModelConfig, elements: Sequence[int], tensors: dict[str, Tensor]) -> Potential:
    with torch.random.fork_rng(devices=[]):  # the initial weights are thrown away
        model = Potential(config, elements)
    model.to(tensors["embedding.weight"].dtype).load_state_dict(tensors)
    return model


def load_potential(path: str | PathLike[str]) -> Potential:
    """The saved model, on the CPU and in evaluation mode. Nothing in the file is executed."""
    if not Path(path).is_file():
        raise InputError(f"{path} is not a file. Give the path of a model.safetensors.")
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["mlip_muon"])
            check_format(str(path), header["format"], FORMAT)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(tensors) != header["sha256"]:
            raise ValueError("wrong checksum")
        model = restored(ModelConfig(**header["config"]), header["elements"], tensors)
    except InputError:
        raise
    except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{path} is damaged, or is not an mlip-muon model ({type(error).__name__}: "
            f"{str(error)[:200]}). Copy it again from the run that wrote it."
        ) from None
    return model.eval()
