"""The initialization of wide real networks."""

import numpy as np
import pytest

from ngvmc_cli.backends.cpu.rbm import RbmFactor
from ngvmc_cli.states.ansatz import stack_filters
from tests.measurements import build_ansatz
from tests.reports import make_model_toml


def build_wide_ansatz(kind, size, hidden, seed=1, symmetry="full"):
    text = make_model_toml(kind, size) + f'[correlator.rbm]\nhidden = {hidden}\nsymmetry = "{symmetry}"\n'
    return build_ansatz(text, f"sampling.seed={seed}")


@pytest.mark.parametrize(
    ("kind", "size", "hidden", "symmetry"),
    [("square", [6, 6], 2, "full"), ("kagome", [2, 2], 6, "full"), ("chain", [6], 96, "none")],
)
def test_the_sum_of_squared_angles_is_the_same_for_every_configuration(kind, size, hidden, symmetry):
    ansatz = build_wide_ansatz(kind, size, hidden, symmetry=symmetry)
    filters = stack_filters(ansatz.create_initial_parameters())
    filters[:, -1] = 0
    spins = np.random.default_rng(0).choice([-1, 1], (5, ansatz.site_count))
    squares = [np.mean(ansatz.network.compute_angles(filters, row) ** 2) for row in spins]
    np.testing.assert_allclose(squares, squares[0])
    assert squares[0] > 0.3**2


def test_a_tilted_cluster_with_negative_cell_coordinates_gets_local_weights():
    text = (
        '[lattice]\nkind = "square"\nsupercell = [[4, 2], [-2, 4]]\n[correlator.rbm]\nhidden = 4\nsymmetry = "full"\n'
    )
    ansatz = build_ansatz(text + '[model]\nkind = "heisenberg"\n[mean_field]\nansatz = "classical"\n')
    assert ansatz.has_wide_network and ansatz.system.lattice.cells.min() < 0
    assert np.linalg.norm(ansatz.create_initial_parameters()["rbm/weights"], axis=1).min() > 0.2


@pytest.mark.parametrize("hidden", [2, 4, 12])
def test_initial_weights_do_not_favor_neel_or_stripe_order(hidden):
    """Chains are trapped at a bias of about 0.11 per site, which a quarter of the draws reach without rejection."""
    for seed in range(1, 11):
        ansatz = build_wide_ansatz("square", [6, 6], hidden, seed)
        network = RbmFactor(ansatz.network, stack_filters(ansatz.create_initial_parameters()))
        x, y = ansatz.system.lattice.cells.T
        ordered = network.compute_log_amplitudes((-1) ** np.array([x + y, x, y]))
        random = network.compute_log_amplitudes(np.random.default_rng(0).choice([-1, 1], (200, 36)))
        assert (ordered.max() - random.mean()) / 36 < 0.06
