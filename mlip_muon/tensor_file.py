"""Tensors and a JSON header in one safetensors file, with a version and a checksum."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from mlip_muon.errors import InputError, check_format
from mlip_muon.files import write_atomically


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    content = b"".join(tensors[name].numpy().tobytes() for name in sorted(tensors))
    return hashlib.sha256(content).hexdigest()


def fingerprint(model: nn.Module) -> str:
    """Of the weights. It is the same on any device, and in float32 as in float64."""
    return _checksum({name: p.detach().float().cpu() for name, p in model.named_parameters()})


def write_tensors(
    path: str | PathLike[str], key: str, header: dict[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """The header goes under `key` in the metadata, and so tells one kind of file from another."""
    tensors = {name: x.detach().cpu().contiguous() for name, x in tensors.items()}
    metadata = {key: json.dumps(header | {"sha256": _checksum(tensors)})}
    write_atomically(Path(path), safetensors.torch.save(tensors, metadata))


def has_key(path: Path, key: str) -> bool:
    """Whether it is a file of this kind. One that cannot be read is not."""
    try:
        with safe_open(path, "pt") as file:
            return key in (file.metadata() or {})
    except (SafetensorError, OSError):
        return False


@contextmanager
def read_tensors(
    path: str | PathLike[str], key: str, newest: int, what: str
) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    """Yield the header and the tensors. If they then prove unusable, the file is called damaged."""
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[key])
            check_format(str(path), header["format"], newest)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(tensors) != header["sha256"]:
            raise ValueError("wrong checksum")
        yield header, tensors
    except InputError:
        raise
    except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{path} is damaged, or is not {what} ({type(error).__name__}: {str(error)[:200]}). "
            "Copy it again from the run that wrote it."
        ) from None
