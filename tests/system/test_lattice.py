import itertools

import numpy as np
import pytest

from ngvmc_cli.errors import InputError
from ngvmc_cli.system.system import build_system
from tests.inputs import make_heisenberg_spec

CLUSTERS = [
    ("chain", [8], "periodic"),
    ("chain", [6], "open"),
    ("square", [4, 3], "[open,periodic]"),
    ("square", [[4, 2], [-2, 4]], "[periodic,periodic]"),
    ("triangular", [[2, 2], [-2, 4]], "[periodic,periodic]"),
    ("triangular", [[3, 0], [-2, 4]], "[open,periodic]"),
    ("triangular", [12, 2], "[periodic,periodic]"),
    ("honeycomb", [3, 2], "[periodic,periodic]"),
    ("kagome", [2, 3], "[open,open]"),
]


def build_lattice(kind, size, *overrides):
    return build_system(make_heisenberg_spec(kind, size, *overrides)).lattice


def compute_image_distances(lattice):
    """(N, N, images): the distance from site i to every near image of site j."""
    windings = np.array(list(itertools.product(range(-8, 9), repeat=len(lattice.periods))))
    images = lattice.positions[None, :, None] + windings @ lattice.periods
    return np.linalg.norm(images - lattice.positions[:, None, None], axis=3)


def build_coupling_matrix(system):
    matrix = np.zeros((system.lattice.site_count,) * 2)
    matrix[tuple(system.hamiltonian.pairs.T)] = system.hamiltonian.exchange
    return matrix + matrix.T


@pytest.mark.parametrize(
    ("kind", "shell", "neighbor_count"),
    [
        *[("square", shell, count) for shell, count in [(1, 4), (2, 4)]],
        *[("triangular", shell, count) for shell, count in [(1, 6), (2, 6)]],
        *[("honeycomb", shell, count) for shell, count in [(1, 3), (2, 6), (3, 3)]],
        *[("kagome", shell, count) for shell, count in [(1, 4), (2, 4), (3, 6)]],
    ],
)
@pytest.mark.parametrize("length", [2, 3, 4])
def test_small_clusters_preserve_coordination_number(kind, shell, neighbor_count, length):
    sz = 0.5 if kind != "honeycomb" and length == 3 else 0
    spec = make_heisenberg_spec(kind, [length, length], "model.j1=0", f"model.j{shell}=1", f"model.total_sz={sz}")
    matrix = build_coupling_matrix(build_system(spec))
    assert (matrix.sum(axis=1) == neighbor_count).all()


@pytest.mark.parametrize(("kind", "size", "boundary"), CLUSTERS)
def test_bonds_and_distances_match_a_search_over_images(kind, size, boundary):
    system = build_system(make_heisenberg_spec(kind, size, f"lattice.boundary={boundary}", "model.j2=0.125"))
    lattice, distances = system.lattice, compute_image_distances(system.lattice)
    second_shell_distance = {"chain": 2, "square": np.sqrt(2)}.get(kind, np.sqrt(3))
    expected = (np.isclose(distances, 1) + 0.125 * np.isclose(distances, second_shell_distance)).sum(axis=2)
    np.testing.assert_array_equal(build_coupling_matrix(system), expected)

    nearest = distances.min(axis=2)
    np.testing.assert_allclose(np.append(lattice.distances, 0)[lattice.distance_shell], nearest, atol=1e-12)
    np.testing.assert_allclose(lattice.displacements.distance[lattice.displacements.index], nearest, atol=1e-12)
    np.testing.assert_array_equal(lattice.neighbor_pairs, np.argwhere(np.triu(np.isclose(nearest, 1))))
    assert (np.diff(lattice.distances) > 1e-6).all()


@pytest.mark.parametrize(("kind", "size", "boundary"), CLUSTERS)
def test_displacement_classes_give_the_phases_of_their_pairs(kind, size, boundary):
    lattice = build_lattice(kind, size, f"lattice.boundary={boundary}")
    classes = lattice.displacements
    separations = lattice.positions - lattice.positions[:, None]
    phases = np.exp(1j * classes.cartesian @ lattice.momenta.T)[classes.index]
    np.testing.assert_allclose(phases, np.exp(1j * separations @ lattice.momenta.T), atol=1e-9)
    assert set(classes.index.ravel()) == set(range(len(classes.vectors)))
    for image in lattice.translations:
        np.testing.assert_array_equal(classes.index[np.ix_(image, image)], classes.index)


def test_sites_and_vectors_follow_the_documented_order():
    lattice = build_lattice("honeycomb", [3, 2])
    np.testing.assert_allclose(lattice.positions[1 + 2 * (2 + 3 * 1)], [3 * np.sqrt(3), 2])
    pair = lattice.displacements.index[1 + 2 * 1, 0 + 2 * 3]
    assert (lattice.displacements.vectors[pair], lattice.displacements.sites[pair]) == ((2, 1), (1, 0))


@pytest.mark.parametrize(
    ("kind", "size", "peak", "triangles"),
    [
        ("chain", [8], [np.pi, 0], 0),
        ("square", [4, 4], [np.pi, np.pi], 64),
        ("triangular", [6, 6], [4 * np.pi / 3, 0], 72),
        ("honeycomb", [3, 3], [0, 4 * np.pi / 3], 54),
        ("kagome", [6, 6], [4 * np.pi / 3, 0], 72),
    ],
)
def test_momenta_include_ordering_vector_and_triangles_are_counterclockwise(kind, size, peak, triangles):
    lattice = build_lattice(kind, size)
    assert np.isclose(lattice.momenta, peak).all(axis=1).sum() == 1
    assert len(lattice.triangles) == triangles
    steps = lattice.displacements.cartesian[lattice.displacements.index]
    for i, j, k in lattice.triangles:
        assert np.linalg.det([steps[i, j], steps[i, k]]) > 0


def test_a_custom_lattice_equals_the_built_in_one():
    cell = ["lattice.vectors=[[2,0],[1,'sqrt3']]", "lattice.basis=[[0,0],[1,0],[0.5,0.8660254]]"]
    custom, built_in = (
        make_heisenberg_spec("custom", [4, 4], "model.j3=0.3", *cell),
        make_heisenberg_spec("kagome", [4, 4], "model.j3=0.3"),
    )
    np.testing.assert_array_equal(
        build_coupling_matrix(build_system(custom)), build_coupling_matrix(build_system(built_in))
    )


def test_square_lattice_with_diagonal_bonds_equals_triangular():
    square = make_heisenberg_spec("square", [4, 3], "model.j1=1", "model.coupling.d={value=1, bonds=[{vector=[-1,1]}]}")
    triangular = make_heisenberg_spec("triangular", [4, 3])
    np.testing.assert_array_equal(
        build_coupling_matrix(build_system(square)), build_coupling_matrix(build_system(triangular))
    )


@pytest.mark.parametrize(
    ("model", "exchange", "zz", "up_count"),
    [
        ("{kind='heisenberg'}", 2, 2, 1),
        ("{kind='xy', total_sz=1}", 2, 0, 2),
        ("{kind='xxz', anisotropy=0.25}", 2, 0.5, 1),
        ("{kind='xxz', anisotropy=0, j1=0, coupling.a={value=1, anisotropy=3, bonds=[{vector=1}]}}", 2, 6, 1),
        ("{kind='ising', transverse_field=1, j1=-4}", 0, -8, None),
    ],
)
def test_two_site_ring_doubles_its_bond(model, exchange, zz, up_count):
    hamiltonian = build_system(make_heisenberg_spec("chain", [2], f"model={model}")).hamiltonian
    assert (hamiltonian.pairs.tolist(), *hamiltonian.exchange, *hamiltonian.zz) == ([[0, 1]], exchange, zz)
    assert hamiltonian.up_count == up_count


@pytest.mark.parametrize(
    ("kind", "size", "setting", "message"),
    [
        ("chain", [2], "model.j2=1", "model.j2: .* joins a site to itself"),
        ("square", [4, 1], "model.j1=1", "joins a site to itself"),
        ("square", [[1, 1], [-3, 3]], "model.j2=1", "joins a site to itself"),
        ("chain", [4], "model.j1=0", "Hamiltonian is zero"),
        ("chain", [4], "model={j1=1, coupling.a={value=1, bonds=[{vector=0}]}}", "joins a site to itself"),
        ("chain", [4], "model={j1=1, coupling.a={value=1, bonds=[{vector=1, factor='i'}]}}", "must be real"),
        ("chain", [4], "model={j1=1, coupling.a={value=1, bonds=[{vector=1, pattern=[1,0,0]}]}}", "does not fit"),
        ("custom", [4, 4], "lattice.vectors=[[1,0],[0.5,0.866]]", "would be different shells"),
        ("custom", [4, 4], "lattice.vectors=[[1,0],[2,0]]", "parallel"),
        ("custom", [4], "lattice={vectors=[[1]], basis=[[0],[1]]}", "the same site"),
    ],
)
def test_invalid_clusters_and_bonds_are_rejected(kind, size, setting, message):
    with pytest.raises(InputError, match=message):
        build_system(make_heisenberg_spec(kind, size, setting))
