import numpy as np
import pytest

from ngvmc_cli.analysis.magnetization_curve import compute_magnetization_steps
from tests.analysis.scan_points import compute_coverage, make_point


def compute_steps(total_sz, energies, rng=None, error=0.0, field=0.0):
    """`energies` are totals at zero field on 24 sites."""
    return compute_magnetization_steps(
        [
            make_point(
                {"model.total_sz": sz},
                rng,
                n_sites=24,
                magnetic_field_z=field,
                energy=((e - field * sz) / 24, error),
            )
            for sz, e in zip(total_sz, energies, strict=True)
        ]
    )


@pytest.mark.parametrize("seed", range(10))
def test_steps_match_the_minimum_over_sectors_at_every_field(seed):
    rng = np.random.default_rng(seed)
    total_sz = rng.permutation(13)[:9]
    energies = 0.1 * total_sz**2 + 0.3 * rng.normal(size=9)
    steps = compute_steps(total_sz, energies, field=rng.normal())
    for field in rng.uniform(-1, 4, 50):
        passed = [step for step in steps if step["field"]["mean"] < field]
        magnetization = passed[-1]["magnetization_after"] if passed else steps[0]["magnetization_before"]
        assert magnetization == total_sz[np.argmin(energies - field * total_sz)] / 12


def test_errors_cover_the_step_field_and_the_plateau_width():
    rng = np.random.default_rng(3)
    steps = [compute_steps([0, 2, 3], [0, 1, 3], rng, 1e-3)[0] for _ in range(500)]
    assert 0.63 < compute_coverage([step["field"].values() for step in steps], 0.5) < 0.73
    assert 0.63 < compute_coverage([step["plateau_width"].values() for step in steps], 1.5) < 0.73


def test_other_scans_have_no_steps():
    assert compute_magnetization_steps([make_point({"model.j2": j2}, n_sites=4) for j2 in (0, 1)]) == []
