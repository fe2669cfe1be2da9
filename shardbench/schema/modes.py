"""The four ways to run a case, each described by its properties so that other code need not test its name."""

from typing import Literal, NamedTuple

Mode = Literal["gpu", "emulated", "cpu", "predicted"]


class ModeInfo(NamedTuple):
    # Whether a real CUDA device is used.
    uses_gpu: bool
    # Whether every rank is a process. Otherwise one process stands for all of them, and losses mean nothing.
    runs_every_rank: bool
    # Whether tensors hold values and steps take time. Otherwise the backend runs on fake tensors.
    is_measured: bool
    default_repeats: int
    # The words that say what this mode's figures are.
    memory_label: str
    time_label: str
    # How a conclusion begins, and what it calls a rank.
    opening: str
    rank_noun: str

    @property
    def has_gpu_memory(self) -> bool:
        """Whether its memory figures are those of a GPU, real or predicted."""
        return self.uses_gpu or not self.is_measured


MODES: dict[str, ModeInfo] = {
    "gpu": ModeInfo(
        uses_gpu=True,
        runs_every_rank=True,
        is_measured=True,
        default_repeats=5,
        memory_label="CUDA memory allocated, measured",
        time_label="measured on GPU",
        opening="On",
        rank_noun="GPU",
    ),
    "emulated": ModeInfo(
        uses_gpu=True,
        runs_every_rank=False,
        is_measured=True,
        default_repeats=3,
        memory_label="CUDA memory allocated, measured on one emulated rank",
        time_label="emulated, without communication",
        opening="Emulating",
        rank_noun="GPU",
    ),
    "cpu": ModeInfo(
        uses_gpu=False,
        runs_every_rank=True,
        is_measured=True,
        default_repeats=3,
        memory_label="live tensor bytes on CPU, not GPU memory",
        time_label="measured on CPU",
        opening="On",
        rank_noun="CPU rank",
    ),
    "predicted": ModeInfo(
        uses_gpu=False,
        runs_every_rank=False,
        is_measured=False,
        default_repeats=1,
        memory_label="CUDA memory allocated, predicted and not measured",
        time_label="predicted",
        opening="Predicted for",
        rank_noun="GPU",
    ),
}


def describe_mode(name: str) -> ModeInfo:
    """A stored result may name a mode that this release lacks. Its figures are then shown under that bare name."""
    return MODES.get(name) or ModeInfo(False, False, True, 1, name, name, f"In mode {name}, on", "rank")
