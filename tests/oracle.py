"""A brute-force reference implementation that shares no code with the package.

`Oracle(text)` reads an input's TOML: a periodic cluster of a standard lattice with explicit mean-field couplings
(`dump_input` expands a preset) and term tables in place of shorthand keys. Vectors
have 2^N entries, and bit i of an index is set when spin i is up.
"""

import itertools
import re
import tomllib
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import eigsh

SQRT3 = np.sqrt(3)
LATTICES = {  # a1, a2, basis
    "chain": ([1, 0], [0, 0], [[0, 0]]),
    "square": ([1, 0], [0, 1], [[0, 0]]),
    "triangular": ([1, 0], [1 / 2, SQRT3 / 2], [[0, 0]]),
    "honeycomb": ([SQRT3, 0], [SQRT3 / 2, 3 / 2], [[0, 0], [SQRT3 / 2, 1 / 2]]),
    "kagome": ([2, 0], [1, SQRT3], [[0, 0], [1, 0], [1 / 2, SQRT3 / 2]]),
}
SPIN = [np.array(matrix) / 2 for matrix in ([[0, 1], [1, 0]], [[0, 1j], [-1j, 0]], [[-1, 0], [0, 1]])]  # (down, up)
PAULI = {None: np.eye(2)} | {axis: 2 * matrix[::-1, ::-1] for axis, matrix in zip("xyz", SPIN, strict=True)}


def build_site_operator(matrix, site, site_count, below=None):
    """A 2 x 2 matrix on one bit of the index; `below` is the diagonal on all lower bits."""
    lower = sparse.identity(2**site) if below is None else sparse.diags(below)
    return sparse.kron(sparse.identity(2 ** (site_count - site - 1)), sparse.kron(matrix, lower), format="csr")


def build_annihilators(mode_count):
    """Jordan-Wigner matrices."""
    signs = [(-1.0) ** np.bitwise_count(np.arange(2**mode)) for mode in range(mode_count)]
    return [
        build_site_operator(np.array([[0.0, 1], [0, 0]]), mode, mode_count, signs[mode]) for mode in range(mode_count)
    ]


def compute_lowest_levels(matrix):
    """The two lowest eigenvalues, and the lowest eigenvector."""
    if matrix.shape[0] <= 600:
        levels, vectors = np.linalg.eigh(matrix.toarray())
    else:
        levels, vectors = eigsh(matrix, k=2, which="SA", v0=np.random.default_rng(0).normal(size=matrix.shape[0]))
    order = np.argsort(levels)
    return levels[order[:2]], vectors[:, order[0]]


def parse_number(value):
    """A number, or a string such as "4pi/3", "2pi/sqrt3" or "0.6+0.8j"."""
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"(-?)([\d.]*)pi(?:/(sqrt)?([\d.]+))?", value)):
        return complex(value)
    sign, multiple, root, divisor = match.groups()
    return float(sign + (multiple or "1")) * np.pi / float(divisor or 1) ** (0.5 if root else 1)


def pad_to_pair(values, padding=0):
    return [*values, padding][:2]


class Oracle:
    def __init__(self, text):
        self.input = tomllib.loads(text)
        self.model = self.input["model"]
        a1, a2, self.basis = LATTICES[self.input["lattice"]["kind"]]
        self.primitive = np.array([a1, a2], float)
        self.size = pad_to_pair(self.input["lattice"]["size"], 1)
        self.sites = [
            (x, y, b) for y in range(self.size[1]) for x in range(self.size[0]) for b in range(len(self.basis))
        ]
        self.site_count = len(self.sites)
        self.positions = np.array([self.get_position(*site) for site in self.sites])
        self.sigma = 2 * (np.arange(2**self.site_count)[:, None] >> np.arange(self.site_count) & 1) - 1
        self.total_sz = None if self.model.get("kind") == "ising" else self.model.get("total_sz", 0)
        magnetization = self.sigma.sum(axis=1)
        if "term" in self.model or "magnetic_field" in self.model:
            rows, columns = (abs(self.hamiltonian) > 1e-12).nonzero()
            self.total_sz = self.total_sz if np.array_equal(magnetization[rows], magnetization[columns]) else None
        self.sector = np.ones(len(self.sigma), bool) if self.total_sz is None else magnetization == 2 * self.total_sz
        if parity := self.model.get("sz_parity"):
            self.sector = (self.sigma < 0).sum(axis=1) % 2 == (parity == "odd")

    def get_position(self, x, y, b):
        return np.array([x, y]) @ self.primitive + self.basis[b]

    def get_site_index(self, x, y, b):
        return self.sites.index((x % self.size[0], y % self.size[1], b))

    def list_shell_pairs(self, rank):
        """Ordered pairs (i, j) of neighbours, rank 1 the nearest: one for each vector of the infinite lattice."""
        cell_range = range(-4, 5)
        steps = [
            (round(float(np.linalg.norm(self.get_position(dx, dy, b) - self.get_position(0, 0, a))), 8), a, dx, dy, b)
            for a, b in itertools.product(range(len(self.basis)), repeat=2)
            for dx, dy in itertools.product(cell_range, cell_range if self.primitive[1].any() else [0])
        ]
        length = sorted({step[0] for step in steps})[rank]
        return [
            (i, self.get_site_index(x + dx, y + dy, b))
            for i, (x, y, site) in enumerate(self.sites)
            for distance, a, dx, dy, b in steps
            if distance == length and a == site
        ]

    @cached_property
    def spin(self):
        """spin[i][axis], as sparse matrices."""
        return [[build_site_operator(matrix, i, self.site_count) for matrix in SPIN] for i in range(self.site_count)]

    def build_bond_operator(self, i, j, weights=(1, 1, 1)):
        """Si.Sj with a weight for each axis."""
        return sum(weight * self.spin[i][axis] @ self.spin[j][axis] for axis, weight in enumerate(weights))

    def build_chirality_operator(self, i, j, k):
        """Si.(Sj x Sk)."""
        first, second, third = self.spin[i], self.spin[j], self.spin[k]
        return sum(
            first[a] @ (second[b] @ third[c] - second[c] @ third[b]) for a, b, c in [(0, 1, 2), (1, 2, 0), (2, 0, 1)]
        )

    @cached_property
    def hamiltonian(self):
        kind = self.model.get("kind")
        weights = {"xy": (1, 1, 0), "ising": (0, 0, 1), "xxz": (1, 1, self.model.get("anisotropy"))}.get(
            kind, (1, 1, 1)
        )
        couplings = {1: 1.0} | {int(key[1:]): value for key, value in self.model.items() if re.fullmatch(r"j\d+", key)}
        total = -self.model.get("transverse_field", 0) * sum(spin[0] for spin in self.spin)
        for rank, coupling in couplings.items():
            total += sum(
                coupling * self.build_bond_operator(i, j, weights) for i, j in self.list_shell_pairs(rank) if i < j
            )
        for axis, field in enumerate(self.model.get("magnetic_field", ())):
            total = total - field * sum(spin[axis] for spin in self.spin)
        for term, (x, y, b) in itertools.product(self.model.get("term", {}).values(), self.sites):
            rows = [row if isinstance(row, list) else [row] for row in term.get("pattern", [1])]
            weight = term["value"] * parse_number(rows[x % len(rows)][y % len(rows[0])])
            for group in term["sites"] if b == 0 else ():
                padded = [(*site, 0, 0)[:3] for site in group]
                sites = [self.get_site_index(x + dx, y + dy, basis) for dx, dy, basis in padded]
                total = total + weight * self.build_term_operator(term["operator"], sites)
        return total if abs(total.imag).max() > 1e-14 else total.real

    def build_term_operator(self, operator, sites):
        """A named operator or a table of strings, on these site indices."""
        identity = sparse.identity(2**self.site_count, format="csr")
        if operator == "heisenberg":
            return self.build_bond_operator(*sites)
        if operator == "chirality":
            return self.build_chirality_operator(*sites)
        if operator == "singlet_projectors":
            first, second = (identity / 4 - self.build_bond_operator(*pair) for pair in (sites[:2], sites[2:]))
            return first @ second
        if operator == "ring_exchange":
            swaps = [2 * self.build_bond_operator(*pair) + identity / 2 for pair in itertools.pairwise(sites)]
            cycle = swaps[0] @ swaps[1] @ swaps[2]
            return cycle + cycle.conj().T
        total = 0 * identity
        for string, coefficient in operator.items():
            product = parse_number(coefficient) * identity
            for letter, site in zip(string, sites, strict=True):
                x, y, z = self.spin[site]
                product = product @ {"x": x, "y": y, "z": z, "+": x + 1j * y, "-": x - 1j * y}[letter]
            total = total + product
        return total

    def compute_ground_state(self):
        """The sector's two lowest energies, and its ground state."""
        levels, vector = compute_lowest_levels(self.hamiltonian[self.sector][:, self.sector])
        return levels, self.embed_vector(vector)

    def embed_vector(self, amplitudes):
        """A vector on the sector's sorted configurations, as one of 2^N entries."""
        vector = np.zeros(len(self.sigma), amplitudes.dtype)
        vector[self.sector] = amplitudes
        return vector

    def compute_energy_and_variance(self, vector):
        """Both per site."""
        energy = compute_expectation(self.hamiltonian, vector)
        variance = (np.linalg.norm(self.hamiltonian @ vector - energy * vector) / np.linalg.norm(vector)) ** 2
        return energy / self.site_count, variance / self.site_count

    def compute_correlation(self, vector, displacement, sites=(0, 0)):
        """The in-plane and out-of-plane correlation at a displacement in cells."""
        dx, dy = pad_to_pair(displacement)
        pairs = [
            (i, self.get_site_index(x + dx, y + dy, sites[1]))
            for i, (x, y, b) in enumerate(self.sites)
            if b == sites[0]
        ]
        return tuple(
            np.mean([compute_expectation(self.build_bond_operator(i, j, weights), vector) for i, j in pairs])
            for weights in [(0.5, 0.5, 0), (0, 0, 1)]
        )

    def list_translations(self):
        """(cells, N) site permutations, along a1 fastest."""
        shifts = [(dx, dy) for dy in range(self.size[1]) for dx in range(self.size[0])]
        return np.array([[self.get_site_index(x + dx, y + dy, b) for x, y, b in self.sites] for dx, dy in shifts])

    def _iter_bond_amplitudes(self, kind):
        """(i, j, a s) for every bond of every coupling of a kind, with s its Pauli matrix in (up, down)."""
        mean_field = self.input["mean_field"]
        twists = [-1 if side == "antiperiodic" else 1 for side in pad_to_pair(mean_field["boundary"], "periodic")]
        for coupling in mean_field.get(kind, {}).values():
            for entry, (x, y, b) in itertools.product(coupling["bonds"], self.sites):
                start, end = entry.get("sites", [0, 0])
                if b != start:
                    continue
                rows = [row if isinstance(row, list) else [row] for row in entry.get("pattern", [1])]
                angle = sum(n * mean_field["angle"][name]["value"] for name, n in entry.get("phase", {}).items())
                amplitude = coupling["value"] * parse_number(entry.get("factor", 1)) * np.exp(1j * angle)
                amplitude *= parse_number(rows[x % len(rows)][y % len(rows[0])])
                target = np.add([x, y], pad_to_pair(entry["vector"]))
                amplitude *= np.prod(np.power(twists, np.abs(target // self.size)))
                yield (
                    self.get_site_index(x, y, b),
                    self.get_site_index(*target, end),
                    amplitude * PAULI[coupling.get("spin")],
                )

    def compute_fock_state(self):
        """H0's normalised many-body ground state, and H0's gap. Mode 2i is site i up. Up to 8 sites."""
        mean_field = self.input["mean_field"]
        modes = build_annihilators(2 * self.site_count)
        up, down = modes[0::2], modes[1::2]
        half_hamiltonian = 0 * up[0]  # H0 is this matrix plus its adjoint
        for i, j, matrix in self._iter_bond_amplitudes("hopping"):
            for s, t in np.argwhere(matrix):
                half_hamiltonian += matrix[s, t] * modes[2 * i + s].T @ modes[2 * j + t] / (2 if i == j else 1)
        for i, j, matrix in self._iter_bond_amplitudes("pairing"):
            for s, t in np.argwhere(pairs := matrix @ (1j * PAULI["y"])):
                half_hamiltonian += pairs[s, t] * modes[2 * i + s].T @ modes[2 * j + t].T / (2 if i == j else 1)
        fields = mean_field.get("field", {}).values()
        for field, (i, (_, _, b)) in itertools.product(fields, enumerate(self.sites)):
            q = np.real([parse_number(component) for component in pad_to_pair(field.get("q", [0]))])
            strength = (
                field["value"] * np.exp(1j * q @ self.positions[i]) * parse_number(field.get("factors", [1] * 3)[b])
            )
            if field.get("axis") == "z":
                half_hamiltonian += strength.real * (up[i].T @ up[i] - down[i].T @ down[i]) / 2
            else:
                half_hamiltonian += strength * up[i].T @ down[i]
        fock = np.arange(4**self.site_count)
        allowed = np.ones(len(fock), bool)
        if not mean_field.get("pairing"):
            allowed &= np.bitwise_count(fock) == self.site_count
            spins = {coupling.get("spin", "z") for coupling in mean_field.get("hopping", {}).values()}
            if self.total_sz is not None and spins <= {"z"} and all(field.get("axis") == "z" for field in fields):
                allowed &= np.bitwise_count(fock & 0x55555555) == self.site_count / 2 + self.total_sz
        levels, ground = compute_lowest_levels((half_hamiltonian + half_hamiltonian.conj().T)[allowed][:, allowed])
        state = np.zeros(len(fock), complex)
        state[allowed] = ground
        return state, levels[1] - levels[0]

    def project_fock_state(self, state):
        return state[np.where(self.sigma > 0, 1, 2) @ 4 ** np.arange(self.site_count)] * self.sector

    def compute_mean_field_state(self):
        """The Gutzwiller projection of `compute_fock_state`, and H0's gap."""
        state, gap = self.compute_fock_state()
        return self.project_fock_state(state), gap

    def compute_jastrow_factor(self, values):
        """exp(1/2 sum_(i != j) v_ij sigma_i sigma_j), with v by minimum-image distance, nearest first."""
        images = np.array(list(itertools.product(range(-3, 4), repeat=2))) * self.size @ self.primitive
        separations = self.positions[:, None, None] - self.positions[None, :, None] + images
        distance = np.linalg.norm(separations, axis=-1).min(axis=-1).round(8)
        potential = sum(v * (distance == d) for v, d in zip(values, np.unique(distance)[1:], strict=False))
        return np.exp(np.einsum("ni,ij,nj->n", self.sigma, potential + 0 * distance, self.sigma) / 2)

    def compute_rbm_factor(self, bias, weights, group, visible_bias=None):
        """prod_(g, a) cosh(bias[a] + sum_i weights[a, i] sigma_g(i)), times exp(sum_i visible_bias[i] sigma_i)."""
        factor = np.prod([np.cosh(bias + self.sigma[:, g] @ weights.T) for g in group], axis=(0, 2))
        return factor if visible_bias is None else factor * np.exp(self.sigma @ visible_bias)


def compute_expectation(operator, vector):
    return np.vdot(vector, operator @ vector).real / np.vdot(vector, vector).real
