import io
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from e3nn import nn as e3nn_nn
from e3nn import o3
from torch import nn

from mlip_muon import SOAP, Auto, Muon, make_plan, optim, param_groups
from mlip_muon.nn import EdgeMLP, IrrepsLinear
from mlip_muon.optim import Block, Layout, register_layout
from mlip_muon.optim.structure.layouts import registry
from tests.optim.reference import assert_same, run, weights, zoo


def rules(plan):
    return {entry.name: entry.rule for entry in plan}


def matrices_of(model, **selection):
    return {name for name, rule in rules(make_plan(model, **selection)).items() if rule == "muon"}


def load_update(module, **selection):
    """Make the module's weight one exactly orthogonal update."""
    nn.init.zeros_(module.double().weight)
    run(module, Muon(param_groups(module, **selection), 1.0, ns_steps=20, scale="none"), [0])


def assert_flat_spectrum(matrix):
    values = torch.linalg.svdvals(matrix)
    torch.testing.assert_close(values, values.mean().expand_as(values))
    assert values.mean() > 0.01


@pytest.mark.parametrize(
    ("irreps_in", "irreps_out", "options"),
    [
        ("8x0e+8x0e", "5x0e+4x0e", {}),
        ("4x0e+0x1o+3x0e", "6x0e+2x1o+0x0e", {"biases": True}),
        ("4x0e", "3x0e", {"f_in": 2, "f_out": 3}),
        ("4x0e+2x0e", "3x0e", {"f_in": 2, "f_out": 5, "biases": True}),
    ],
)
def test_the_whole_map_of_an_e3nn_linear_is_orthogonalized(irreps_in, irreps_out, options):
    """The map is read off the module's own outputs, not off our idea of its layout."""
    module = o3.Linear(irreps_in, irreps_out, **options)
    load_update(module)
    shape = (
        (options["f_in"], module.irreps_in.dim) if "f_in" in options else (module.irreps_in.dim,)
    )
    basis = torch.eye(torch.Size(shape).numel(), dtype=torch.float64).view(-1, *shape)
    matrix = (module(basis) - module(0 * basis)).flatten(1)
    assert_flat_spectrum(matrix[:, matrix.abs().sum(0) > 0])


def test_each_element_of_a_self_connection_is_orthogonalized_on_request():
    module = o3.FullyConnectedTensorProduct("5x0e+4x1o", "3x0e", "7x0e+2x1o")
    assert rules(make_plan(module)) == {"weight": "adamw"}
    load_update(module, include=[{"type": "FullyConnectedTensorProduct"}])
    for view in module.weight_views():
        for element in range(3):
            assert_flat_spectrum(view[:, element])


def test_e3nn_modules_without_weights_of_their_own_are_passed_over():
    model = nn.ModuleList(
        [
            o3.Linear("2x0e", "2x1o"),
            o3.Linear("2x0e", "2x0e", internal_weights=False, shared_weights=False),
            e3nn_nn.FullyConnectedNet([3, 4, 1], torch.tanh),
            o3.Linear("2x0e+3x0e", "4x0e+5x0e", instructions=[(1, 0), (0, 1)]),
        ]
    )
    assert {entry.name: entry.describe_blocks() for entry in make_plan(model)} == {
        "2.layer0.weight": "3x4",
        "2.layer1.weight": "-",
        "3.weight": "3x4, 2x5",
    }


@pytest.mark.parametrize("widths", [{}, {"kdim": 3, "vdim": 5, "add_bias_kv": True}])
def test_queries_keys_and_values_are_three_matrices(widths):
    module = nn.MultiheadAttention(8, 2, **widths).double()
    for p in module.parameters():
        nn.init.zeros_(p)
    run(module, Muon(module, 1.0, ns_steps=20, scale="none"), [0])
    apart = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
    for matrix in apart if widths else module.in_proj_weight.chunk(3):
        assert_flat_spectrum(matrix)
    assert all(bool(entry.blocks) == entry.decay for entry in make_plan(module))


def test_the_plan_says_why():
    plan = make_plan(zoo())
    assert matrices_of(zoo()) == {"linear.weight", "radial.weight", "dense.weight"}
    reasons = {"embedding": "embedding", "skip": "self-conn", "readout": "readout", "norm": "gain"}
    for module, word in reasons.items():
        assert word in plan[f"{module}.weight"].reason
    assert plan.shares()["muon"] == pytest.approx(293 / 439)
    assert "6x9, 4x3" in str(plan) and "muon 66.7%" in str(plan)
    assert Muon(zoo()).plan["linear.weight"] == plan["linear.weight"]


def test_a_name_cannot_pass_for_a_row_of_the_plan():
    model = nn.ModuleDict({"a\nb": nn.Linear(2, 3, bias=False)})
    _, row, _ = str(make_plan(model)).splitlines()
    assert row.startswith(r"'a\nb.weight'  [3, 2]  muon")


@pytest.mark.parametrize("cls", [Auto, Muon])
@pytest.mark.parametrize("resumes", [False, True])
def test_the_log_has_one_line_and_on_request_the_whole_plan_once(cls, resumes, caplog):
    run(model := zoo(), first := cls(model), [0])
    for level, tables in ("INFO", 0), ("DEBUG", 1):
        caplog.clear()
        caplog.set_level(level, "mlip_muon")
        optimizer = cls(model)
        if resumes:
            optimizer.load_state_dict(first.state_dict())
        run(model, optimizer, range(2))
        assert sum(x.startswith(f"{cls.__name__} found") for x in caplog.messages) == 1
        long = [x.partition("\n")[2] for x in caplog.messages if "\n" in x]
        assert long == [str(optimizer.plan)] * tables


@pytest.mark.parametrize(("rule", "cls"), [("auto", Auto), ("muon", Muon), ("soap", SOAP)])
def test_make_plan_gives_each_optimizers_plan(rule, cls):
    model = zoo()
    assert set(make_plan(model, rule=rule)) == set(cls(model).plan)
    found = make_plan(model, rule=rule, exclude="dense")
    assert set(found) == set(cls(param_groups(model, exclude="dense")).plan)
    with pytest.raises(ValueError, match="one of muon, soap, auto"):
        make_plan(model, rule="adam")


def test_wrappers_give_the_same_plan(tmp_path):
    model = nn.Sequential(
        o3.Linear("4x0e+2x0e", "3x0e", biases=True),
        IrrepsLinear("3x0e", "4x0e"),
        EdgeMLP([4, 5, 6]),
        e3nn_nn.FullyConnectedNet([6, 3]),
        nn.Linear(3, 3),
        nn.LayerNorm(3),
    )
    plan, scripted, file = make_plan(model), torch.jit.script(model), io.BytesIO()
    torch.jit.save(scripted, file)
    file.seek(0)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(model)
    finally:
        dist.destroy_process_group()
    for wrapped in torch.compile(model), scripted, torch.jit.load(file), torch.compile(parallel):
        assert make_plan(wrapped) == plan
    inside = nn.ModuleDict({"model": torch.compile(model)})
    assert [entry[1:] for entry in make_plan(inside)] == [entry[1:] for entry in plan]
    Muon(inside).load_state_dict(Muon(model).state_dict())


def test_a_sharded_parameter_is_refused_by_name(tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    model = nn.Sequential(nn.Linear(4, 4))
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        shards = distribute_tensor(model[0].weight, init_device_mesh("cpu", (1,)), [Shard(0)])
        model[0].weight = nn.Parameter(shards)
        with pytest.raises(ValueError, match=r"0\.weight is sharded"):
            Muon(model)
    finally:
        dist.destroy_process_group()


def test_selectors():
    model, default = zoo(), matrices_of(zoo())
    for selector in "^dense", nn.Linear, {"type": "torch.nn.Linear"}, {"name": "dense.weight"}:
        assert matrices_of(model, exclude=[selector]) == default - {"dense.weight"}
        assert matrices_of(model, only=[selector]) == {"dense.weight"}
    assert matrices_of(model, include=[model.skip.weight]) == default | {"skip.weight"}
    assert matrices_of(model, include="skip", exclude="skip") == default


@pytest.mark.parametrize(
    ("selection", "words"),
    [
        ({"include": ["nothing"]}, "'nothing' selects no parameter"),
        ({"exclude": [{"type": "Conv9d"}]}, "Conv9d selects no parameter"),
        ({"include": [torch.ones(2, 2)]}, r"shape \[2, 2\] selects no"),
        ({"include": ["skip", "skip"]}, "'skip' twice"),
        ({"include": ["radial"]}, "radial.weight is frozen"),
        ({"include": [{"name": "dense.bias"}]}, "dense.bias is not a matrix"),
        ({"include": ["("]}, "not a regular expression"),
        ({"include": [3]}, "3 is no selector"),
        ({"include": []}, "include is empty"),
        ({"exclude": ["."]}, "No trainable matrix"),
    ],
)
def test_bad_selections_are_named(selection, words):
    model = zoo()
    model.radial.requires_grad_(False)
    with pytest.raises(ValueError, match=words):
        param_groups(model, **selection)


def test_frozen_parameters_are_left_out_and_tied_ones_step_once():
    single = nn.Linear(4, 4)
    tied = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False))
    tied[0].load_state_dict(single.state_dict())
    tied[1].weight = tied[0].weight
    assert list(rules(make_plan(tied))) == ["0.weight", "0.bias"]
    for model in single, tied:
        run(model, Muon(model), [0])
    assert_same(weights(tied[0]), weights(single))


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(2, 32, 32))


def test_an_unknown_layer_warns_until_it_has_a_layout(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTRY", list(registry._REGISTRY))
    with pytest.warns(UserWarning, match=r"table .*Mixer.*register_layout"):
        assert rules(make_plan(Mixer())) == {"table": "adamw"}
    block = Block(0, (2, 32, 32), (1024, 32, 1))
    register_layout(Mixer, lambda module: {"table": Layout("mixer", [block])})
    with warnings.catch_warnings(action="error"):
        assert make_plan(Mixer())["table"].describe_blocks() == "2*(32x32)"
    for wrong in block._replace(offset=1), block._replace(strides=(0, 32, 1)):
        register_layout("Mixer", lambda module, b=wrong: {"table": Layout("mixer", [b])})
        with pytest.raises(ValueError, match="blocks of table"):
            make_plan(Mixer())


def test_a_module_may_state_its_own_slices():
    module = nn.Module()
    module.weight = nn.Parameter(torch.randn(14))
    module.weight_index_slices = [(slice(0, 6), (2, 3)), ((6, 14, None), (4, 2))]
    assert make_plan(module)["weight"].describe_blocks() == "2x3, 4x2"


def test_bare_parameters_never_fall_back_in_silence():
    assert rules(Muon(nn.Linear(3, 4).named_parameters()).plan) == {
        "weight": "muon",
        "bias": "adamw",
    }
    flat = IrrepsLinear("32x0e", "32x0e")
    with (
        pytest.warns(UserWarning, match="Pass the model"),
        pytest.raises(ValueError, match="None of"),
    ):
        Muon(flat.parameters())
    with pytest.raises(ValueError, match=r"weight, of shape .* is not a matrix"):
        Muon([{"params": flat.named_parameters(), "use_muon": True}])
    with pytest.raises(ValueError, match="has no matrix"):
        Muon([{"params": [], "use_muon": True}])


def test_parameter_tools():
    model = zoo()
    assert list(optim.parameters_by_type(model, nn.LayerNorm)) == ["norm.weight", "norm.bias"]
    found = list(optim.parameters_by_name(model, r"^dense\.").values())
    assert optim.parameter_shapes(found) == [(7, 5), (7,)]
    vector = optim.flatten(found)
    assert_same(vector, nn.utils.parameters_to_vector(found))
    assert_same(optim.unflatten(vector, [(7, 5), (7,)]), found)
    with pytest.raises(ValueError, match="vector of 7"):
        optim.unflatten(vector, [(7,)])


def test_importing_is_light_and_changes_nothing():
    code = """
import sys, torch
def state():
    precision = torch.get_float32_matmul_precision()
    return torch.get_default_dtype(), torch.get_rng_state().tolist(), precision
before = state()
import mlip_muon, mlip_muon.nequip
assert before == state()
assert not {"e3nn", "ase", "torch_geometric", "matplotlib", "nequip"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
