"""The proof that a comparison is fair: each case did what was asked, and cases that should agree do."""

import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from shardbench.analysis import metrics
from shardbench.backends.registry import BACKENDS, describe_backend
from shardbench.documents import flatten
from shardbench.schema.job import Job
from shardbench.schema.keys import Affects
from shardbench.schema.modes import describe_mode
from shardbench.schema.record import Case, Launch, Rank
from shardbench.schema.scenario import scenario_keys


class Tolerance(NamedTuple):
    loss: float  # relative to the first loss
    progress: float  # further room, relative to how far the loss has moved
    norm: float  # relative


# docs/method.md has the calibration.
FP32 = Tolerance(loss=1e-5, progress=2e-3, norm=2e-3)
SAME_ROUNDING = Tolerance(loss=5e-4, progress=0.05, norm=0.02)
OTHER_ROUNDING = Tolerance(loss=5e-3, progress=0.2, norm=0.08)
# Rounding errors grow chaotically once the loss has collapsed on a repeated batch, so later steps prove nothing.
COMPARED_STEPS = 5
# Raw DeepSpeed keys that change the maths in ways that no scenario key describes.
_DEEPSPEED_MATHS = ("quantized", "torch_autocast", "communication_data_type", "prescale", "predivide", "buffer_dtype")


def _expected(job: Job) -> dict[str, Any]:
    expected: dict[str, Any] = {
        "compute_dtype": job.compute_dtype,
        "master_dtype": job.master_dtype,
        "optimizer_state_dtype": job.master_dtype,
        "micro_batches": job.grad_accum,
        "recomputation": job.activation_checkpointing,
        "offload": job.offload,
        "backend": job.backend,
        "quantize": job.quantize,
        "optimizer": {"adamw": "AdamW", "adafactor": "Adafactor", "sgd": "SGD"}[job.optimizer],
        "optimizer_kernel": job.optimizer_kernel,
    }
    if job.optimizer_kernel == "deepspeed":
        del expected["optimizer"]
    if job.attention:
        expected["attention"] = job.attention
    if job.dropout == 0:
        # Any other rate is set wherever the model has one, and some models have none.
        expected["dropout"] = job.dropout
    # On one rank nothing is sharded, and FSDP1 says so.
    if job.ranks > 1 and BACKENDS[job.backend].stages:
        expected |= {"stage": job.stage} | ({"replicas": job.replicas} if job.stage else {})
    if job.mode_info.has_gpu_memory:
        expected["optimizer_device"] = "cuda" if job.offload == "none" else "cpu"
    if "scheduler" not in job.deepspeed:
        expected["learning_rate"] = job.learning_rate
    # Raw DeepSpeed keys can ask for these apart from the scenario keys.
    raw = flatten(job.deepspeed)
    for prefix, key in (
        ("optimizer.", "optimizer_kernel"),
        ("optimizer.", "optimizer"),
        ("bf16.bf16_", "optimizer_state_dtype"),
        ("torch_autocast.", "compute_dtype"),
        ("zero_optimization.offload_optimizer.ratio", "optimizer_device"),
        ("zero_optimization.offload_optimizer.device", "optimizer_device"),
    ):
        if any(name.startswith(prefix) for name in raw):
            expected.pop(key, None)
    return expected


def _rank_fault(job: Job, rank: Rank) -> str | None:
    if rank.update and rank.update.weights_changed is False:
        return "The weights did not change in the optimizer's step."
    for key, wanted in _expected(job).items():
        if (found := rank.effective.get(key)) is not None and found != wanted:
            return f"The live model has {key}={found}, where {wanted} was asked for."
    return None


def own_fault(job: Job, launch: Launch) -> str | None:
    """Why a finished launch did not do what its job asked, if it did not."""
    stepped = [rank.update.elements if rank.update else 0 for rank in launch.ranks]
    if not any(stepped):
        return "No gradient reached the optimizer, so nothing was trained."
    if fault := next(filter(None, (_rank_fault(job, rank) for rank in launch.ranks)), None):
        return fault
    is_sharded = job.ranks > job.replicas and job.stage > 0 and BACKENDS[job.backend].stages
    if is_sharded and min(stepped) >= job.facts.trainable_parameters:
        return "Every rank updates the whole model, so nothing is sharded."
    if any(rank.checkpoint and not rank.checkpoint.verified for rank in launch.ranks):
        return "The weights that were loaded from the checkpoint are not the ones that were saved."
    if job.mode_info.runs_every_rank:
        losses = metrics.losses(launch)
        if None in losses or metrics.gradient_norm(launch) is None:
            return "The loss or the gradient is not finite; try a lower learning_rate."
        if len(set(losses)) == 1 and launch.ranks[0].update and launch.ranks[0].update.weights_changed:
            return "The loss never moved, so the updates do not reach the model; try a higher learning_rate."
    return None


def _signature(case: Case, affects: Affects) -> str:
    settings = case.settings | {"ranks": case.ranks}
    return json.dumps([settings.get(key) for key in scenario_keys(affects)], sort_keys=True)


def _rounds_buffers(case: Case) -> bool:
    """Left to their defaults or to accelerate, the FSDPs round buffers or inputs to 16 bits."""
    uses_defaults = case.job.tuning == "library" or case.settings.get("driver", "native") != "native"
    return case.job.precision != "fp32" and uses_defaults and describe_backend(case.backend).rounds_buffers_by_default


def _same_forward(first: Case, second: Case) -> bool:
    facts = [metrics.effective(case) for case in (first, second)]
    raw = " ".join(key for case in (first, second) for key in flatten(case.settings.get("deepspeed") or {}))
    if any(fragment in raw for fragment in _DEEPSPEED_MATHS):
        return False
    # Another attention kernel, or on a GPU another dtype, draws other dropout masks.
    kernels = ("attention", "autocast") if describe_mode(first.mode).uses_gpu else ("attention",)
    if facts[0].get("dropout") and any(facts[0].get(key) != facts[1].get(key) for key in kernels):
        return False
    # Rounded rotary tables change a trained model's loss by more than any tolerance that could catch a fault.
    if first.settings.get("weights") != "random" and (_rounds_buffers(first) or _rounds_buffers(second)):
        return False
    return _signature(first, Affects.FORWARD) == _signature(second, Affects.FORWARD)


def _same_update(first: Case, second: Case) -> bool:
    has_own = any({"optimizer", "scheduler"} & set(case.settings.get("deepspeed") or ()) for case in (first, second))
    if any(metrics.effective(case).get("optimizer_maths_changed") for case in (first, second)):
        return False
    return not has_own and _signature(first, Affects.UPDATE) == _signature(second, Affects.UPDATE)


def _norms(launch: Launch) -> tuple[float | None, float | None]:
    """The first gradient's norm as applied, and before any clipping."""
    applied, update = metrics.gradient_norm(launch), launch.ranks[0].update
    return applied, (update and update.norm_before_clipping) or None


def _tolerance(first: Case, second: Case) -> Tolerance:
    if first.job.precision == "fp32":
        return FP32
    facts = [metrics.effective(case) for case in (first, second)]
    same_kernels = all(facts[0].get(key) == facts[1].get(key) for key in ("autocast", "attention"))
    same_kernels = same_kernels and not (_rounds_buffers(first) or _rounds_buffers(second))
    # ZeRO-3 rounds once more where it adds a bias, which shows only when biases are not zero.
    is_custom = isinstance(model := first.settings.get("model"), str) and ":" in model
    zero_biases = first.settings.get("weights") == "random" and not is_custom
    return SAME_ROUNDING if same_kernels and zero_biases else OTHER_ROUNDING


def _difference(first: Case, second: Case, one: Launch, other: Launch) -> str | None:
    tolerance, same_update = _tolerance(first, second), _same_update(first, second)
    same_clip = first.settings.get("grad_clip") == second.settings.get("grad_clip")
    ours, theirs = ([loss or 0.0 for loss in metrics.losses(launch)] for launch in (one, other))
    moved = 0.0
    for step, (loss, peer) in enumerate(list(zip(ours, theirs, strict=False))[: COMPARED_STEPS if same_update else 1]):
        moved = max(moved, abs(loss - ours[0]), abs(peer - theirs[0]))
        if abs(loss - peer) > tolerance.loss * max(1.0, abs(ours[0]), abs(theirs[0])) + tolerance.progress * moved:
            return f"loss at step {step + 1} is {loss:.5f} against {peer:.5f}"
    for norm, peer_norm in zip(_norms(one), _norms(other), strict=True) if same_clip else ():
        if norm is not None and peer_norm is not None and abs(norm - peer_norm) > tolerance.norm * max(norm, peer_norm):
            return f"first gradient norm is {norm:.5g} against {peer_norm:.5g}"
    return None


def peers(cases: Sequence[Case]) -> dict[str, list[Case]]:
    """For each finished case, the others that should do the same maths."""
    checked = [case for case in cases if case.status == "ok" and describe_mode(case.mode).runs_every_rank]
    found: dict[str, list[Case]] = {case.name: [] for case in checked}
    for first, second in itertools.combinations(checked, 2):
        if _same_forward(first, second):
            found[first.name].append(second)
            found[second.name].append(first)
    return found


def disagreements(cases: Sequence[Case]) -> dict[str, str]:
    """The cases whose maths is off, with the reason. A majority is believed; without one, no side is."""
    by_name, groups = {case.name: case for case in cases}, peers(cases)
    conflicts: dict[str, dict[str, str]] = {name: {} for name in groups}
    for name, group in groups.items():
        for peer in group:
            pairs = itertools.product(metrics.completed(by_name[name]), metrics.completed(peer))
            if difference := next(filter(None, (_difference(by_name[name], peer, *pair) for pair in pairs)), None):
                conflicts[name][peer.name] = difference
    faults = {}
    while worst := max((len(found) for found in conflicts.values()), default=0):
        outliers = [name for name, found in conflicts.items() if len(found) == worst]
        for name in outliers:
            other, difference = next(iter(conflicts.pop(name).items()))
            faults[name] = f"Its {difference} for {other}, which should do the same maths."
        conflicts = {
            name: {peer: text for peer, text in found.items() if peer not in outliers}
            for name, found in conflicts.items()
        }
    return faults
