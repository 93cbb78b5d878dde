"""The [sampling], [optimize] and [scan] tables. None selects an automatic value at run time."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ngvmc_cli.spec.base import SpecTable

SampleCount = Annotated[int, Field(ge=2, le=10**9)]
StepCount = Annotated[int, Field(ge=0, le=10**7)]
LearningRate = Annotated[float, Field(gt=0)]
Regularization = Annotated[float, Field(ge=0)]


class ScanSpec(SpecTable):
    momenta: tuple[str, ...] = ()


class SamplingSpec(SpecTable):
    samples: SampleCount | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 1
    chains: Annotated[int, Field(ge=2, le=100_000)] | None = None
    sweeps: Annotated[int, Field(ge=1, le=1000)] = 1
    replicas: Annotated[int, Field(ge=1, le=64)] = 1
    precision: Literal["mixed", "double"] = "mixed"


class StageSpec(SpecTable):
    """A sequence of steps with its own settings. Omitted keys are inherited from [optimize] and [sampling]."""

    steps: Annotated[int, Field(ge=1, le=10**7)]
    samples: SampleCount | None = None
    learning_rate: LearningRate | None = None
    regularization: Regularization | None = None
    frozen: tuple[str, ...] = ()


class OptimizeSpec(SpecTable):
    steps: StepCount | None = None
    method: Literal["sr", "plain_sr", "momentum"] = "sr"
    learning_rate: LearningRate | None = None
    regularization: Regularization | None = None
    momentum: Annotated[float, Field(ge=0, lt=1)] | None = None
    solver: Literal["auto", "parameter_space", "sample_space", "conjugate_gradient"] = "auto"
    full_sum: bool = False
    lanczos: Annotated[int, Field(ge=0, le=1)] = 0
    stage: tuple[StageSpec, ...] = ()

    @model_validator(mode="after")
    def _validate_lanczos(self) -> Self:
        if self.lanczos and self.full_sum:
            raise ValueError("lanczos = 1 needs samples, and cannot be combined with full_sum")
        if self.lanczos and self.solver not in ("auto", "parameter_space"):
            raise ValueError(f'lanczos = 1 solves in parameter space; remove solver = "{self.solver}"')
        return self
