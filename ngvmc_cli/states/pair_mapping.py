"""Starting pair amplitudes from the state of a stored run."""

import numpy as np

from ngvmc_cli.errors import InputError
from ngvmc_cli.states.ansatz import Ansatz, Parameters

_CONTINUATION_NOISE = 0.25  # of the usual noise, for amplitudes that are already optimised


def map_pair_matrix(ansatz: Ansatz, source: Ansatz, source_parameters: Parameters) -> tuple[np.ndarray, str] | None:
    """The matrix and a note for the user, or None if the source has no fermion factor on this cluster."""
    pairs = ansatz.pair_product
    assert pairs is not None
    if source.mean_field is None or source.spec.lattice != ansatz.spec.lattice or source.up_count != ansatz.up_count:
        return None
    if source.pair_product:
        matrix, note = source_parameters["pair_product"], "Carried over: the pair amplitudes."
    else:
        matrix = pairs.convert_couplings(source.mean_field, source.get_coupling_values(source_parameters))
        note = "Carried over: the mean-field state, as pair amplitudes."
    if len(matrix) < pairs.size:
        matrix = np.block([[0 * matrix, matrix], [-matrix.T, 0 * matrix]])
    if len(matrix) > pairs.size:
        raise InputError("--from: the checkpoint's state needs a Pfaffian; keep its in-plane field in [mean_field]")
    if np.iscomplexobj(matrix) and not pairs.is_complex:
        raise InputError("--from: the checkpoint's pair amplitudes are complex; set pair_product.complex = true")
    matrix = pairs.require_ties(matrix, "the checkpoint")
    if source.pair_product is None:
        return pairs.add_noise(matrix, ansatz.spec.sampling.seed), note
    if (source.pair_product.count, source.pair_product.is_complex) != (pairs.count, pairs.is_complex):
        matrix = pairs.add_noise(matrix, ansatz.spec.sampling.seed, _CONTINUATION_NOISE)  # the source is a saddle point
    return matrix, note
