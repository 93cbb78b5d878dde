"""One battery for every backend: sums over images against determinants, Pfaffians and finite differences."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from ngvmc_cli.backends.cpu.image_evaluator import CpuImageEvaluator
from ngvmc_cli.states.image_tables import Images, ImageTables, download_array
from tests.projection.cuda_simulator import load_cuda_evaluator

SLOW = pytest.mark.slow


def expand_pfaffian(matrix):
    if not len(matrix):
        return 1
    minors = (np.delete(np.delete(matrix, [0, k], 0), [0, k], 1) for k in range(1, len(matrix)))
    return sum((-1) ** k * matrix[0, k + 1] * expand_pfaffian(minor) for k, minor in enumerate(minors))


def compute_term(tables, spins):
    site_count, matrix = len(spins), tables.pair_matrix
    value = np.prod(np.cosh(tables.biases + tables.weights @ spins)) * np.exp(tables.field @ spins)
    if matrix is None:
        return value
    if len(matrix) > site_count:
        modes = [*(np.arange(site_count) + site_count * (spins < 0)), 2 * site_count][: site_count + site_count % 2]
        return value * expand_pfaffian(matrix[np.ix_(modes, modes)])
    up, down = np.flatnonzero(spins > 0), np.flatnonzero(spins < 0)
    return value * np.linalg.det(np.eye(site_count)[np.r_[up, down]]) * np.linalg.det(matrix[np.ix_(up, down)])


def compute_terms(tables, spins):
    images, terms = tables.images, []
    for permutation, spin_flip, character in zip(
        images.permutations, images.spin_flips, images.characters, strict=True
    ):
        terms.append(np.conj(character) * compute_term(tables, spin_flip * spins[np.argsort(permutation)]))
    return np.array(terms)


def draw_complex(rng, *shape):
    return rng.normal(size=shape) + 1j * rng.normal(size=shape)


def create_tables(rng, site_count, form, image_count, density=1.0):
    """`form` is "none", or "real" or "complex" followed by "determinant" or "Pfaffian"."""
    permutations = np.array([rng.permutation(site_count) for _ in range(image_count)])
    images = Images(permutations, np.resize([1, -1], image_count), np.exp(1j * rng.random(image_count)))
    size = 2 * site_count + site_count % 2 if "Pfaffian" in form else site_count
    matrix = draw_complex(rng, size, size) * (rng.random((size, size)) < density)
    matrix = matrix - matrix.T if "Pfaffian" in form else matrix
    matrix = None if form == "none" else matrix.real if "real" in form else matrix
    return ImageTables(
        images, matrix, *(0.2 * draw_complex(rng, *shape) for shape in ((3, site_count), (3,), (site_count,)))
    )


def create_evaluator(backend, tables, precision):
    return (CpuImageEvaluator if backend == "cpu" else load_cuda_evaluator())(tables, precision)


@pytest.mark.parametrize(
    ("backend", "form", "site_count", "precision"),
    [
        ("cpu", "real determinant", 2, np.float32),
        ("cpu", "real determinant", 10, np.float32),
        ("cpu", "real determinant", 16, np.float64),
        ("cpu", "real determinant", 64, np.float64),
        ("cpu", "real Pfaffian", 5, np.float32),
        ("cpu", "real Pfaffian", 6, np.float64),
        ("cuda", "real determinant", 6, np.float32),
        ("cuda", "complex determinant", 4, np.float64),
        pytest.param("cpu", "complex determinant", 14, np.float32, marks=SLOW),
        pytest.param("cpu", "complex Pfaffian", 8, np.float64, marks=SLOW),
        pytest.param("cpu", "none", 7, np.float64, marks=SLOW),
    ],
)
def test_amplitudes_densities_and_derivatives_match_direct_evaluation(backend, form, site_count, precision):
    rng, conserves_sz = np.random.default_rng(site_count), "determinant" in form
    tables = create_tables(rng, site_count, form, 11 if backend == "cpu" else 3)
    spins = np.where([rng.permutation(site_count) < site_count // 2 for _ in range(2)], 1, -1)
    flips = rng.permutation(list(combinations(range(site_count + (not conserves_sz)), 2)))[:12]
    values = create_evaluator(backend, tables, precision).evaluate(spins, flips, conserves_sz, True)

    tolerance, sample = 2e-5 if precision is np.float32 else 1e-7, spins[1]
    terms = [compute_terms(tables, sample)]
    for flip in flips:
        flipped = sample * np.where(np.isin(np.arange(site_count), flip), -1, 1)
        terms.append(0 * terms[0] if conserves_sz and flipped.sum() else compute_terms(tables, flipped))
    amplitudes, densities = np.sum(terms, axis=1), np.sum(np.abs(terms) ** 2, axis=1)
    unit = np.exp(values.log_scales[1]) / np.prod(2 * np.exp(tables.biases))
    np.testing.assert_allclose(unit * values.amplitudes[1], amplitudes, atol=tolerance * np.sqrt(densities.max()))
    np.testing.assert_allclose(abs(unit) ** 2 * values.densities[1], densities, atol=tolerance * densities.max())
    reference = np.exp(tables.compute_log_terms(spins))
    assert reference[1] / reference[0] == pytest.approx(compute_term(tables, sample) / compute_term(tables, spins[0]))

    by_unit = download_array(values.unit_derivatives)[1]
    derivatives = {"weights": by_unit[:-1, :-1].T, "biases": by_unit[-1, :-1], "field": by_unit[:-1, -1]}
    if form != "none":
        derivatives["pair_matrix"] = download_array(values.pair_derivatives)[1].reshape(tables.pair_matrix.shape)
    for name, derivative in derivatives.items():
        direction = draw_complex(rng, *derivative.shape)
        direction = direction - direction.T if name == "pair_matrix" and "Pfaffian" in form else direction
        shifted = (replace(tables, **{name: getattr(tables, name) + step * direction}) for step in (1e-6, -1e-6))
        above, below = (compute_terms(side, sample).sum() for side in shifted)
        assert unit * np.sum(derivative * direction) == pytest.approx((above - below) / 2e-6, rel=5 * tolerance), name


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_a_singular_image_still_gives_the_amplitudes_of_its_neighbors(backend):
    rng = np.random.default_rng(3)
    tables = create_tables(rng, 6, "real determinant", 4, density=0.5)
    spins, flips = np.array([1, -1, 1, -1, -1, 1]), np.array([[0, 1], [2, 3], [4, 5], [0, 4]])
    assert (compute_terms(tables, spins) == 0).any()
    values = create_evaluator(backend, tables, np.float64).evaluate(spins[None], flips, True, False)
    expected = [compute_terms(tables, spins * np.where(np.isin(range(6), flip), -1, 1)).sum() for flip in flips]
    unit = np.exp(values.log_scales[0]) / np.prod(2 * np.exp(tables.biases))
    np.testing.assert_allclose(unit * values.amplitudes[0, 1:], expected, atol=1e-6 * np.abs(expected).max())


def test_images_of_very_different_size_keep_their_sum():
    rng = np.random.default_rng(0)
    tables = create_tables(rng, 10, "real determinant", 40)
    tables = replace(tables, field=8 * rng.normal(size=10))
    spins = np.where([rng.permutation(10) < 5 for _ in range(6)], 1, -1)
    values = CpuImageEvaluator(tables, np.float64).evaluate(spins, np.array([[0, 1]]), True, True)
    units = np.exp(values.log_scales) / np.prod(2 * np.exp(tables.biases))
    expected = [compute_terms(tables, sample).sum() for sample in spins]
    np.testing.assert_allclose(units * values.amplitudes[:, 0], expected, rtol=1e-9)
    homogeneous = values.pair_derivatives @ tables.pair_matrix.ravel() / 5  # Euler's theorem
    np.testing.assert_allclose(units * homogeneous, expected, rtol=1e-9)
