"""Lanczos steps, phi = sum_k c_k (H - E0)^k psi, from the moments M[a, b] = Re <(H - E0)^a psi | (H - E0)^b psi>."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ngvmc_cli.measurement.statistics import DerivedFunction, EstimateArray, make_fold_masks
from ngvmc_cli.sampling.sampler import compute_energy_scale
from ngvmc_cli.states.ansatz import Ansatz

_EIGENSTATE_TOLERANCE = 1e-6  # a standard deviation of H below this fraction of the couplings' sum is rounding error
_MIN_EIGENVALUE = 1e-9
_FIT_NOTE = "a straight line through the orders: an estimate, not a variational bound; its error is statistical only"


def solve_lanczos_coefficients(moments: np.ndarray, steps: int, ansatz: Ansatz) -> np.ndarray:
    """The c of lowest energy, with <phi|phi> = <psi|psi>, for each matrix of moments on the last two axes.

    It solves <(H - E0)^a psi | (H - E) phi> = 0, whose noise falls with the variance of phi. Making the sampled
    matrix of H symmetric would lose that (Nightingale and Melik-Alaverdian, 2001).
    """
    moments, size = moments / moments[..., :1, :1], steps + 1
    scale = np.maximum(moments.diagonal(axis1=-2, axis2=-1)[..., :size, None], 1e-100) ** -0.5
    eigenvalues, vectors = np.linalg.eigh(scale * moments[..., :size, :size] * scale.mT)
    is_kept = eigenvalues[..., None, :] > _MIN_EIGENVALUE
    basis = scale * vectors * is_kept / np.sqrt(np.maximum(eigenvalues[..., None, :], _MIN_EIGENVALUE))
    hamiltonian = basis.mT @ moments[..., :size, 1 : size + 1] @ basis
    energy_bound = compute_energy_scale(ansatz) * ansatz.site_count
    penalty = 10 * energy_bound * np.eye(size) * ~is_kept  # moves discarded directions above the spectrum of H
    energies, states = np.linalg.eig(hamiltonian + penalty)
    lowest = np.take_along_axis(states, energies.real.argmin(axis=-1)[..., None, None], axis=-1).real
    coefficients = (basis @ (lowest / np.linalg.norm(lowest, axis=-2, keepdims=True)))[..., 0]
    is_eigenstate = moments[..., 1, 1:2] - moments[..., 0, 1:2] ** 2 < (_EIGENSTATE_TOLERANCE * energy_bound) ** 2
    return np.where(is_eigenstate, np.eye(size)[0], np.copysign(1, coefficients[..., :1]) * coefficients)


def compute_energy_moments(moments: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """<phi| (H - E0)^k |phi> for k = 0, 1, 2, on the first axis."""
    n = coefficients.shape[-1]
    blocks = [moments[..., a : a + n, b : b + n] for a, b in ((0, 0), (0, 1), (1, 1))]
    return np.einsum("k...ab,...a,...b->k...", blocks, coefficients, coefficients)


def build_lanczos_report(
    moments: np.ndarray, shift: float, ansatz: Ansatz, estimator: Callable[[np.ndarray, DerivedFunction], EstimateArray]
) -> dict[str, Any]:
    """The report's Lanczos keys, from moments of shape (chains, bins, steps + 2, steps + 2).

    A chain's energy uses coefficients fitted on other chains, which avoids overfitting. The variance is not stationary
    in the coefficients, so they are refitted in each jackknife sample.
    """
    chain_count, order_count, n = len(moments), moments.shape[-1] - 1, ansatz.site_count
    by_chain, held_out = moments.sum(axis=1), np.empty((*moments.shape[:2], 2, order_count))
    for fold in make_fold_masks(chain_count):
        training = by_chain[~fold].sum(axis=0) if chain_count > 1 else by_chain[0]
        for steps in range(order_count):
            sums = compute_energy_moments(moments[fold], solve_lanczos_coefficients(training, steps, ansatz))
            held_out[fold, :, :, steps] = np.moveaxis(sums[:2], 0, -1)

    def compute_derived(means: np.ndarray) -> np.ndarray:
        norms, shifted, flat = np.split(means, [order_count, 2 * order_count], axis=-1)
        pooled = flat.reshape(*means.shape[:-1], order_count + 1, order_count + 1)
        fits = [
            compute_energy_moments(pooled, solve_lanczos_coefficients(pooled, steps, ansatz))
            for steps in range(order_count)
        ]
        norm, first, second = np.stack(fits, axis=-1)
        energies, variances = (shift + shifted / norms) / n, (second / norm - (first / norm) ** 2) / n
        offsets = variances - variances.mean(axis=-1, keepdims=True)
        slope = (offsets * energies).sum(axis=-1) / np.maximum(
            (offsets**2).sum(axis=-1), 1e-24 * compute_energy_scale(ansatz) ** 4
        )
        intercept = energies.mean(axis=-1) - slope * variances.mean(axis=-1)
        return np.concatenate([energies, variances, intercept[..., None]], axis=-1)

    values = estimator(np.dstack([part.reshape(*part.shape[:2], -1) for part in (held_out, moments)]), compute_derived)
    entries = list(values.iter_entries())
    return {
        "lanczos": [
            {
                "steps": steps,
                "energy": entries[steps],
                "variance": entries[order_count + steps],
                "coefficients": _expand_in_powers_of_h(
                    solve_lanczos_coefficients(by_chain.sum(axis=0), steps, ansatz), shift
                ),
            }
            for steps in range(1, order_count)
        ],
        "extrapolation": {"energy": entries[2 * order_count], "note": _FIT_NOTE},
    }


def _expand_in_powers_of_h(coefficients: np.ndarray, shift: float) -> list[float]:
    """a_1, a_2, ... of phi = (1 + a_1 H + a_2 H^2) psi."""
    polynomial = np.polynomial.Polynomial(coefficients)(np.polynomial.Polynomial([-shift, 1])).coef
    return np.pad(polynomial[1:] / polynomial[0], (0, len(coefficients) - len(polynomial))).tolist()
