"""The optimizer's state between steps, and its layout under /optimizer in a checkpoint.

The stored keys are literals: they are part of the file format, and do not follow the names of the fields.
"""

from dataclasses import dataclass

import numpy as np

from ngvmc_cli.measurement.binning import Tree
from ngvmc_cli.optimization.schedule import ScheduleState
from ngvmc_cli.optimization.updates import UpdateState


@dataclass
class Iterate:
    """Parameters with their chains, and the running means against which the next step is validated."""

    vector: np.ndarray
    spins: np.ndarray | None = None
    energy: float = 0.0
    variance: float = 0.0
    acceptance: float = -1.0  # negative before the first accepted step
    density_exponent: float = 1.0


@dataclass
class OptimizerState:
    current_iterate: Iterate
    recent_backup: Iterate
    rollback_target: Iterate
    update_state: UpdateState
    schedule_state: ScheduleState
    averaged_vector: np.ndarray
    chain_count: int
    averaged_count: int = 0
    step: int = 0
    total_samples: int = 0


def encode_optimizer_state(state: OptimizerState) -> Tree:
    """The arrays are shared with `state`, which replaces them and never modifies them."""
    update_state, schedule_state = state.update_state, state.schedule_state
    return {
        "live": _encode_iterate(state.current_iterate),
        "recent_backup": _encode_iterate(state.recent_backup),
        "backup": _encode_iterate(state.rollback_target),
        "memory": {
            "direction": update_state.direction,
            "rate": update_state.learning_rate,
            "caution": update_state.backoff_factor,
            "stiffness": update_state.domain_damping_factor,
            "age": update_state.update_count,
        },
        "course": {
            "level": schedule_state.level,
            "level_start": schedule_state.level_start_step,
            "cooling_start": schedule_state.rate_decay_start_step,
            "settled": schedule_state.is_converged,
            "exact": schedule_state.is_eigenstate,
            "window": schedule_state.window_sums,
            "previous": schedule_state.previous_window,
        },
        "average": state.averaged_vector,
        "chains": state.chain_count,
        "averaged": state.averaged_count,
        "step": state.step,
        "samples": state.total_samples,
    }


def decode_optimizer_state(tree: Tree) -> OptimizerState:
    update_state, schedule_state = tree["memory"], tree["course"]
    return OptimizerState(
        current_iterate=_decode_iterate(tree["live"]),
        recent_backup=_decode_iterate(tree["recent_backup"]),
        rollback_target=_decode_iterate(tree["backup"]),
        update_state=UpdateState(
            direction=update_state["direction"],
            learning_rate=update_state["rate"],
            backoff_factor=update_state["caution"],
            domain_damping_factor=update_state["stiffness"],
            update_count=update_state["age"],
        ),
        schedule_state=ScheduleState(
            level=schedule_state["level"],
            level_start_step=schedule_state["level_start"],
            rate_decay_start_step=schedule_state["cooling_start"],
            is_converged=schedule_state["settled"],
            is_eigenstate=schedule_state["exact"],
            window_sums=schedule_state["window"],
            previous_window=schedule_state["previous"],
        ),
        averaged_vector=tree["average"],
        chain_count=tree["chains"],
        averaged_count=tree["averaged"],
        step=tree["step"],
        total_samples=tree["samples"],
    )


def _encode_iterate(iterate: Iterate) -> Tree:
    return {
        "vector": iterate.vector,
        "spins": iterate.spins,
        "energy": iterate.energy,
        "variance": iterate.variance,
        "acceptance": iterate.acceptance,
        "density_exponent": iterate.density_exponent,
    }


def _decode_iterate(tree: Tree) -> Iterate:
    return Iterate(
        vector=tree["vector"],
        spins=tree["spins"],
        energy=tree["energy"],
        variance=tree["variance"],
        acceptance=tree["acceptance"],
        density_exponent=tree.get("density_exponent", 1.0),  # absent from the first checkpoints of format 1
    )
