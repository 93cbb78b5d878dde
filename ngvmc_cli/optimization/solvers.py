"""Three ways to solve the SR equations, and the choice among them.

With O the centered log-derivatives and E the local energies, S = Re <O* O> and the force is f = -2 Re <O* E>.
Means are weighted: <f> = sum(w f) / sum(w), over samples from any distribution.
Each solver returns d with (S + diag(damping)) d = f + damping * prior: the damping regularizes d towards the prior.
"""

from typing import Protocol

import numpy as np

from ngvmc_cli.optimization.jacobian import Jacobian, WeightedPart, convert_to_real
from ngvmc_cli.optimization.parameter_blocks import estimate_total_cost
from ngvmc_cli.parallel.workers import Workers
from ngvmc_cli.states.ansatz import Ansatz
from ngvmc_cli.states.image_tables import download_array

_PREFERRED_MEMORY = 4e9  # bytes; fixed, so that the choice of solver does not depend on the machine
_THREADED_SIZE = 2000  # smaller systems are solved on one thread, bit-identically on any number of cores
_CG_TOLERANCE, _CG_ITERATIONS = 1e-4, 400


class SrLinearSystem(Protocol):
    force: np.ndarray
    metric_diagonal: np.ndarray

    def apply_metric(self, vector: np.ndarray) -> np.ndarray:
        """S @ vector"""

    def solve(self, damping: np.ndarray, prior: np.ndarray) -> np.ndarray: ...


def is_jacobian_factored(ansatz: Ansatz) -> bool:
    """Factored rows need one damping value per unit, and that of `plain_sr` differs for each weight."""
    return (
        not ansatz.is_projected
        and estimate_total_cost(ansatz).factored_row_savings is not None
        and ansatz.spec.optimize.method != "plain_sr"
    )


def estimate_solver_costs(ansatz: Ansatz, samples: int) -> dict[str, tuple[float, float]]:
    """For each solver: rough cycles for a step, and bytes."""
    orbitals = ansatz.initial_orbitals
    is_complex = ansatz.parameter_count > ansatz.row_count or (
        orbitals is not None and np.iscomplexobj(orbitals.coefficients)
    )
    is_complex |= ansatz.sector is not None and not ansatz.sector.is_real
    p, m, rows = float(ansatz.parameter_count), float(samples * (1 + is_complex)), float(ansatz.row_count)
    stored, flops_per_cycle = rows, 2
    if is_jacobian_factored(ansatz):
        stored, flops_per_cycle = rows - (estimate_total_cost(ansatz).factored_row_savings or 0), 16
    parameter_space_cost = rows * p * samples / 32 + p**3 / 48 + 30 * rows**2, 24 * p**2 + 24 * rows**2
    if ansatz.is_projected:
        parameter_space_cost = p**2 * m / 32 + p**3 / 48 + 10 * p**2, 12 * p**2 + 8 * (rows + p) * m
    return {
        "parameter_space": parameter_space_cost,
        "sample_space": (m**2 * stored * (1 + is_complex) / 32 + m**3 / 48 + 10 * m**2, 28 * m**2 + 32 * stored * m),
        "conjugate_gradient": (2 * _CG_ITERATIONS * rows * m / flops_per_cycle + 1e8, 16 * stored * m),
    }


def choose_solver(ansatz: Ansatz, samples: int) -> str:
    if ansatz.spec.optimize.method == "momentum":  # it needs the force alone, and this solver forms no matrix
        return "conjugate_gradient"
    if ansatz.spec.optimize.solver != "auto":
        return ansatz.spec.optimize.solver
    costs = estimate_solver_costs(ansatz, samples)
    return min(costs, key=lambda name: (max(costs[name][1], _PREFERRED_MEMORY), costs[name][0]))


def convert_rows_to_parameters(ansatz: Ansatz, by_row: np.ndarray) -> np.ndarray:
    return np.concatenate([by_row.real, by_row.imag[ansatz.first_complex_row :]])


def convert_parameters_to_rows(ansatz: Ansatz, vector: np.ndarray) -> np.ndarray:
    if ansatz.parameter_count == ansatz.row_count:
        return vector
    return vector[: ansatz.row_count] + 1j * np.pad(vector[ansatz.row_count :], (ansatz.first_complex_row, 0))


def _solve_positive_definite(matrix: np.ndarray, rhs: np.ndarray, workers: Workers) -> np.ndarray:
    """Overwrites the symmetric matrix. Raises LinAlgError if it is not positive definite."""
    from scipy.linalg import cho_factor, cho_solve

    if not isinstance(matrix, np.ndarray):
        return workers.broadcast(download_array(np.linalg.solve(matrix, np.asarray(rhs, like=matrix))))
    if len(matrix) < _THREADED_SIZE:
        return cho_solve(cho_factor(matrix.T, True, True, check_finite=False), rhs, check_finite=False)
    with workers.enable_blas_threads():
        return workers.broadcast(cho_solve(cho_factor(matrix.T, True, True, False), rhs, check_finite=False))


class ParameterSpaceSolver:
    def __init__(self, ansatz: Ansatz, covariance: np.ndarray, force: np.ndarray, workers: Workers) -> None:
        """`covariance` is Re C + Im C for the Hermitian C = <O* O> of the rows, and `force` is -2 <O* E>."""
        self._workers, self.force = workers, convert_rows_to_parameters(ansatz, force)
        n, first = ansatz.row_count, ansatz.first_complex_row
        self.matrix = matrix = np.empty((ansatz.parameter_count, ansatz.parameter_count))
        half, mirrored = covariance / 2, np.ascontiguousarray(covariance.T) / 2
        np.add(half, mirrored, out=matrix[:n, :n])
        np.subtract(half[first:], mirrored[first:], out=matrix[n:, :n])
        np.subtract(mirrored[:, first:], half[:, first:], out=matrix[:n, n:])
        matrix[n:, n:] = matrix[first:n, first:n]
        self.metric_diagonal = matrix.diagonal().copy()

    def apply_metric(self, vector: np.ndarray) -> np.ndarray:
        return self.matrix @ vector

    def solve(self, damping: np.ndarray, prior: np.ndarray) -> np.ndarray:
        damped = self.matrix.copy()
        np.fill_diagonal(damped, self.metric_diagonal + damping)
        return _solve_positive_definite(damped, self.force + damping * prior, self._workers)


class ConjugateGradientSolver:
    """S is never formed, and each rank keeps only its own samples.

    With r = sqrt(w / sum(w)), the Jacobian is J = r O and the residual is e = r E, both centered, so that S = Re J^H J.
    Their entries stay bounded where O and E diverge.
    """

    def __init__(self, ansatz: Ansatz, parts: list[WeightedPart], workers: Workers) -> None:
        """Overwrites the Jacobians of `parts`, which are this rank's."""
        self._ansatz, self._workers = ansatz, workers
        sums = [[part.weights.sum(), part.weights @ part.local_energies] for part in parts]
        weight, energy = np.sum(workers.gather(sums), axis=0)  # in one order on any number of ranks
        self._parts = [(part.jacobian, np.sqrt(part.weights / weight.real)) for part in parts]
        self._residuals = []
        for part, (jacobian, sqrt_weights) in zip(parts, self._parts, strict=True):
            jacobian.scale_samples(sqrt_weights)
            residual = sqrt_weights * (part.local_energies - energy / weight)
            is_complex = np.iscomplexobj(jacobian.dense) or np.iscomplexobj(jacobian.slopes)
            self._residuals.append(residual if is_complex else residual.real)
        means = self._sum_terms([jacobian.apply_adjoint(sqrt_weights) for jacobian, sqrt_weights in self._parts]).conj()
        factored_means = [jacobian.subtract_means(means, sqrt_weights) for jacobian, sqrt_weights in self._parts]
        self._means = workers.gather(factored_means[:1])[0]
        terms = [jacobian.apply_adjoint(e) for (jacobian, _), e in zip(self._parts, self._residuals, strict=True)]
        self.force = convert_rows_to_parameters(ansatz, -2 * self._sum_terms(terms))
        squares = self._sum_terms([jacobian.sum_squares() for jacobian, _ in self._parts]).real
        self.metric_diagonal = ansatz.expand_rows_to_parameters(np.maximum(squares - np.abs(self._means) ** 2, 0))

    def _sum_terms(self, terms: list[np.ndarray]) -> np.ndarray:
        return self._workers.sum(sum(terms, np.zeros(self._ansatz.row_count, complex)))

    def _apply_jacobian(self, jacobian: Jacobian, sqrt_weights: np.ndarray, by_row: np.ndarray) -> np.ndarray:
        """J @ by_row: the centered change of log psi at each sample, times r."""
        mean = self._means @ by_row
        return jacobian.apply_forward(by_row) - sqrt_weights * (mean if mean.imag else mean.real)

    def apply_metric(self, vector: np.ndarray) -> np.ndarray:
        by_row = convert_parameters_to_rows(self._ansatz, vector)
        terms = self._workers.map(lambda part: part[0].apply_adjoint(self._apply_jacobian(*part, by_row)), self._parts)
        return convert_rows_to_parameters(self._ansatz, self._sum_terms(list(terms)))

    def solve(self, damping: np.ndarray, prior: np.ndarray) -> np.ndarray:
        from scipy.sparse import diags_array
        from scipy.sparse.linalg import LinearOperator, cg

        def apply_damped_metric(vector: np.ndarray) -> np.ndarray:
            self._workers.raise_if_stopped()
            return self.apply_metric(vector) + damping * vector

        operator = LinearOperator((len(prior), len(prior)), apply_damped_metric, dtype=float)
        rhs, preconditioner = self.force + damping * prior, diags_array(1 / (self.metric_diagonal + damping))
        return cg(operator, rhs, prior, rtol=_CG_TOLERANCE, maxiter=_CG_ITERATIONS, M=preconditioner)[0]


class StoredParameterSpaceSolver(ConjugateGradientSolver):
    """S from one product of the stored Jacobian, on its device. It suits few, expensive samples."""

    def __init__(self, ansatz: Ansatz, parts: list[WeightedPart], workers: Workers) -> None:
        super().__init__(ansatz, parts, workers)
        matrix = np.zeros((ansatz.parameter_count, ansatz.parameter_count))
        if parts:
            rows = np.hstack([part.jacobian.dense for part in parts])
            rows = convert_to_real(rows, ansatz.first_complex_row) if np.iscomplexobj(rows) else rows
            with workers.enable_blas_threads():
                matrix = rows @ rows.T
        if workers.rank_count > 1:
            matrix = np.asarray(workers.sum(download_array(matrix).astype(float)), like=matrix)
        self._matrix = matrix

    def solve(self, damping: np.ndarray, prior: np.ndarray) -> np.ndarray:
        damped = self._matrix.astype(float)
        damped.reshape(-1)[:: len(damped) + 1] += np.asarray(damping, like=damped)
        return _solve_positive_definite(damped, self.force + damping * prior, self._workers)


class SampleSpaceSolver(ConjugateGradientSolver):
    """With D the damping, d = prior + D^-1 J^T (J D^-1 J^T + 1)^-1 (-2 e - J prior)."""

    def __init__(self, ansatz: Ansatz, parts: list[WeightedPart], workers: Workers) -> None:
        super().__init__(ansatz, parts, workers)
        jacobians, sqrt_weights = zip(*workers.gather(self._parts), strict=True)
        self._jacobian, self._sqrt_weights = Jacobian.concatenate(list(jacobians)), np.concatenate(sqrt_weights)
        self._residual = np.concatenate(workers.gather(self._residuals))

    def apply_metric(self, vector: np.ndarray) -> np.ndarray:
        by_row = convert_parameters_to_rows(self._ansatz, vector)
        changes = self._apply_jacobian(self._jacobian, self._sqrt_weights, by_row)
        return convert_rows_to_parameters(self._ansatz, self._jacobian.apply_adjoint(changes))

    def solve(self, damping: np.ndarray, prior: np.ndarray) -> np.ndarray:
        ansatz, sqrt_weights, n = self._ansatz, self._sqrt_weights, len(self._sqrt_weights)
        gram = self._jacobian.compute_gram_matrix(
            1 / damping[: ansatz.row_count], ansatz.first_complex_row, self._workers
        )
        parts = len(gram) // n
        # Center on both sides, G -> P G P with P = 1 - R R^T, where R holds r once for each of the parts.
        basis = np.asarray(np.kron(np.eye(parts), sqrt_weights[:, None]), like=gram)
        image = gram @ basis
        image -= basis @ (basis.T @ image) / 2
        gram -= np.hstack([basis, image]) @ np.hstack([image, basis]).T
        gram.reshape(-1)[:: len(gram) + 1] += 1
        prior_rows = convert_parameters_to_rows(ansatz, prior)
        residual = -2 * self._residual - self._apply_jacobian(self._jacobian, sqrt_weights, prior_rows)
        y = _solve_positive_definite(gram, np.concatenate([residual.real, residual.imag][:parts]), self._workers)
        y = y if parts == 1 else y[:n] + 1j * y[n:]
        by_row = self._jacobian.apply_adjoint(y - sqrt_weights * (sqrt_weights @ y))
        return prior + convert_rows_to_parameters(ansatz, by_row) / damping
