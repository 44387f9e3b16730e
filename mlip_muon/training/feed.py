"""Keep a GPU supplied with batches."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _each(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    return getattr(value, "_make", tuple)(_each(function, item) for item in value)


def feed(
    load: Callable[[np.ndarray], Any], batches: Sequence[np.ndarray], device: torch.device
) -> Iterator[Any]:
    """`load(batch)` for each batch, on the device. It gives tensors, in nested tuples.

    For a GPU, a thread reads the next batch into pinned memory, so that no copy blocks.
    """
    if device.type != "cuda":
        yield from map(load, batches)
        return

    def pinned(batch: np.ndarray) -> Any:
        with torch.cuda.device(device):  # a new thread starts on the first GPU
            return _each(Tensor.pin_memory, load(batch))

    with ThreadPoolExecutor(1) as reader:
        waiting = [reader.submit(pinned, batch) for batch in batches[:1]]
        for k in range(len(batches)):
            ready = waiting.pop().result()
            waiting += [reader.submit(pinned, batch) for batch in batches[k + 1 : k + 2]]
            yield _each(lambda x: x.to(device, non_blocking=True), ready)
