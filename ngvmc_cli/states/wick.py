"""The spin energy of the unprojected state, from Wick's theorem."""

import numpy as np

from ngvmc_cli.states.quadratic import NAMBU_BLOCKS, Matrix, StateForm
from ngvmc_cli.system.operators import LOWER, RAISE, SZ, OperatorTable

_SPIN = {RAISE: np.eye(2, k=1), LOWER: np.eye(2, k=-1), SZ: np.diag([0.5, -0.5])}
_NAMBU_SPIN = np.array([np.kron(np.diag([1, 0]), _SPIN[k]) - np.kron(np.diag([0, 1]), _SPIN[k].T) for k in range(3)])


def compute_connected_energy(filled: Matrix, form: StateForm, operator: OperatorTable) -> float:
    """The sum over two-site strings of J (<A_i B_j> - <A_i><B_j>) = -J Tr(A G_ij B G_ji) / 2, for the orbitals U.

    G = U U+, A and B are 4 x 4 in (f_up, f_dn, f+_up, f+_dn). Strings on other numbers of sites are omitted.
    """
    blocks = NAMBU_BLOCKS[form]
    site_count = len(filled) // len(blocks)
    is_pair = (operator.sites >= 0).sum(axis=1) == 2
    (i, j), (first, second) = operator.sites[is_pair, :2].T, _NAMBU_SPIN[operator.factors[is_pair, :2].T]
    projector = (filled @ filled.conj().T).reshape(len(blocks), site_count, len(blocks), site_count)
    green = np.zeros((len(i), 4, 4), complex)
    green[np.ix_(range(len(i)), blocks, blocks)] = projector[:, i, :, j]
    if form != "pfaffian":  # the other two blocks are the particle-hole image of these
        green -= np.roll(green, 2, axis=(1, 2)).conj()
    correlations = -np.sum(first @ green @ second * green.conj(), axis=(1, 2)) / 2
    return float((correlations @ operator.coefficients[is_pair]).real)
