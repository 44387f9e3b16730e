import numpy as np
import pytest
from ase import Atoms
from ase.neighborlist import neighbor_list
from hypothesis import given
from hypothesis import strategies as st

from mlip_muon.data import Dataset, limits, make_graph, statistics
from mlip_muon.data.neighbours import find_pairs
from mlip_muon.data.skin import SkinList
from mlip_muon.errors import InputError
from tests.structures import emt_frames, labelled

CELLS = {
    "tiny": np.diag([1.1, 1.3, 1.2]),
    "left-handed": np.array([[0, 4, 0], [4, 0, 0.5], [0, 0, 5]]),
    "skewed": np.array([[3, 0, 0], [17, 3, 0], [-8, 11, 4]]),
}


def edges(first, second, vectors):
    rows = np.column_stack([first, second, vectors])
    return rows[np.lexsort(rows.round(6).T)]


def both_ways(pairs, vectors):
    return edges(*np.concatenate([pairs, pairs[:, ::-1]]).T, np.concatenate([vectors, -vectors]))


@given(
    st.sampled_from(list(CELLS)), st.tuples(*[st.booleans()] * 3), st.booleans(), st.integers(0, 99)
)
def test_neighbours_equal_ases(cell, pbc, open_cell, seed):
    rng = np.random.default_rng(seed)
    atoms = Atoms("H4", rng.uniform(0, 3, (4, 3)), cell=CELLS[cell], pbc=pbc)
    expected = edges(*neighbor_list("ijD", atoms, 3.0))
    atoms.positions += rng.integers(-50, 50, (4, 3)) * pbc @ atoms.cell  # unwrapped
    if open_cell:
        atoms.cell = atoms.cell * np.array(pbc)[:, None]
    graph = make_graph(atoms, 3.0)
    np.testing.assert_allclose(
        both_ways(graph.pairs.numpy(), graph.vectors.numpy()), expected, atol=1e-9
    )


@pytest.mark.parametrize("pbc", [True, False, (True, False, True)])
def test_the_skin_misses_no_pair(pbc):
    atoms, rng, listed = emt_frames(2)[1].copy(), np.random.default_rng(0), SkinList(4.0, 0.5)
    atoms.pbc = pbc
    for step in range(60):
        atoms.rattle(0.02, rng=rng)
        atoms.set_cell(atoms.cell @ (0.997 * np.eye(3) + rng.normal(0, 0.002, (3, 3))), step % 2)
        if step == 30:
            atoms.wrap()
        np.testing.assert_allclose(
            both_ways(*listed(atoms)), both_ways(*find_pairs(atoms, 4.0)), atol=1e-9
        )
    assert 1 < listed.searches < 30


def test_too_many_edges_are_refused_before_the_search():
    cloud = Atoms("H50000", np.random.default_rng(0).uniform(0, 4, (50000, 3)))
    with pytest.raises(InputError, match=f"frame 1: .*{limits.MOST_EDGES:,}"):
        Dataset([labelled(cloud, energy=0.0)], 5.0)


def test_batches_are_bounded_and_hold_every_frame():
    dataset = Dataset(emt_frames(12), 4.0)
    order = np.random.default_rng(0).permutation(12)
    batches = dataset.partition(order, 3, 300)
    assert np.concatenate(batches).tolist() == order.tolist()
    assert all(2 * len(dataset.batch(b)[0].pairs) <= 300 and len(b) <= 3 for b in batches)
    assert {len(b) for b in batches} > {2}


def test_statistics_recover_the_elements_energies():
    def frame(symbols, energy):
        atoms = Atoms(symbols)
        atoms.positions[:, 0] = np.arange(len(atoms))
        return labelled(atoms, energy=energy, forces=np.full((len(atoms), 3), 2.0))

    frames = [frame("H2", -2.0), frame("H2O", -7.0), frame("O2", -10.0)]
    found = statistics(Dataset(frames, 1.5))
    assert found == ([1, 8], pytest.approx([-1, -5]), 2.0, pytest.approx(8 / 7))
    assert statistics(Dataset([*frames, frame("H", -0.25)], 1.5)).shifts[0] == -0.25
