"""One setup that `fit` may try. None of its keys changes the training maths."""

from typing import Literal, NamedTuple

# From the least frugal to the most.
CHECKPOINTING: tuple[bool | Literal["selective"], ...] = (False, "selective", True)


class Candidate(NamedTuple):
    """The fields that have defaults are levers that the search pulls. False leaves a key as the scenario has it."""

    stage: int
    offload: str
    checkpointing: bool | Literal["selective"]
    batch_size: int
    grad_accum: int
    small_buckets: bool = False
    chunked_loss: bool = False
    liger: bool = False
    activation_offload: bool = False
    expandable: bool = False
    # These two spend memory to save communication.
    no_sync: bool = False
    shards_within_node: bool = False

    def levers(self) -> set[str]:
        """What it needs that a model or a backend may turn out to lack."""
        pulled = {name for name in self._field_defaults if getattr(self, name)}
        return pulled | {"selective"} if self.checkpointing == "selective" else pulled

    def without_levers(self) -> "Candidate":
        return Candidate(self.stage, self.offload, self.checkpointing is True, self.batch_size, self.grad_accum)

    def needs_all_that_is_needed_by(self, other: "Candidate") -> bool:
        """Of a backend's stages, offloads and checkpointing."""
        has_offload = other.offload in ("none", self.offload)
        return self.stage == other.stage and has_offload and bool(self.checkpointing) >= bool(other.checkpointing)

    def is_slowed_to_fit(self) -> bool:
        return self.offload != "none" or bool(self.checkpointing) or self.activation_offload

    def uses_no_more_of_the_host_than(self, other: "Candidate") -> bool:
        """Offloaded activations depend on too much else to be compared."""
        is_alike = (self.offload, self.stage, self.grad_accum > 1) == (other.offload, other.stage, other.grad_accum > 1)
        return is_alike and not self.activation_offload

    def has_no_more_overhead_than(self, other: "Candidate") -> bool:
        """In what a rough estimate of the time misses, which includes how much Liger gains."""
        # Stage 2 reduces more often than stage 1 only if it accumulates.
        stage = 1 if (self.stage, self.grad_accum) == (2, 1) else self.stage
        is_no_worse = stage <= other.stage and self.batch_size >= other.batch_size and self.liger >= other.liger
        return self.offload == other.offload and is_no_worse

    def is_no_slower_than(self, other: "Candidate") -> bool:
        """The other only saves more memory, by means that never save time."""
        is_alike = (self.stage, self.offload, self.liger) == (other.stage, other.offload, other.liger)
        return is_alike and all(ours <= theirs for ours, theirs in zip(self._savings(), other._savings(), strict=True))

    def keeps_no_more_of_a_row_than(self, other: "Candidate") -> bool:
        return (
            CHECKPOINTING.index(self.checkpointing) >= CHECKPOINTING.index(other.checkpointing)
            and self.liger >= other.liger
            and self.activation_offload >= other.activation_offload
        )

    def _savings(self) -> tuple[int, ...]:
        return (
            self.stage,
            CHECKPOINTING.index(self.checkpointing),
            -self.batch_size,
            self.small_buckets,
            # Liger's loss is chunked too.
            self.chunked_loss or self.liger,
            self.liger,
            self.activation_offload,
            not self.no_sync,
            not self.shards_within_node,
        )

    def saves_at_least_as_much_as(self, other: "Candidate") -> bool:
        """In allocated memory, which the choice of allocator does not change."""
        # Accumulating keeps gradients alive through forward, so it is not comparable with not accumulating.
        is_comparable = (self.grad_accum > 1, self.offload) == (other.grad_accum > 1, other.offload)
        return is_comparable and all(
            ours >= theirs for ours, theirs in zip(self._savings(), other._savings(), strict=True)
        )
