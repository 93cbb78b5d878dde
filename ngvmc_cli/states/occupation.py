"""Occupied modes of a spin configuration, its ratio matrix W, and the search for an initial configuration."""

import numpy as np

from ngvmc_cli.errors import StateError
from ngvmc_cli.states.orbitals import Orbitals

MAX_AMPLITUDE_RATIO = 1e7  # if an element of W exceeds this, the amplitude is numerically zero
_MAX_INITIAL_RATIO = 1e3
_MAX_SEARCH_SWEEPS = 12
_SEARCH_NOISE = 1e-4


def get_site_modes(form: str, n: int) -> tuple[np.ndarray, np.ndarray]:
    """The modes that each site occupies when up, and when down: (N, modes) each.

    For a Pfaffian, the two operators of a site come in the order that makes W antisymmetric.
    """
    site = np.arange(n)[:, None]
    if form == "paired":
        return site + np.array([0, n]), np.zeros((n, 0), int)
    if form == "pfaffian":
        return site + np.array([3 * n, 0]), site + np.array([2 * n, n])
    return site, site + n


def partition_modes(form: str, spins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The empty modes, which are the rows of W, and the occupied ones, which are its columns."""
    up, down = get_site_modes(form, len(spins))
    if form == "paired":
        return up[spins < 0].ravel(), up[spins > 0].ravel()
    is_up = (spins > 0)[:, None]
    return np.where(is_up, down, up)[:, ::-1].ravel(), np.where(is_up, up, down).ravel()


def get_modes_with_ghost(form: str, site_count: int) -> np.ndarray:
    """The index of each mode of `site_count` sites among those of `site_count` + 1."""
    modes = np.arange((4 if form == "pfaffian" else 2) * site_count)
    return modes + modes // site_count


def append_ghost_site(form: str, filled: np.ndarray) -> np.ndarray:
    """U with one more site, decoupled and polarised along x, for any form but "paired".

    Flipping it leaves psi unchanged, so a single flip is a flip of two sites of which one is the ghost.
    """
    ghost = np.array([[1, 0], [1, 0], [0, 1], [0, -1]] if form == "pfaffian" else [[1], [1]]) / np.sqrt(2)
    site_count, count = len(filled) // len(ghost), filled.shape[1]
    extended = np.zeros((len(filled) + len(ghost), count + ghost.shape[1]), filled.dtype)
    extended[get_modes_with_ghost(form, site_count), :count] = filled
    extended[site_count :: site_count + 1, count:] = ghost
    return extended


def compute_ratio_matrix(
    filled: np.ndarray, empty: np.ndarray, occupied: np.ndarray, limit: float
) -> np.ndarray | None:
    """W = U[empty] U[occupied]^-1, or None if an element exceeds the limit."""
    try:
        matrix = np.linalg.solve(filled[occupied].T, filled[empty].T).T
    except np.linalg.LinAlgError:
        return None
    return matrix if np.abs(matrix).max(initial=0) < limit else None


def draw_random_spins(site_count: int, up_count: int | None, rng: np.random.Generator) -> np.ndarray:
    up = rng.random(site_count) < 0.5 if up_count is None else rng.permutation(site_count) < up_count
    return np.where(up, 1, -1).astype(np.int8)


def draw_initial_spins(orbitals: Orbitals, up_count: int | None, rng: np.random.Generator) -> np.ndarray:
    """A random configuration with max |W| < _MAX_INITIAL_RATIO.

    Most amplitudes can be zero, as for dimers. Noise on the orbitals makes each of them a power of the noise
    scale, so heat-bath steps converge to configurations whose amplitude is non-zero without noise.
    """
    filled, form = orbitals.coefficients, orbitals.form
    spins = draw_random_spins(len(filled) // (4 if form == "pfaffian" else 2), up_count, rng)
    for _ in range(_MAX_SEARCH_SWEEPS):
        if compute_ratio_matrix(filled, *partition_modes(form, spins), _MAX_INITIAL_RATIO) is not None:
            return spins
        noisy = filled + _SEARCH_NOISE / len(filled) * rng.normal(size=filled.shape)
        run_heat_bath_sweep(form, noisy, spins, rng, _MAX_INITIAL_RATIO / 3, has_fixed_sz=up_count is not None)
    sector, hint = (
        (f" and {up_count} spins up", ", and that the state can have this model.total_sz")
        if up_count is not None
        else ("", "")
    )
    raise StateError(
        f"mean_field: the projected state vanishes: no configuration with one fermion a site{sector} has an "
        f"amplitude. Check that the couplings reach every site{hint}"
    )


def run_heat_bath_sweep(
    form: str,
    filled: np.ndarray,
    spins: np.ndarray,
    rng: np.random.Generator,
    stop_below: float = 0.0,
    has_fixed_sz: bool = True,
) -> None:
    """Overwrites `spins`: one step per site, largest ratios first, until max |W| < stop_below.

    A step exchanges an up spin with any down spin. Without fixed Sz it flips any spin, alone or with any other.
    """
    result, spins = spins, spins if has_fixed_sz else np.append(spins, 1)
    filled = filled if has_fixed_sz else append_ghost_site(form, filled)
    empty, occupied = partition_modes(form, spins)
    matrix = np.linalg.solve(filled[occupied].T, filled[empty].T).T
    mode_indices = np.zeros(len(filled), int)
    mode_indices[empty], mode_indices[occupied] = np.arange(len(empty)), np.arange(len(occupied))
    up, down = get_site_modes(form, len(spins))

    def get_modes(sites: np.ndarray, spin_sign: int) -> np.ndarray:
        """The occupied (spin_sign = 1) or empty (-1) modes. For the "paired" form the sites have equal spins."""
        is_up = spin_sign * spins[sites, None] > 0
        return up[sites] if is_up.all() else np.where(is_up, up[sites], down[sites]) if is_up.any() else down[sites]

    sites = np.flatnonzero((spins > 0) | (not has_fixed_sz))
    largest_ratios = np.abs(matrix).max(axis=0, initial=0)[mode_indices[get_modes(sites, 1)]].max(axis=1)
    for i in sites[np.argsort(-largest_ratios)]:
        if np.abs(matrix).max(initial=0) < stop_below:
            return
        partners = np.flatnonzero(spins < 0 if has_fixed_sz else np.arange(len(spins)) != i)
        created, annihilated = (
            np.hstack([get_modes(np.full_like(partners, i), sign), get_modes(partners, sign)]) for sign in (-1, 1)
        )
        blocks = matrix[mode_indices[created][:, :, None], mode_indices[annihilated][:, None, :]]
        weights = np.append(np.abs(np.linalg.det(blocks)) ** (1 if form == "pfaffian" else 2), 1.0)
        choice = rng.choice(len(weights), p=weights / weights.sum())
        if choice == len(partners):
            continue
        rows, columns = mode_indices[created[choice]], mode_indices[annihilated[choice]]
        left, right = matrix[:, columns], matrix[rows]
        left[rows, range(len(rows))] += 1
        right[range(len(rows)), columns] -= 1
        matrix -= left @ np.linalg.solve(blocks[choice], right)
        mode_indices[created[choice]], mode_indices[annihilated[choice]] = columns, rows
        spins[[i, partners[choice]]] *= -1
        result[:] = spins[: len(result)]
