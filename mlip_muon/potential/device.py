"""Choose where a potential runs."""

import re

import torch

from mlip_muon.errors import InputError


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise InputError(f"device is {name!r}. Choose cpu, cuda, cuda:N or auto.")
    device, found = torch.device(name), torch.cuda.device_count()
    if device.type == "cuda" and (device.index or 0) >= found:
        raise InputError(f"device is {name}, but torch finds {found} GPUs. Choose another, or cpu.")
    return device
