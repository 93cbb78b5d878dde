"""Small states that together cover every factor, form and number type."""

import numpy as np

from tests.inputs import CASES_DIRECTORY
from tests.measurements import build_ansatz
from tests.reports import make_model_toml


def _read_case(name):
    return (CASES_DIRECTORY / f"{name}.toml").read_text()


_RING = make_model_toml("chain", [8], 'kind = "heisenberg"\nj2 = 0.3')
PAIRED = (
    _RING
    + """
[mean_field]
ansatz = "fermi_sea"
boundary = ["antiperiodic"]
pairing.near = { value = 0.5, bonds = [{ vector = [1], pattern = [1, 0.4] }] }
pairing.far = { value = 0.3, bonds = [{ vector = [2] }] }
hopping.mu = { value = 0.2, bonds = [{ vector = [0] }] }
"""
)
ANGLE = (
    _RING
    + """
[mean_field]
ansatz = "fermi_sea"
boundary = ["antiperiodic"]
angle.theta.value = 0.4
hopping.t2 = { value = 0.3, bonds = [{ vector = [2], pattern = [1, -0.5], phase = { theta = 1 } }] }
field.h = { value = 0.3, q = ["pi"] }
"""
)
PRODUCT = (
    _RING
    + """
[mean_field]
ansatz = "classical"
field.hz = { value = 0.4, q = ["pi"], axis = "z" }
"""
)
ISING = make_model_toml("chain", [8], 'kind = "ising"\nj1 = -4\ntransverse_field = 2')
_JASTROW = "[correlator.jastrow]\n"


def _make_rbm_table(*lines):
    return "\n".join(["[correlator.rbm]", "hidden = 2", *lines, ""])


FAMILIES = {
    "paired, Jastrow": PAIRED + _JASTROW,
    "paired, complex RBM": PAIRED + _make_rbm_table("complex = true"),
    "angle, real RBM with full symmetry": ANGLE + _make_rbm_table('symmetry = "full"'),
    "Pfaffian, dense complex RBM": _read_case("chain_general") + _make_rbm_table("complex = true", 'symmetry = "none"'),
    "product, RBM on a doubled cell": PRODUCT + _make_rbm_table("cell = [2]"),
    "Ising, dense RBM with visible bias": ISING + _make_rbm_table('symmetry = "none"', "visible_bias = true"),
}


def build_perturbed_ansatz(family, *overrides):
    """The ansatz, and a parameter vector with no special values in it."""
    return perturb_parameters(build_ansatz(FAMILIES[family], *overrides))


def perturb_parameters(ansatz):
    start = ansatz.to_vector(ansatz.create_initial_parameters())
    return ansatz, start + 0.08 * np.random.default_rng(5).normal(size=len(start))
