"""Spin operators in canonical form: a sum of strings, each a product of S+, S- and Sz on up to four distinct sites.

These strings are linearly independent, so equal operators have equal tables however they were written.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import product
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.terms import IDENTITY_LETTER, MAX_OPERATOR_SITES, expand_operator, parse_operator
from ngvmc_cli.system.bonds import ComplexArray
from ngvmc_cli.system.crystal import IntArray
from ngvmc_cli.system.lattice import IndexArray

RAISE, LOWER, SZ, IDENTITY = range(4)
MAX_STRINGS = 2**23

_FACTORS_OF_LETTER: dict[str, dict[int, complex]] = {
    "+": {RAISE: 1},
    "-": {LOWER: 1},
    "x": {RAISE: 0.5, LOWER: 0.5},
    "y": {RAISE: -0.5j, LOWER: 0.5j},
    "z": {SZ: 1},
    IDENTITY_LETTER: {IDENTITY: 1},
}
_ADJOINT_FACTOR = np.array([LOWER, RAISE, SZ, IDENTITY])
_SZ_CHANGE = np.array([1, -1, 0, 0])

# A key holds one code 4 * site + factor for each site, in ascending order. The identity has the largest code.
_CODE_BITS = 15
_IDENTITY_CODE = 2**_CODE_BITS - 1
_CODE_SHIFTS = _CODE_BITS * np.arange(MAX_OPERATOR_SITES)[::-1]

_ROUNDING_TOLERANCE = 1e-13  # of a sum, relative to the magnitudes of its summands
_EQUALITY_TOLERANCE = 1e-10


class ConservedQuantity(Enum):
    SZ = "Sz"
    SZ_PARITY = "the parity of Sz"
    NONE = "none"


@dataclass(frozen=True, eq=False)
class OperatorTable:
    """sum_m coefficients[m] prod_b factors[m, b](sites[m, b]). Use `collect_strings` to construct one."""

    keys: IntArray  # (M,) sorted and distinct
    coefficients: ComplexArray  # (M,) not zero

    @property
    def sites(self) -> IntArray:
        """(M, 4) in ascending order, padded at the end with -1."""
        codes = self.keys[:, None] >> _CODE_SHIFTS & _IDENTITY_CODE
        return np.where(codes == _IDENTITY_CODE, -1, codes >> 2)

    @property
    def factors(self) -> IntArray:
        """(M, 4) of RAISE, LOWER and SZ, padded at the end with IDENTITY."""
        return self.keys[:, None] >> _CODE_SHIFTS & 3

    @property
    def is_zero(self) -> bool:
        return len(self.keys) == 0

    @property
    def is_real(self) -> bool:
        """Whether the matrix in the Sz basis is real."""
        return not self.coefficients.imag.any()

    @cached_property
    def is_hermitian(self) -> bool:
        return self.is_close(collect_strings(self.sites, _ADJOINT_FACTOR[self.factors], self.coefficients.conj()))

    @cached_property
    def conserved_quantity(self) -> ConservedQuantity:
        sz_changes = _SZ_CHANGE[self.factors].sum(axis=1)
        if not sz_changes.any():
            return ConservedQuantity.SZ
        return ConservedQuantity.NONE if (sz_changes % 2).any() else ConservedQuantity.SZ_PARITY

    @cached_property
    def is_isotropic(self) -> bool:
        """Whether a Hermitian operator commutes with the total spin. It suffices to commute with sum_i S+_i."""
        strings, columns = np.nonzero(np.isin(self.factors, (LOWER, SZ)))
        factors = self.factors[strings]
        is_sz = factors[np.arange(len(strings)), columns] == SZ
        factors[np.arange(len(strings)), columns] = np.where(is_sz, RAISE, SZ)  # [S+, Sz] = -S+, [S+, S-] = 2 Sz
        return collect_strings(
            self.sites[strings], factors, self.coefficients[strings] * np.where(is_sz, -1, 2)
        ).is_zero

    @cached_property
    def energy_scale(self) -> float:
        """An upper bound on the norm of a Hermitian operator. A string plus its adjoint has the norm of either."""
        is_off_diagonal = (self.factors < SZ).any(axis=1)
        return float(np.abs(self.coefficients) @ 0.5 ** ((self.factors == SZ).sum(axis=1) + is_off_diagonal))

    def is_close(self, other: "OperatorTable") -> bool:
        return np.array_equal(self.keys, other.keys) and np.allclose(
            self.coefficients, other.coefficients, rtol=_EQUALITY_TOLERANCE, atol=0
        )

    def transform(self, permutation: IntArray | IndexArray, spin_flip: int = 1) -> "OperatorTable":
        """U O U^-1, where U maps the configuration s to image, with image[permutation] = spin_flip * s."""
        factors, coefficients = self.factors, self.coefficients
        if spin_flip == -1:
            factors, coefficients = _ADJOINT_FACTOR[factors], coefficients * (-1) ** (factors == SZ).sum(axis=1)
        keys = _encode_strings(permutation[self.sites], factors)
        order = np.argsort(keys)
        return OperatorTable(keys[order], coefficients[order])

    def has_symmetry(self, permutation: IntArray | IndexArray, spin_flip: int = 1) -> bool:
        return self.is_close(self.transform(permutation, spin_flip))

    def scale(self, multiplier: complex) -> "OperatorTable":
        return _merge_keys(self.keys, multiplier * self.coefficients)


def collect_strings(sites: IntArray, factors: IntArray, coefficients: ComplexArray) -> OperatorTable:
    """The canonical sum of strings with sites and factors of shape (M, k). The site of an IDENTITY is ignored."""
    return _merge_keys(_encode_strings(sites, factors), coefficients)


def sum_operators(operators: Iterable[OperatorTable]) -> OperatorTable:
    tables = [OperatorTable(np.zeros(0, np.int64), np.zeros(0, complex)), *operators]
    keys = np.concatenate([table.keys for table in tables])
    return _merge_keys(keys, np.concatenate([table.coefficients for table in tables]))


def embed_operator(strings: Mapping[str, complex], groups: IntArray, weights: ArrayLike, key: str) -> OperatorTable:
    """sum_g weights[g] * (the strings on the sites groups[g]), which must be Hermitian. `key` names it in errors."""
    summands = [
        ([factor for factor, _ in choice], coefficient * prod(multiplier for _, multiplier in choice))
        for string, coefficient in strings.items()
        for choice in product(*(_FACTORS_OF_LETTER[letter].items() for letter in string))
    ]
    factors, coefficients = (np.array(column) for column in zip(*summands, strict=True))
    local = collect_strings(np.indices(factors.shape)[1], factors, coefficients.astype(complex))
    if len(groups) * len(local.keys) > MAX_STRINGS:
        raise InputError(
            f"{key}: expands to {len(groups) * len(local.keys):,} operator strings; the limit is {MAX_STRINGS:,}"
        )
    operator = collect_strings(
        groups[:, local.sites].reshape(-1, MAX_OPERATOR_SITES),
        np.tile(local.factors, (len(groups), 1)),
        np.outer(np.broadcast_to(weights, len(groups)), local.coefficients).ravel(),
    )
    if not operator.is_hermitian:
        raise InputError(
            f"{key}: is not Hermitian; strings of x, y and z need real coefficients and a real pattern, "
            "and a string with + or - needs its adjoint"
        )
    return operator


def build_operator(operator: object, sites: ArrayLike, site_count: int) -> OperatorTable:
    """The sum of a user's operator, a name or a table such as {"xx": 1}, over groups of site indices."""
    try:
        strings = expand_operator(parse_operator(operator))
    except ValueError as error:
        raise InputError(f"operator: {error}") from None
    group_size = len(next(iter(strings)))
    try:
        groups = np.asarray(sites)
    except ValueError:  # groups of different lengths
        groups = np.zeros(0)
    if groups.dtype.kind not in "iu" or groups.shape[1:] != (group_size,) or groups.size == 0:
        raise InputError(
            f"sites: needs groups of {group_size} site indices, as in {[list(range(group_size))]}, not {sites!r:.80}"
        )
    for group in groups[((groups < 0) | (groups >= site_count)).any(axis=1)]:
        raise InputError(f"sites: indices run from 0 to {site_count - 1}, not {group.tolist()}")
    for group in groups[find_repeated_sites(groups)]:
        raise InputError(f"sites: the group {group.tolist()} repeats a site")
    return embed_operator(strings, groups.astype(np.int64), 1.0, "operator")


def find_repeated_sites(groups: IntArray) -> np.ndarray:
    """Whether each row of `groups` contains a site twice."""
    return (np.diff(np.sort(groups, axis=1), axis=1) == 0).any(axis=1)


def _encode_strings(sites: IntArray | IndexArray, factors: IntArray) -> IntArray:
    codes = np.full((len(sites), MAX_OPERATOR_SITES), _IDENTITY_CODE)
    codes[:, : sites.shape[1]] = np.where(factors == IDENTITY, _IDENTITY_CODE, 4 * sites + factors)
    return (np.sort(codes, axis=1) << _CODE_SHIFTS).sum(axis=1)


def _merge_keys(keys: IntArray, coefficients: ComplexArray) -> OperatorTable:
    """Sum the coefficients of equal keys, and drop real and imaginary parts that are rounding errors."""
    distinct, inverse = np.unique(keys, return_inverse=True)
    parts = (coefficients.real, coefficients.imag, np.abs(coefficients))
    real, imaginary, magnitude = (np.bincount(inverse, part, len(distinct)) for part in parts)
    real, imaginary = (np.where(np.abs(part) > _ROUNDING_TOLERANCE * magnitude, part, 0) for part in (real, imaginary))
    sums = real + 1j * imaginary
    return OperatorTable(distinct[sums != 0], sums[sums != 0])
