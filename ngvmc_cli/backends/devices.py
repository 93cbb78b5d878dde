"""The choice of the evaluator for projected states, and what each device covers."""

from ngvmc_cli.backends.cpu.image_evaluator import CpuImageEvaluator
from ngvmc_cli.backends.projected_state import EvaluatorFactory
from ngvmc_cli.errors import InputError
from ngvmc_cli.states.ansatz import Ansatz

SPEEDUPS = {"cpu": 1, "cuda": 200}  # roughly, over one core; they size batches and default sample counts
_MAX_CUDA_SITES = 256  # a thread keeps N / 2 numbers in registers


def require_device_support(ansatz: Ansatz, device: str) -> None:
    """Raises InputError if `device` does not cover the state. The device need not be present."""
    if device == "cpu":
        return
    if not ansatz.pair_product or ansatz.pair_product.is_pfaffian:
        raise InputError(
            "--device cuda: covers [pair_product] determinants, which need total_sz = 0 and a mean field without an "
            "in-plane field; use --device cpu for this state"
        )
    if ansatz.site_count > _MAX_CUDA_SITES:
        raise InputError(
            f"--device cuda: covers at most {_MAX_CUDA_SITES} sites, not {ansatz.site_count}; use --device cpu"
        )


def select_evaluator(ansatz: Ansatz, device: str) -> EvaluatorFactory:
    """Raises InputError if the device is absent or does not cover the state."""
    if device == "cpu":
        return CpuImageEvaluator
    require_device_support(ansatz, device)
    try:
        from ngvmc_cli.backends.cuda.image_evaluator import CudaImageEvaluator, require_gpu
    except ImportError as error:
        raise InputError(f'--device cuda: cannot import {error.name}; install it with pip install ".[cuda]"') from None
    require_gpu()
    return CudaImageEvaluator
