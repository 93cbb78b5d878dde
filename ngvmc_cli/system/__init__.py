"""The cluster, its symmetries and the spin Hamiltonian."""
