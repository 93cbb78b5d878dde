"""The second order of a change to a wide real network, which S omits.

A change d of the weights W adds sum_units sech^2(theta) (d . s)^2 / 2 to log psi. Noise cannot cancel in this term,
and thousands of units add to it. Uncorrected, it drives the order parameter, which costs much energy for its variance.
"""

import numpy as np

from ngvmc_cli.states.rbm_network import RbmNetwork

_CHAIN_COUNT = 12
_CORRECTION_FRACTION = 0.7  # the change also widens theta and so lowers sech^2, which cancels the remainder
_RIDGE = 1e-9


def compute_second_order_correction(
    network: RbmNetwork, filters: np.ndarray, changes: np.ndarray, spins: np.ndarray
) -> np.ndarray:
    """A change whose first order is about the second order of `changes`, (hidden, N + 1). `spins` is (chains, N).

    With c the mean sech^2 of each unit, G = W^T c W and Q = d^T c d, it is W G^-1 Q / 2. G + Q in place of G keeps it
    small where W is.
    """
    result = np.zeros_like(filters)
    angles = np.array([network.compute_angles(filters, row) for row in spins[:_CHAIN_COUNT]]).reshape(
        -1, network.hidden_count
    )
    slopes = np.sqrt(1 - np.mean(np.tanh(angles) ** 2, axis=0))[:, None]
    weights, deltas = filters[:, :-1], changes[:, :-1]
    if network.magnetization is not None:  # at fixed Sz the mean weight acts as a bias
        weights, deltas = (part - part.mean(axis=1, keepdims=True) for part in (weights, deltas))
    gram, change_gram = network.compute_gram_matrix(slopes * weights), network.compute_gram_matrix(slopes * deltas)
    projected = np.linalg.solve(gram + change_gram + _RIDGE * np.eye(len(gram)), weights.T).T
    result[:, :-1] = _CORRECTION_FRACTION / 2 * projected @ change_gram
    return result
