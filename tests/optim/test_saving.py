"""Whatever is saved loads, and goes on to the same bits."""

import pickle
import warnings

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from mlip_muon import SOAP, Auto, Muon, param_groups
from tests.optim.reference import assert_same, snapshot, through_a_file, zoo
from tests.optim.test_edits import train

LAYERS = [*zoo(), "attention", "empty"]
RESTS = [{}, {"rule": "sgd", "lr": 0.01}, {"lr": 0.01, "amsgrad": True}]
WAYS = {
    "model": lambda model, rest: (model, {"adam": rest} if rest else {}),
    "groups": lambda model, rest: (param_groups(model, {"lr": 0.2}, rest), {}),
    "excluding": lambda model, rest: (param_groups(model, {}, rest, exclude="^first.bias"), {}),
    "named": lambda model, rest: (model.named_parameters(), {"adam": rest} if rest else {}),
    "bare": lambda model, rest: ([{"params": x.parameters()} for x in model.values()], {}),
}


def build(cls, layers, frozen, way, rest):
    known = zoo()
    known["attention"], known["empty"] = nn.MultiheadAttention(4, 2), nn.Embedding(0, 3)
    model = nn.ModuleDict({"first": nn.Linear(3, 4)} | {name: known[name] for name in layers})
    for name in frozen & {*layers}:
        model[name].requires_grad_(False)
    params, options = WAYS[way](model, {} if cls is Auto else rest)
    return model, cls(params, **options)


@settings(max_examples=50)
@example(SOAP, ["attention"], set(), "groups", RESTS[1], False)
@example(Muon, ["attention", "norm"], {"attention"}, "groups", RESTS[1], True)
@given(
    st.sampled_from([Auto, Muon, SOAP]),
    st.lists(st.sampled_from(LAYERS), unique=True, max_size=4),
    st.sets(st.sampled_from(LAYERS)),
    st.sampled_from([*WAYS]),
    st.sampled_from(RESTS),
    st.booleans(),
)
def test_any_state_goes_on(cls, layers, frozen, way, rest, thaws):
    with warnings.catch_warnings(action="ignore"):
        first, second = (build(cls, layers, frozen, way, rest) for _ in range(2))
        train(*first, [0])
        if thaws:
            first[0].requires_grad_(True)
        train(*first, [1])
        for source, target in zip(first, second, strict=True):
            target.load_state_dict(through_a_file(source.state_dict()))
        runs = first, second, pickle.loads(pickle.dumps(first))
        for model, optimizer in runs:
            train(model.requires_grad_(True), optimizer, [2, 3])
    for other in runs[1:]:
        assert_same(snapshot(*other), snapshot(*first))


def test_a_state_of_another_rule_for_the_rest_is_refused():
    sgd, adamw = (build(SOAP, ["attention"], set(), "groups", rest)[1] for rest in RESTS[1::-1])
    with pytest.raises(ValueError, match="was under sgd and is under adamw"):
        adamw.load_state_dict(sgd.state_dict())


def test_an_older_routings_state_loads_where_the_groups_name_sgd():
    """The release that saved it had no matrices in the attention's packed weight."""
    model, optimizer = build(SOAP, ["attention"], set(), "groups", RESTS[1])
    rest = {"use_muon": False, **RESTS[1]}
    groups = [
        {"params": [model.first.weight, model.attention.out_proj.weight], "use_muon": True},
        {"params": [model.attention.in_proj_weight], **rest},
        {"params": [p for p in model.parameters() if p.ndim == 1], **rest},
    ]
    names = {p: name for name, p in model.named_parameters()}
    old = SOAP([x | {"params": [(names[p], p) for p in x["params"]]} for x in groups], 0.02)
    train(model, old, [0])
    saved = through_a_file(old.state_dict())
    for group in saved["param_groups"]:
        group["routing"] = 1
    optimizer.load_state_dict(saved)
    assert optimizer.plan["attention.in_proj_weight"].rule == "sgd"
    torch.testing.assert_close(optimizer.state_dict()["state"], saved["state"])
