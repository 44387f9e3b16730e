"""Notice when a model no longer has the parameters that its optimizer was given."""

from collections.abc import Callable, Container
from weakref import ref

from torch import Tensor, nn

from mlip_muon.optim import _torch
from mlip_muon.optim.structure.parameters import places


class Owners:
    """Where each parameter lies in the model, which this does not keep alive."""

    def __init__(self, model: nn.Module) -> None:
        self._places = [
            (ref(module), key, p, name)
            for name, p, module, key in places(model)
            if not _torch.is_sharded(p)  # `fully_shard` swaps those itself
        ]

    def check(self, held: Callable[[], Container[Tensor]]) -> None:
        """A layer that was removed or resized is no mistake, nor one that was given a group."""
        for owner, key, p, name in self._places:
            if (module := owner()) is None or (now := _torch.own_parameter(module, key)) is p:
                continue
            if (
                now is not None
                and now.grad is not None
                and now.shape == p.shape
                and now not in held()
            ):
                raise RuntimeError(
                    f"The model's {name} was replaced after the optimizer was made, as "
                    "load_state_dict(assign=True) does, so a step would not train it. Make the "
                    "optimizer after the weights are loaded, or load them without assign."
                )
