"""A short run of each recipe on fixed gradients. A change of its mathematics shows in it."""

from functools import partial

import torch

from mlip_muon import SOAP, Auto, Muon, param_groups
from tests.optim.reference import set_gradients, weights, zoo


def auto(model, compile=False, **options):
    return Auto(param_groups(model, options, options), weight_decay=0.1, compile=compile)


RECIPES = {
    "muon": partial(Muon, weight_decay=0.1),
    "muon-sgd": partial(Muon, weight_decay=0.1, adam={"rule": "sgd"}),
    "soap": partial(SOAP, weight_decay=0.1),
} | {
    f"auto-{recipe}{'-pretrained' * pretrained}": partial(
        auto, recipe=recipe, pretrained=pretrained
    )
    for recipe in (1, 2, 3, 4)
    for pretrained in (False, True)
}
# Of 20 elements. At the default momentum, 60 steps would end before sharing shortens it.
RECIPES["auto-2-many"] = RECIPES["auto-2"]
RECIPES |= {f"auto-{k}-many": partial(RECIPES[f"auto-{k}"], momentum=0.95) for k in (3, 4)}


def trajectory(name, **options):
    """[3, weights]: their change after 20, 40 and 60 steps.

    There is a spike, elements are absent, and from step 40 on the gradients are of a new task.
    Recipe 4 refreshes less often in a long run, so its count of steps leaps twice.
    """
    model = zoo(torch.float64, elements=20 if name.endswith("many") else 3)
    model.elements = range(19, 39) if name.endswith("many") else None
    optimizer, start, changes = RECIPES[name](model, **options), weights(model), []
    set_gradients(model, 99, 30)
    new_task = [p.grad for p in model.parameters()]
    for step in range(60):
        set_gradients(model, step, 100 if step == 12 else 2 ** (step % 3))
        for p, drift in zip(model.parameters(), new_task, strict=True):
            p.grad += drift * (step >= 40)
        model.skip.weight.grad.view(6, -1, 5)[:, step % 3] = 0
        model.embedding.weight.grad[step % 3] = 0
        for group in optimizer.param_groups if name.startswith("auto-4") else ():
            group["calls"] = {20: 90, 40: 395}.get(step, group["calls"])
        optimizer.step()
        if step % 20 == 19:
            changes.append(torch.cat([(x - start[k]).flatten() for k, x in weights(model).items()]))
    return torch.stack(changes)
