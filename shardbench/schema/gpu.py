"""The description of one kind of GPU. hardware/gpus.py has the catalogue."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from shardbench.schema.values import Count, Frozen, Number
from shardbench.units import parse_memory_size


def _as_capability(value: Any) -> Any:
    """People write a compute capability as 8.9, which YAML reads as a float."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return value
    major, _, minor = str(value).strip().partition(".")
    return major, minor or 0


Rate = Annotated[float, Field(gt=0), Number]


class Gpu(Frozen):
    name: str
    # The total that CUDA reports, which is less than the size on the card's label.
    memory: Annotated[int, BeforeValidator(parse_memory_size)]
    capability: Annotated[
        tuple[Annotated[int, Field(ge=5, le=20)], Annotated[int, Field(ge=0, le=9)]], BeforeValidator(_as_capability)
    ]
    multiprocessors: Count = 108
    # Dense 16-bit matrix throughput, which MFU is measured against.
    tflops: Rate | None = None
    # Both are in GB/s. The link's rate is to other GPUs, in one direction.
    memory_bandwidth: Rate | None = None
    link_bandwidth: Rate | None = None
    link: str | None = None

    @property
    def has_bf16(self) -> bool:
        return self.capability >= (8, 0)


class VisibleGpu(Gpu):
    """A GPU of this machine, as CUDA describes it."""

    uuid: str
