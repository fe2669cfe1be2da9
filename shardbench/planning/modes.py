"""Choose the mode and the number of ranks, or say why the ones asked for cannot run here."""

from collections.abc import Sequence
from typing import get_args

import psutil

from shardbench.errors import UserError, suggest
from shardbench.hardware.host import usable_cores
from shardbench.planning.expansion import Draft
from shardbench.schema.job import ModelFacts
from shardbench.schema.modes import MODES, Mode
from shardbench.units import GIB, format_bytes, format_count, plural

# Rough sizes. They only choose between cpu and predicted, and never reach a result.
_FLOPS_PER_CORE = 50e9
_MAX_CPU_LAUNCH_SECONDS = 300
_PROCESS_BYTES = GIB // 2


def parse(name: str) -> Mode | None:
    """None stands for auto."""
    for mode in get_args(Mode):
        if mode == name.strip().lower():
            return mode
    if name.strip().lower() != "auto":
        raise UserError(f"There is no mode '{name}'. {suggest(name, ['auto', *MODES])}")
    return None


def ranks_for(draft: Draft, mode: Mode, gpus: int) -> int:
    if draft.backend == "device-map":
        return 1
    if draft.scenario.ranks:
        return draft.scenario.ranks
    return gpus if gpus >= 2 else 2 if mode == "cpu" else 8


def require(mode: Mode, drafts: Sequence[Draft], gpus: int) -> None:
    ranks = max(ranks_for(draft, mode, gpus) for draft in drafts)
    if mode in ("gpu", "emulated") and not gpus:
        raise UserError(f"Mode {mode} needs a GPU and none is visible. Try --mode predicted, or `shardbench doctor`.")
    if mode == "gpu" and ranks > gpus:
        raise UserError(
            f"Mode gpu needs one GPU for each of {ranks} ranks, and sees {gpus}. Try --ranks {gpus} or --mode emulated."
        )
    if mode == "cpu" and ranks * _PROCESS_BYTES // 4 > psutil.virtual_memory().total:
        raise UserError(f"This machine's memory cannot hold {ranks} processes. Try fewer --ranks or --mode predicted.")


def _too_large_for_cpu(draft: Draft, facts: ModelFacts) -> str | None:
    scenario, ranks = draft.scenario, ranks_for(draft, "cpu", 0)
    tokens = scenario.batch_size * scenario.seq_len
    # Unsharded Adam state, fp32 logits with their gradients, and each rank's interpreter.
    needed = ranks * (16 * facts.parameters + 16 * tokens * (facts.vocab_size or 0) + _PROCESS_BYTES)
    if needed > 0.7 * psutil.virtual_memory().available:
        return f"{plural(ranks, 'CPU rank')} could need {format_bytes(needed)} of memory"
    flops = 6 * facts.parameters * tokens * scenario.grad_accum * ranks * (scenario.warmup + scenario.steps)
    if flops / (usable_cores() * _FLOPS_PER_CORE) > _MAX_CPU_LAUNCH_SECONDS:
        return f"training {format_count(facts.parameters)} parameters on these cores would take too long"
    return None


def choose(drafts: Sequence[Draft], facts: Sequence[ModelFacts], gpus: int, has_limit: bool) -> tuple[Mode, str]:
    """One mode for the whole run, so that its cases can be compared, and the reason for it."""
    if (mapped := max(draft.scenario.mapped_gpus * (draft.backend == "device-map") for draft in drafts)) > gpus:
        return "predicted", f"the device map needs {plural(mapped, 'GPU')}, and {gpus or 'none'} can be seen"
    if gpus:
        ranks = max(ranks_for(draft, "gpu", gpus) for draft in drafts)
        return "gpu" if ranks <= gpus else "emulated", f"{plural(gpus, 'GPU')} visible for {plural(ranks, 'rank')}"
    if has_limit or any(draft.scenario.gpu_memory for draft in drafts):
        return "predicted", "no GPU is visible, and the run asks what fits on one"
    if any(draft.backend == "ds" and draft.scenario.precision == "fp16" for draft in drafts):
        return "predicted", "no GPU is visible, and DeepSpeed refuses fp16 on most CPUs"
    for draft, model in zip(drafts, facts, strict=True):
        if obstacle := _too_large_for_cpu(draft, model):
            return "predicted", f"no GPU is visible, and {obstacle}"
    return "cpu", "no GPU is visible, and the model is small enough to train here"
