"""Models with term tables, and operators as sparse matrices. Bit i of a configuration is set when spin i is up."""

import json
import tomllib

import numpy as np
from scipy import sparse

from ngvmc_cli.spec.projection import ProjectionSpec
from ngvmc_cli.spec.schema import LatticeSpec, ModelSpec
from ngvmc_cli.spec.validation import validate_table
from ngvmc_cli.system.flip_table import build_flip_table, compute_matrix_elements
from ngvmc_cli.system.hamiltonian import Hamiltonian
from ngvmc_cli.system.lattice import Lattice
from ngvmc_cli.system.model_operator import build_model_operator, split_xxz
from ngvmc_cli.system.sectors import build_sector
from ngvmc_cli.system.system import System
from tests.inputs import CASES_DIRECTORY


def build_model(lattice_table, model_table):
    """The lattice and the ModelOperator."""
    lattice = Lattice(validate_table(LatticeSpec, lattice_table, ("lattice",)))
    return lattice, build_model_operator(lattice, validate_table(ModelSpec, {"j1": 1.0} | model_table, ("model",)))


def read_case(name):
    """The input as a document, and the exact energy per site."""
    document = tomllib.loads((CASES_DIRECTORY / f"{name}.toml").read_text())
    return document, json.loads((CASES_DIRECTORY / f"{name}.json").read_text())["exact_energy"]


def list_spins(site_count, total_sz=None):
    spins = 2 * (np.arange(2**site_count)[:, None] >> np.arange(site_count) & 1) - 1
    return spins if total_sz is None else spins[spins.sum(axis=1) == 2 * total_sz]


def build_matrix(operator, spins):
    """The operator's matrix on the sorted configurations `spins`, through its flip table."""
    table = build_flip_table(operator)
    elements = compute_matrix_elements(table, spins)
    patterns = (spins > 0) @ 2 ** np.arange(spins.shape[1])
    masks = np.array([sum(1 << site for site in group if site >= 0) for group in table.flipped_sites.tolist()])
    rows, groups = np.nonzero(elements)
    columns = np.searchsorted(patterns, patterns[rows] ^ masks[groups])
    assert np.array_equal(patterns[columns], patterns[rows] ^ masks[groups])
    return sparse.csr_array((elements[rows, groups], (rows, columns)), (len(spins),) * 2)


def build_projector(sector, spins):
    """The normalised projector on configurations that are sorted by their bit patterns."""
    weights = 2 ** np.arange(spins.shape[1])
    columns = [
        np.searchsorted((spins > 0) @ weights, (flip * spins > 0) @ weights[permutation])
        for permutation, flip in zip(sector.permutations, sector.spin_flips, strict=True)
    ]
    rows = np.tile(np.arange(len(spins)), len(columns))
    entries = sector.characters.conj().repeat(len(spins)) / len(columns)
    return sparse.csr_array((entries, (rows, np.concatenate(columns))), (len(spins),) * 2)


def build_model_sector(lattice, operator, total_sz, table):
    """The sector of a [projection] table."""
    up_count = None if total_sz is None else round(lattice.site_count / 2 + total_sz)
    split = split_xxz(operator.total, lattice.site_count)
    system = System(lattice, Hamiltonian(*split[:4], up_count), ModelSpec(), split.remainder)
    vars(system)["operator"] = operator
    sector = build_sector(system, validate_table(ProjectionSpec, table))
    assert all(map(operator.total.has_symmetry, sector.permutations, sector.spin_flips))
    return sector
