"""The setups that `fit` may try for one case on one backend."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from shardbench.backends.limits import why_unsupported
from shardbench.backends.mesh_limits import mesh_limit
from shardbench.backends.registry import BACKENDS
from shardbench.commands.export import trainer_settings
from shardbench.commands.fit.candidate import CHECKPOINTING, Candidate
from shardbench.documents import flatten, merge
from shardbench.interop.deepspeed_tuning import ZERO
from shardbench.interop.trainer_export import trainer_is_likely_to_fail
from shardbench.planning.draft import Draft
from shardbench.planning.layers import Origin, SettingsLayer
from shardbench.planning.resolve import resolve
from shardbench.schema.job import Job, ModelFacts
from shardbench.schema.keys import Affects
from shardbench.schema.mesh import group_sizes
from shardbench.schema.modes import Mode
from shardbench.schema.scenario import scenario_keys

MAX_BATCH = 4096
SEARCHED_KEYS = ("stage", "offload", "activation_checkpointing")
# Each lever of a candidate, with its key and the value that pulls it.
LEVERS = {
    "chunked_loss": ("loss", "chunked"),
    "liger": ("kernels", "liger"),
    "activation_offload": ("activation_offload", True),
    "expandable": ("allocator", "expandable"),
    "no_sync": ("accumulation", "no_sync"),
    "shards_within_node": ("shard_group", "node"),
}
# The keys with which several ranks share a batch. Each size of one is a space of its own.
SPLIT_KEYS = ("context_parallel", "tensor_parallel")
_SEARCHED_OFFLOADS = ("none", "optimizer", "all")


def without_file_tuning(draft: Draft, backend: str) -> Draft:
    """A config file is a setup to start from. Its maths stays, and the way that it runs is searched afresh."""
    assert draft.imported
    kept_keys = {*scenario_keys(Affects.WORK | Affects.MODEL), "ranks_per_node", "optimizer_kernel"}
    # A recipe also chooses how the model itself computes, whatever the backend.
    kept_keys |= {"attention", "loss", "kernels", "liger_parts", "activation_offload", "allocator"}
    # Its ranks share batches as it says, because that decides the global batch.
    kept_keys |= {*SPLIT_KEYS, "ring_exchange", "compile"}
    layers = []
    for layer in draft.layers:
        if layer.origin in (Origin.LIBRARY, Origin.CONFIG_FILE):
            settings = {key: value for key, value in layer.settings.items() if key in kept_keys}
            raw_keys = layer.settings.get("deepspeed", {})
            settings["deepspeed"] = {key: value for key, value in raw_keys.items() if key != ZERO}
            if not BACKENDS[backend].uses_deepspeed_config:
                settings.pop("optimizer_kernel", None)
            layer = SettingsLayer(layer.origin, settings)
        layers.append(layer)
    return Draft(
        backend, backend, tuple(layers), imported=replace(draft.imported, warnings=draft.imported.job_warnings)
    )


@dataclass(frozen=True, eq=False)
class Space:
    draft: Draft
    facts: ModelFacts
    ranks: int

    @cached_property
    def job(self) -> Job:
        """The case as it was given, before any search."""
        return resolve(self.draft, self.facts, "predicted", self.ranks)

    @property
    def rows(self) -> int:
        """How many rows a step has on all ranks together."""
        return self.job.global_rows

    def on_ranks(self, ranks: int, **split: int) -> "Space":
        """The same rows on another number of ranks, or one row on each if there are more ranks than rows."""
        per_rank = max(1, self.rows * math.prod(split.values(), start=self.job.mesh.ranks_per_batch) // ranks)
        batch_size = math.gcd(per_rank, MAX_BATCH)
        layout = {"ranks": ranks, "batch_size": batch_size, "grad_accum": per_rank // batch_size}
        return Space(self.draft.with_layer(Origin.SEARCH, layout | split), self.facts, ranks)

    @cached_property
    def open_splits(self) -> list[str]:
        """The split keys that the backend has and the user left open. A mesh that they chose is kept whole."""
        if self.job.mesh.ranks_per_batch > 1:
            return []
        backend = BACKENDS[self.draft.backend]
        abilities = (backend.context_parallelism, backend.tensor_parallelism)
        return [key for key, able in zip(SPLIT_KEYS, abilities, strict=True) if able and not self.draft.origin(key)]

    def has_searched_split(self, key: str) -> bool:
        """Whether ranks share batches in that way by the search's choice, and not the user's."""
        return self.draft.origin(key) is Origin.SEARCH and getattr(self.job, key) > 1

    def splits(self, ranks: int) -> list["Space"]:
        """The same rows on that many ranks, with each size of each open split that the model allows."""
        found = []
        for key, size in itertools.product(self.open_splits, group_sizes(ranks)):
            rows, left_over = divmod(self.rows * size, ranks)
            if left_over or rows > MAX_BATCH:
                continue
            space = self.on_ranks(ranks, **{key: size})
            # Every layer waits for tensor parallelism's sums, so it never pays between nodes.
            is_within_node = space.job.tensor_parallel <= space.job.node_size
            if is_within_node and not mesh_limit(space.job, BACKENDS[self.draft.backend]):
                found.append(space)
        return found

    @cached_property
    def launch_settings(self) -> dict[str, Any]:
        """The exported command starts a Trainer, so that is what must fit, unless the user chose a driver."""
        plain = {"checkpoint": "none"}
        if self.draft.origin("driver") or BACKENDS[self.draft.backend].distributed_type is None:
            return plain
        if trainer_is_likely_to_fail(self.job):
            return plain
        settings = {key: value for key, value in trainer_settings(self.job).items() if not self.draft.origin(key)}
        limit_in_a_plain_loop = why_unsupported(self.job.model_copy(update=plain))
        limit_under_trainer = why_unsupported(self.job.model_copy(update=settings | plain))
        return plain if limit_under_trainer and not limit_in_a_plain_loop else settings | plain

    @cached_property
    def needs_plain_loop(self) -> bool:
        """Whether it is searched without Trainer although the user chose no driver."""
        return not self.draft.origin("driver") and "driver" not in self.launch_settings

    def settings(self, candidate: Candidate) -> dict[str, Any]:
        """The scenario keys that the search chose."""
        chosen: dict[str, Any] = {"stage": candidate.stage} if BACKENDS[self.draft.backend].stages else {}
        chosen |= {
            "offload": candidate.offload,
            "activation_checkpointing": candidate.checkpointing,
            "batch_size": candidate.batch_size,
            "grad_accum": candidate.grad_accum,
        }
        chosen |= dict(setting for lever, setting in LEVERS.items() if getattr(candidate, lever))
        chosen |= {key: getattr(self.job, key) for key in SPLIT_KEYS if getattr(self.job, key) > 1}
        if candidate.small_buckets:
            chosen["deepspeed"] = {ZERO: self._small_buckets(candidate.stage)}
        return chosen

    def _small_buckets(self, stage: int) -> dict[str, int]:
        sizes = {"reduce_bucket_size": max(1, self.facts.hidden_size**2 // 4)}
        if stage == 3:
            sizes["stage3_max_live_parameters"] = self.facts.block_parameters // 2
        given = flatten(self.job.deepspeed)
        return {key: size for key, size in sizes.items() if f"{ZERO}.{key}" not in given}

    def draft_for(self, candidate: Candidate, **changes: Any) -> Draft:
        return self.draft.with_layer(Origin.SEARCH, merge(self.launch_settings, self.settings(candidate) | changes))

    def job_for(self, candidate: Candidate, mode: Mode = "predicted", **changes: Any) -> Job:
        return resolve(self.draft_for(candidate, **changes), self.facts, mode, changes.get("ranks", self.ranks))

    def fixed_keys(self) -> list[str]:
        return [key for key in SEARCHED_KEYS if self.draft.is_fixed_for_fit(key)]

    def is_supported(self, candidate: Candidate) -> bool:
        job = self.job_for(candidate)
        # Raw DeepSpeed keys can overrule the search, and the job then is another candidate's.
        is_overruled = job.offload != candidate.offload or (
            BACKENDS[job.backend].stages and job.stage != candidate.stage
        )
        if candidate.no_sync and self.job_for(candidate._replace(no_sync=False)).accumulation == "no_sync":
            return False
        return not (is_overruled or why_unsupported(job))

    @cached_property
    def open_levers(self) -> list[str]:
        """Those whose keys neither the user nor their file has set."""
        job = self.job
        levers = []
        for lever, (key, pulled) in LEVERS.items():
            is_chosen = self.draft.origin(key) not in (None, Origin.LIBRARY)
            if not is_chosen and (key == "accumulation" or getattr(job, key) != pulled):
                levers.append(lever)
        has_logits = job.facts.task in ("causal-lm", "image-text", "dpo") and job.kernels != "liger"
        applies = {
            "chunked_loss": has_logits,
            "liger": has_logits and job.loss == "standard" and find_spec("liger_kernel") is not None,
            "shards_within_node": job.nodes > 1 and job.ranks % job.node_size == 0,
        }
        return [lever for lever in levers if applies.get(lever, True)]

    def _with_levers(self, plain: Candidate) -> list[Candidate]:
        """The candidate with each combination of the levers that could help it."""
        is_smallest_batch = plain.batch_size == 1
        is_on_gpu = plain.offload == "none" and self.ranks > 1
        could_help = {
            "chunked_loss": True,
            "liger": True,
            "activation_offload": is_smallest_batch and plain.checkpointing is True,
            "no_sync": is_on_gpu and plain.grad_accum > 1 and plain.stage > 1,
            "shards_within_node": is_on_gpu and plain.stage > 1,
        }
        levers = [lever for lever in self.open_levers if could_help.get(lever)]
        is_tunable = BACKENDS[self.draft.backend].uses_deepspeed_config and self.job.tuning == "matched"
        if is_tunable and plain.stage > 0 and self._small_buckets(plain.stage):
            levers.append("small_buckets")
        found = []
        for pulled in itertools.product((False, True), repeat=len(levers)):
            candidate = plain._replace(**dict(zip(levers, pulled, strict=True)))  # type: ignore[arg-type]
            if not (candidate.liger and candidate.chunked_loss):
                found.append(candidate)
        return found

    @cached_property
    def candidates(self) -> list[Candidate]:
        """Every candidate that keeps the rows of a step. Some may be unsupported, and none is expandable yet."""
        job = self.job
        backend = BACKENDS[self.draft.backend]
        axes: dict[str, tuple[Any, ...]] = {
            "stage": backend.stages or (0,),
            "offload": tuple(offload for offload in _SEARCHED_OFFLOADS if offload in ("none", *backend.offloads)),
            "activation_checkpointing": CHECKPOINTING,
        }
        for key in self.fixed_keys():
            if key != "stage" or backend.stages:
                axes[key] = (getattr(job, key),)
        rows = job.batch_size * job.grad_accum
        sizes = [size for size in range(1, min(rows, MAX_BATCH) + 1) if rows % size == 0 and rows // size <= MAX_BATCH]
        if self.has_searched_split("context_parallel"):
            # With whole rows, each rank would have as many tokens, and none of the exchanges.
            sizes = [size for size in sizes if size % job.context_parallel]
        found = []
        for (stage, offload, checkpointing), size in itertools.product(itertools.product(*axes.values()), sizes):
            found += self._with_levers(Candidate(stage, offload, checkpointing, size, rows // size))
        return found
