"""The public optimizers. Their arguments are their rules' options."""

from typing import ClassVar

from mlip_muon.optim.optimizer import BlockOptimizer
from mlip_muon.optim.rules import muon, soap


class Muon(BlockOptimizer, rule=muon.MUON):
    """Muon on every matrix block of a model, and AdamW on the rest.

    Args:
        params: The model. Or groups, from `param_groups`, NequIP or Allegro. Or bare parameters,
            of which the 2-D ones are taken as matrices.
        adam: Options for the rest: `lr` or `lr_ratio`, `weight_decay`, `betas`, `eps`, `amsgrad`.
            With `"rule": "sgd"` they take momentum SGD: `momentum`, `dampening`, `nesterov`.
        compile: Whether to compile the step, into one graph.
    """


class SOAP(BlockOptimizer, rule=soap.SOAP):
    """SOAP on every matrix block of a model, and AdamW on the rest. It is used as `Muon` is.

    Args:
        params: The model, groups or parameters, as for `Muon`.
        adam: Options for the rest, as for `Muon`, and `anneal`. `lr_ratio` is 0.15 by default.
        compile: Whether to compile the step, but for the refresh, into one graph.
    """

    adamw_defaults: ClassVar = {"lr_ratio": 0.15}
