"""The filled orbitals of H0, and their linear response to a perturbation of H0.

form       rows (M)                          columns
product    f+_up, f+_dn                      N; column i is localized on site i
hopping    f+_up, f+_dn                      the lowest N levels, or up_count and N - up_count when H0 and H conserve Sz
paired     f+_up, f_dn (particle-hole map)   the 2 up_count negative levels
pfaffian   f+_up, f+_dn, f_up, f_dn          the 2N negative levels
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ngvmc_cli.errors import StateError
from ngvmc_cli.states.quadratic import Matrix, StateForm
from ngvmc_cli.system.crystal import FloatArray

MIN_RELATIVE_GAP = 1e-8  # relative to the bandwidth; below it, rounding decides which levels are filled
_MIN_MRRR_SIZE = 400  # smaller matrices use NumPy, which avoids importing SciPy


class OpenShellError(StateError):
    """Levels are degenerate at the Fermi energy, so H0 has no unique ground state."""


@dataclass(frozen=True, eq=False)
class Orbitals:
    form: StateForm
    coefficients: Matrix  # U: the filled orbitals, as orthonormal columns
    gap: float  # relative to the bandwidth
    response: Matrix  # (free parameters, M, M), with dU/dp_k = response[k] @ U


class _Eigensystem(NamedTuple):
    """The eigenvalues, in ascending order, and the eigenvectors of one diagonal block of H0."""

    rows: slice
    levels: FloatArray
    vectors: Matrix
    filled_count: int


class GroundState:
    """The ground state of the matrix of H0. Raises StateError if there is none that projects onto `up_count` up spins.

    `up_count` is None for the sector of all configurations. `conserves_sz` is a property of H0.
    """

    def __init__(self, matrix: Matrix, form: StateForm, up_count: int | None, conserves_sz: bool) -> None:
        self._size, self._dtype = len(matrix), matrix.dtype
        site_count = len(matrix) // (4 if form == "pfaffian" else 2)
        if form == "product":
            sites = [slice(site, None, site_count) for site in range(site_count)]
            levels, vectors = np.linalg.eigh(np.array([matrix[rows, rows] for rows in sites]))
            self._blocks = [_Eigensystem(*block, 1) for block in zip(sites, levels, vectors, strict=True)]
        elif form == "hopping" and conserves_sz and up_count is not None:
            up, down = slice(site_count), slice(site_count, None)
            first = _diagonalize_matrix(matrix[up, up])
            second = (
                first if np.array_equal(matrix[up, up], matrix[down, down]) else _diagonalize_matrix(matrix[down, down])
            )
            self._blocks = [
                _Eigensystem(up, first[0], first[1], up_count),
                _Eigensystem(down, second[0], second[1], site_count - up_count),
            ]
        else:
            levels, vectors = _diagonalize_matrix(matrix)
            filled_count = site_count if form == "hopping" else int((levels < 0).sum())
            self._blocks = [_Eigensystem(slice(None), levels, vectors, filled_count)]

        self.gap, self.bandwidth = self._compute_gap_and_bandwidth(is_vacuum=form in ("paired", "pfaffian"))
        if not self.gap > MIN_RELATIVE_GAP:
            cause = "the fields vanish on a site" if form == "product" else "H0 has no gap above its filled levels"
            raise OpenShellError(f"mean_field: open shell: {cause}, so its ground state is not unique")
        self.coefficients = self._assemble_filled_orbitals()
        if form == "pfaffian":
            _require_parity(self.coefficients, site_count)
        elif form == "paired" and up_count is not None:
            _require_sz(self.coefficients.shape[1] / 2, up_count, site_count, "the Bogoliubov vacuum")
        elif form == "product" and conserves_sz and up_count is not None:
            _require_sz(
                round(np.sum(np.abs(self.coefficients[:site_count]) ** 2)),
                up_count,
                site_count,
                "a field along z alone",
            )

    @property
    def band_energy(self) -> float:
        """The sum of the filled levels, counted from the centre of the spectrum."""
        return float(sum((block.levels[: block.filled_count] - block.levels.mean()).sum() for block in self._blocks))

    def compute_response(self, perturbation: Matrix, out: Matrix) -> None:
        """First-order perturbation theory: out = sum over empty e and filled f of |e><e|V|f><f| / (E_f - E_e).

        V is `perturbation`. Overwrites only the diagonal blocks of `out`.
        """
        for rows, levels, vectors, filled_count in self._blocks:
            filled, empty = vectors[:, :filled_count], vectors[:, filled_count:]
            denominators = levels[:filled_count] - levels[filled_count:, None]
            mixing = empty.conj().T @ (perturbation[rows, rows] @ filled) / denominators
            out[rows, rows] = (empty @ mixing) @ filled.conj().T

    def _compute_gap_and_bandwidth(self, is_vacuum: bool) -> tuple[float, float]:
        """The gap is the lowest energy of two quasiparticles, or of a particle and a hole, over the bandwidth."""
        levels = np.concatenate([block.levels for block in self._blocks])
        if is_vacuum:
            gap, width = 2 * np.abs(levels).min(), 2 * np.abs(levels).max()
        else:
            width = np.ptp(levels)
            partly_filled = [block for block in self._blocks if 0 < block.filled_count < len(block.levels)]
            gap = min((np.diff(block.levels)[block.filled_count - 1] for block in partly_filled), default=width)
        return float(gap / width) if width > MIN_RELATIVE_GAP * np.abs(levels).max() else 0.0, float(width)

    def _assemble_filled_orbitals(self) -> Matrix:
        filled = np.zeros((self._size, sum(block.filled_count for block in self._blocks)), self._dtype)
        column = 0
        for block in self._blocks:
            filled[block.rows, column : column + block.filled_count] = block.vectors[:, : block.filled_count]
            column += block.filled_count
        return filled


def _diagonalize_matrix(matrix: Matrix) -> tuple[FloatArray, Matrix]:
    """LAPACK's MRRR driver is twice as fast as divide and conquer for large complex matrices, but slower for real."""
    if len(matrix) < _MIN_MRRR_SIZE or not np.iscomplexobj(matrix):
        return np.linalg.eigh(matrix)
    from scipy.linalg import eigh

    return eigh(matrix, driver="evr")


def _require_sz(state_up_count: float, up_count: int, site_count: int, state: str) -> None:
    if state_up_count != up_count:
        singlet = " (without a field it is a singlet)" if 2 * state_up_count == site_count else ""
        raise StateError(
            f"model.total_sz: {state} has Sz = {state_up_count - site_count / 2:g}{singlet}, so it projects to zero at "
            f"Sz = {up_count - site_count / 2:g}; add an in-plane field, or use hopping without pairing"
        )


def _require_parity(filled: Matrix, site_count: int) -> None:
    """The Bogoliubov transformation has determinant +1 for an even vacuum and -1 for an odd one."""
    partners = np.roll(filled, 2 * site_count, axis=0).conj()
    is_odd = np.linalg.slogdet(np.hstack([partners, filled]))[0].real < 0
    if is_odd != site_count % 2:
        raise StateError(
            f"mean_field: the Bogoliubov vacuum has {'odd' if is_odd else 'even'} fermion parity, so it has no part "
            f"with one fermion on each of {site_count} sites and projects to zero"
        )
