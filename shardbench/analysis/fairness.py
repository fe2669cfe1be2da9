"""The proof that a comparison is fair: each case did what was asked, and cases that should agree do."""

import itertools
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from shardbench.analysis import metrics, read_back
from shardbench.analysis.work import split_of, work_of
from shardbench.backends.registry import BACKENDS, describe_backend
from shardbench.documents import flatten
from shardbench.schema.job import Job
from shardbench.schema.keys import Affects
from shardbench.schema.modes import describe_mode
from shardbench.schema.optimizers import OPTIMIZERS
from shardbench.schema.record import Case, Launch
from shardbench.schema.values import is_function_reference


class Tolerance(NamedTuple):
    # Two losses may differ by this share of the first loss,
    loss: float
    # and further by this share of how far the loss has moved since the first step.
    progress: float
    # Two gradient norms may differ by this share of the larger one.
    norm: float


# docs/method.md says how these were calibrated.
FP32 = Tolerance(loss=1e-5, progress=2e-3, norm=2e-3)
SAME_ROUNDING = Tolerance(loss=5e-4, progress=0.05, norm=0.02)
OTHER_ROUNDING = Tolerance(loss=5e-3, progress=0.2, norm=0.08)
# Most heads other than a causal model's give their loss in 16 bits. Neighbouring values then differ by this share.
_LOSS_RESOLUTION = {"bfloat16": 2**-7, "float16": 2**-10}
# Rounding errors grow chaotically once the loss has collapsed on a repeated batch, so later steps prove nothing.
COMPARED_STEPS = 5
# Raw DeepSpeed keys with these words in their names change the maths in ways that no scenario key describes.
_DEEPSPEED_MATHS = ("quantized", "torch_autocast", "prescale", "predivide", "buffer_dtype")


class Quantity(NamedTuple):
    """One quantity over the launches of a case. GPU kernels are not deterministic, so launches can differ."""

    value: float
    spread: float


def why_invalid(job: Job, launch: Launch) -> str | None:
    """Why a finished launch did not do what its job asked, if it did not."""
    updated = [rank.update.elements if rank.update else 0 for rank in launch.ranks]
    if not any(updated):
        hint = " Look for a zero_grad() between backward() and step()." if job.script else ""
        return f"No gradient reached the optimizer, so nothing was trained.{hint}"
    if job.script:
        # Nothing was asked of it: its job is what was read back.
        return None
    for rank in launch.ranks:
        if rank.update and rank.update.weights_changed is False:
            return "The weights did not change in the optimizer's step."
        if mismatch := read_back.mismatch(job, rank):
            return mismatch
        for number, step in enumerate(rank.steps, 1):
            if step.timed and step.compile_seconds:
                return (
                    f"torch.compile compiled again in step {number}, which is timed, so the step time would include "
                    "compiling. Try more warmup; TORCH_LOGS=recompiles shows the cause."
                )
    is_sharded = job.ranks > job.replicas and job.stage > 0 and BACKENDS[job.backend].stages
    if is_sharded and min(updated) >= job.facts.trainable_parameters:
        return "Every rank updates the whole model, so nothing is sharded."
    if any(rank.checkpoint and not rank.checkpoint.verified for rank in launch.ranks):
        return "The weights that were loaded from the checkpoint are not the ones that were saved."
    if job.mode_info.runs_every_rank:
        losses = metrics.losses(launch)
        if None in losses or metrics.gradient_norm(launch) is None:
            return "The loss or the gradient is not finite; try a lower learning_rate."
        is_coarse = launch.ranks[0].effective.get("loss_dtype") in _LOSS_RESOLUTION
        if (
            len(set(losses)) == 1
            and not is_coarse
            and launch.ranks[0].update
            and launch.ranks[0].update.weights_changed
        ):
            return "The loss never moved, so the updates do not reach the model; try a higher learning_rate."
    return None


# Which cases should agree, and how closely.


def _same_keys(first: Case, second: Case, affects: Affects) -> bool:
    """The number of ranks matters only through the global batch and its split, which are compared by themselves."""
    ours, theirs = ({**work_of(case, affects), "ranks": None} for case in (first, second))
    return ours == theirs


def _has_dropout(case: Case) -> bool:
    lora = case.settings.get("lora")
    return bool(metrics.read_back(case).get("dropout") or (isinstance(lora, dict) and lora.get("lora_dropout")))


def _micro_batches(case: Case) -> tuple[int, int]:
    return case.job.batch_size, case.job.grad_accum


def _is_split_harmless(first: Case, second: Case) -> bool:
    """Whether one global batch gives both cases the same loss, although they may deal it out in different ways."""
    if _has_dropout(first) or _has_dropout(second):
        # Each rank draws the masks for what it holds, and each library splits rows and layers in its own way.
        is_same_code = first.backend == second.backend or first.mesh.ranks_per_batch == 1
        return is_same_code and split_of(first) == split_of(second)
    if _micro_batches(first) == _micro_batches(second) and first.mesh.context == second.mesh.context:
        return True
    return all(case.job.facts.get("has_independent_rows") for case in (first, second))


def _same_read_back(first: Case, second: Case, *keys: str) -> bool:
    return all(metrics.read_back(first).get(key) == metrics.read_back(second).get(key) for key in keys)


def _rounds_buffers(case: Case) -> bool:
    """Left to their defaults or to accelerate, some backends round buffers or layers' inputs to 16 bits."""
    uses_defaults = case.job.tuning == "library" or case.settings.get("driver", "native") != "native"
    return case.job.precision != "fp32" and uses_defaults and describe_backend(case.backend).rounds_buffers_by_default


def _same_forward(first: Case, second: Case) -> bool:
    raw_keys = [*flatten(first.job.deepspeed), *flatten(second.job.deepspeed)]
    if any(word in key for word in _DEEPSPEED_MATHS for key in raw_keys):
        return False
    # Another attention kernel, or on a GPU another dtype, draws other dropout masks.
    kernels = ("attention", "autocast") if describe_mode(first.mode).uses_gpu else ("attention",)
    if metrics.read_back(first).get("dropout") and not _same_read_back(first, second, *kernels):
        return False
    # Rounded rotary tables change a trained model's loss by more than any tolerance that could catch a fault.
    if first.settings.get("weights") != "random" and (_rounds_buffers(first) or _rounds_buffers(second)):
        return False
    return _same_keys(first, second, Affects.FORWARD) and _is_split_harmless(first, second)


def _same_gradient(first: Case, second: Case) -> bool:
    # ZeRO hands Muon its orthogonalized update in place of the gradient.
    optimizers = [str(flatten(case.job.deepspeed).get("optimizer.type")).lower() for case in (first, second)]
    return "muon" not in optimizers and first.settings.get("grad_clip") == second.settings.get("grad_clip")


def _same_update(first: Case, second: Case) -> bool:
    for case in (first, second):
        has_own_recipe = "optimizer" in case.job.deepspeed or "scheduler" in case.job.deepspeed
        if has_own_recipe or metrics.read_back(case).get("optimizer_maths_changed"):
            return False
    return _same_keys(first, second, Affects.UPDATE)


def _is_all_fp32(case: Case) -> bool:
    found = metrics.read_back(case)
    return case.job.precision == "fp32" and not found.get("tf32") and found.get("reduce_dtype") in (None, "float32")


def _tolerance(first: Case, second: Case) -> Tolerance:
    if _is_all_fp32(first) and _is_all_fp32(second):
        optimizer = OPTIMIZERS.get(first.settings.get("optimizer", "adamw"))
        if optimizer and optimizer.rounds_updates:
            return FP32._replace(progress=SAME_ROUNDING.progress)
        return FP32
    same_kernels = _same_read_back(first, second, "autocast", "attention", "attention_kernel")
    same_kernels = same_kernels and len({case.settings.get("kernels", "torch") for case in (first, second)}) == 1
    # Sums are rounded in other places when rows or layers are split, and each library splits them in its own way.
    same_kernels = same_kernels and split_of(first) == split_of(second) and first.mesh.ranks_per_batch == 1
    rounds_buffers = _rounds_buffers(first) or _rounds_buffers(second)
    # ZeRO-3 rounds once more where it adds a bias. That shows unless the biases are zero, as transformers makes them.
    zero_biases = first.settings.get("weights") == "random" and not is_function_reference(first.job.model)
    return SAME_ROUNDING if same_kernels and zero_biases and not rounds_buffers else OTHER_ROUNDING


def peers(cases: Sequence[Case]) -> dict[str, list[Case]]:
    """For each finished case, the others that should do the same maths."""
    checked = [case for case in cases if case.status == "ok" and describe_mode(case.mode).runs_every_rank]
    # A script draws its own weights and batches, which may differ each time that it starts.
    checked = [case for case in checked if not case.settings.get("script")]
    found: dict[str, list[Case]] = {case.name: [] for case in checked}
    for first, second in itertools.combinations(checked, 2):
        if _same_forward(first, second):
            found[first.name].append(second)
            found[second.name].append(first)
    return found


# Whether they do agree.


def _observed(values: Sequence[float | None]) -> Quantity | None:
    known = [value for value in values if value is not None]
    return Quantity(median(known), max(known) - min(known)) if known else None


def _losses(case: Case) -> list[Quantity]:
    by_launch = [metrics.losses(launch)[:COMPARED_STEPS] for launch in metrics.completed(case)]
    return [loss for values in zip(*by_launch, strict=False) if (loss := _observed(values))]


def _norms(case: Case) -> tuple[Quantity | None, Quantity | None]:
    """The first gradient's norm as the optimizer received it, and before any clipping."""
    launches = metrics.completed(case)
    updates = [launch.ranks[0].update for launch in launches]
    return (
        _observed([metrics.gradient_norm(launch) for launch in launches]),
        _observed([update.norm_before_clipping or None for update in updates if update]),
    )


def _differ(ours: Quantity, theirs: Quantity, allowed: float) -> bool:
    return abs(ours.value - theirs.value) > allowed + ours.spread + theirs.spread


def _difference(first: Case, second: Case) -> str | None:
    tolerance = _tolerance(first, second)
    losses = list(zip(_losses(first), _losses(second), strict=False))
    if not _same_update(first, second):
        losses = losses[:1]
    resolution = max(_LOSS_RESOLUTION.get(metrics.read_back(case).get("loss_dtype", ""), 0) for case in (first, second))
    moved = 0.0
    for step, (ours, theirs) in enumerate(losses, 1):
        our_first, their_first = (loss.value for loss in losses[0])
        moved = max(moved, abs(ours.value - our_first), abs(theirs.value - their_first))
        allowed = tolerance.loss * max(1.0, abs(our_first), abs(their_first)) + tolerance.progress * moved
        allowed += resolution * max(abs(ours.value), abs(theirs.value))
        if _differ(ours, theirs, allowed):
            return f"loss at step {step} is {ours.value:.5f} against {theirs.value:.5f}"
    if _same_gradient(first, second):
        for norm, peer_norm in zip(_norms(first), _norms(second), strict=True):
            if norm and peer_norm and _differ(norm, peer_norm, tolerance.norm * max(norm.value, peer_norm.value)):
                return f"first gradient norm is {norm.value:.5g} against {peer_norm.value:.5g}"
    return None


def disagreements(cases: Sequence[Case]) -> dict[str, str]:
    """The cases whose maths is wrong, each with the reason.

    The case that disagrees with the most others is blamed and set aside, until the rest agree. Cases that tie are all
    blamed, because nothing shows which of them is right.
    """
    by_name = {case.name: case for case in cases}
    conflicts = {
        name: {peer.name: difference for peer in group if (difference := _difference(by_name[name], peer))}
        for name, group in peers(cases).items()
    }
    faults = {}
    while most := max(map(len, conflicts.values()), default=0):
        blamed = [name for name, found in conflicts.items() if len(found) == most]
        for name in blamed:
            other, difference = next(iter(conflicts.pop(name).items()))
            faults[name] = f"Its {difference} for {other}, which should do the same maths."
        for found in conflicts.values():
            for name in blamed:
                found.pop(name, None)
    return faults


def caveats(case: Case) -> list[str]:
    """What the checks found or could not check, although the case is valid."""
    found = metrics.read_back(case)
    notes = []
    if unchecked := [key for key in read_back.FROM_A_LAYER if key in found and found.get(key) is None]:
        notes.append(f"No linear or convolution layer was seen to run, so {' and '.join(unchecked)} went unchecked.")
    if found.get("recomputation") and not case.settings.get("activation_checkpointing"):
        notes.append(
            "The model turns activation checkpointing on by itself, so the figures include it although "
            "activation_checkpointing is not set."
        )
    if found.get("tf32") and case.job.precision == "fp32":
        notes.append("TF32 was on, so fp32 matrix products ran with a 10-bit mantissa, and faster than in full fp32.")
    norm, _ = _norms(case)
    if norm and norm.spread > _tolerance(case, case).norm * norm.value:
        notes.append(
            f"Its own launches differ by {norm.spread / norm.value:.1%} in the first gradient's norm, so a smaller "
            "difference from other cases would go unnoticed."
        )
    return notes
