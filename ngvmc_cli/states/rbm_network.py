"""The shape and symmetry of an RBM. The *unit* of group element g and filter a has index g * hidden_count + a."""

import numpy as np

_FACTORS_PER_LOGARITHM = 16  # each is at least 1e-16 in modulus, so their product cannot underflow


class RbmNetwork:
    """The shape of an RBM and its index tables, which do not depend on the weights."""

    def __init__(self, group: np.ndarray, hidden: int, magnetization: int | None) -> None:
        self.group, self.hidden_count, self.magnetization = group, hidden, magnetization
        self.site_count, self.unit_count = group.shape[1], len(group) * hidden
        self.density = self.unit_count / self.site_count
        self.inverse_group = np.argsort(group, axis=1).astype(np.int32)
        # One site of each orbit of the group, and each site's orbit index. A visible bias is constant on an orbit.
        self.representatives, self.orbit = np.unique(group.min(axis=0), return_inverse=True)

    def compute_angles(self, filters: np.ndarray, spins: np.ndarray) -> np.ndarray:
        """theta of every unit in one configuration."""
        return (spins[self.group] @ filters[:, :-1].T + filters[:, -1]).ravel()

    def compute_gram_matrix(self, weights: np.ndarray) -> np.ndarray:
        """W^T W, where W holds these weights and all their copies."""
        filter_gram, gram = weights.T @ weights, np.empty((self.site_count, self.site_count))
        for site in self.representatives:
            pairs = self.group[:, site, None], self.group
            gram[pairs] = filter_gram[pairs].sum(axis=0)
        return gram

    def get_weight_indices(self, site: int, padded_units: int) -> np.ndarray:
        """The index in filters.flat of each unit's weight on `site`. Padding and the ghost site get -1."""
        indices = np.full(padded_units, -1)
        if site < self.site_count:
            rows = (self.site_count + 1) * np.arange(self.hidden_count)
            indices[: self.unit_count] = (self.inverse_group[:, site, None] + rows).ravel()
        return indices


def sum_log_cosh(angles: np.ndarray) -> np.ndarray:
    """The sum of log(2 cosh theta) over the last axis, modulo 2 pi i and without overflow."""
    angles = angles * np.where(angles.real > 0, 1, -1)
    starts = np.arange(0, angles.shape[-1], _FACTORS_PER_LOGARITHM)
    return angles.sum(axis=-1) + np.log(np.multiply.reduceat(1 + np.exp(-2 * angles), starts, axis=-1)).sum(axis=-1)
