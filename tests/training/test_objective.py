import pytest
import torch
from ase import Atoms
from torch._dynamo.utils import counters

from mlip_muon.data import Dataset, statistics
from mlip_muon.potential import ModelConfig, Potential
from mlip_muon.training.loss import term_weights
from mlip_muon.training.objective import Objective
from tests.structures import emt_frames, labelled

CONFIG = ModelConfig(cutoff=3.5, layers=2, l_max=1, width=8, radial_width=8, radial_depth=1)


@pytest.fixture(scope="module")
def dataset():
    frames = emt_frames(6)
    frames += [labelled(Atoms("Cu"), energy=1.0), labelled(frames[0], energy=2.0)]
    frames += [
        labelled(Atoms("CuAu", [[0, 0, 0], [x, 0, 0]]), forces=[[1, 0, 0]] * 2) for x in (2, 9)
    ]
    return Dataset(frames, CONFIG.cutoff)


def gradients(objective, dataset, batch, weights=(1, 1, 1), counted=None):
    objective.zero_grad()
    value = objective(
        *dataset.batch(batch), term_weights(dataset.records[counted or batch], weights)
    )
    (2 * value).backward()
    return [value, *(p.grad for p in objective.parameters())]


def test_missing_labels_add_nothing(dataset):
    objective = Objective(Potential(CONFIG, *statistics(dataset)))
    alone, beside = (gradients(objective, dataset, batch, (0, 1, 1)) for batch in ([0], [0, 7]))
    torch.testing.assert_close(beside, alone)


def test_one_compiled_graph_gives_eagers_gradients_for_any_batch(dataset):
    eager, other = (Potential(CONFIG, *statistics(dataset)) for _ in range(2))
    other.load_state_dict(eager.state_dict())
    objectives = Objective(eager), Objective(other.fuse(), compile=True)
    counters.clear()
    # No edges; several sizes; a short batch; a lone atom; one pair; a large batch.
    for batch in [9], [0, 1, 2], [3, 7], [4], [6], [8], [6, 9], [6, 6], list(range(10)) * 30:
        expected, found = (gradients(objective, dataset, batch) for objective in objectives)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-5)
    assert counters["stats"]["unique_graphs"] == 1
