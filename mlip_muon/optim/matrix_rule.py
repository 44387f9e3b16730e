"""What the rules for matrices share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mlip_muon.optim.buckets import Buckets, Size
from mlip_muon.optim.plan import Entry
from mlip_muon.optim.rule import FlatRule, Options


class MatrixRule(FlatRule):
    def __init__(
        self,
        params: list[Tensor],
        entries: Sequence[Entry],
        options: Options,
        kind: Callable[[Size], object] = lambda size: None,
    ) -> None:
        super().__init__(params, entries, options)
        self.buckets = Buckets(entries, self.device, kind)

    def usable_gradient(self, ok: Tensor) -> Tensor:
        """The flat gradient, or zeros in a skipped step."""
        return self.buffer.nan_to_num_().mul_(ok)  # on a CPU, much faster than a masked fill

    def update_sizes(self) -> dict[str, Tensor]:
        weights, views = self.new_flat()
        torch._foreach_copy_(views, self.params)
        found: list[dict[int, Tensor]] = [{} for _ in self.params]
        pairs = zip(self.buckets.gather(self.buffer), self.buckets.gather(weights), strict=True)
        for bucket, (change, weight) in zip(self.buckets.buckets, pairs, strict=True):
            norms = torch.linalg.matrix_norm(change)
            ratios = torch.where(norms > 0, norms / torch.linalg.matrix_norm(weight), 0)
            for member in bucket.members:
                found[member.parameter][member.order] = ratios[member.rows]
        return {
            entry.name: torch.cat([parts[n] for n in sorted(parts)])
            for entry, parts in zip(self.entries, found, strict=True)
        }
