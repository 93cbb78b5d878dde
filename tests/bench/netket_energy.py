"""The energy that NetKet's own models reach in a given CPU time on 6 x 6 at j2 = 0.5.

It needs an environment of its own.
Usage: netket_energy.py MODEL SECONDS [SAMPLES [RATE]], with a key of MODELS. Compilation is not counted.
"""

import sys
import time

import jax
import netket as nk
import optax

GRAPH = nk.graph.Square(6)
RBM_OPTIONS = {"param_dtype": complex, "use_visible_bias": False, "kernel_init": jax.nn.initializers.normal(0.02)}
MODELS = {
    "rbm": lambda: nk.models.RBMSymm(GRAPH.translation_group(), alpha=8, **RBM_OPTIONS),
    "symmetric_rbm": lambda: nk.models.RBMSymm(GRAPH.space_group(), alpha=8, **RBM_OPTIONS),
    "gcnn": lambda: nk.models.GCNN(GRAPH.translation_group(), shape=(6, 6), layers=2, features=6, param_dtype=complex),
    "symmetric_gcnn": lambda: nk.models.GCNN(GRAPH, parity=1, layers=2, features=4, param_dtype=complex),
}
DECAY_FRACTION, FINAL_RATE_FACTOR = 0.3, 0.2


def run_optimization(model, seconds, samples=512, rate=0.005):
    """The rate is for Pauli matrices, which make H four times as large. H has the Marshall sign rule."""
    hilbert = nk.hilbert.Spin(0.5, GRAPH.n_nodes, total_sz=0)
    bonds = nk.graph.Square(6, max_neighbor_order=2)
    hamiltonian = nk.operator.Heisenberg(hilbert, bonds, J=[1, 0.5], sign_rule=[True, False]).to_numba_operator()
    sampler = nk.sampler.MetropolisExchange(hilbert, graph=GRAPH, n_chains=64)
    state = nk.vqs.MCState(sampler, MODELS[model](), n_samples=int(samples), n_discard_per_chain=2, seed=1)
    state.chunk_size = 512
    driver = nk.driver.VMC_SR(hamiltonian, optax.sgd(rate), variational_state=state, diag_shift=1e-3)
    driver.run(1, show_progress=False)
    for fraction, factor in ((1 - DECAY_FRACTION, 1), (DECAY_FRACTION, FINAL_RATE_FACTOR)):
        driver.optimizer, end_time = optax.sgd(rate * factor), time.process_time() + fraction * seconds
        while time.process_time() < end_time:
            driver.run(1, show_progress=False)
    state.n_samples = 8192
    energy, unit = state.expect(hamiltonian), 4 * GRAPH.n_nodes
    print(f"{model}: {driver.step_count} steps, {energy.mean.real / unit:.6f} +- {energy.error_of_mean / unit:.6f}")


if __name__ == "__main__":
    run_optimization(sys.argv[1], *map(float, sys.argv[2:]))
