"""Search some spaces on the same GPUs for the fastest setup that fits. A search proposes trials, and never runs one."""

import math
from collections.abc import Generator, Sequence
from typing import NamedTuple

from shardbench.analysis import metrics
from shardbench.backends.registry import BACKENDS
from shardbench.commands.fit import step_times
from shardbench.commands.fit.candidate import Candidate
from shardbench.commands.fit.estimates import Estimates
from shardbench.commands.fit.space import Space
from shardbench.hardware import capacity
from shardbench.schema.record import Case
from shardbench.units import GIB

# An allowance for what a rank's interpreter and CUDA libraries take on the host, which a prediction does not see.
HOST_BYTES_PER_RANK = 2 * GIB
ASSUMED_HOST_BYTES_PER_GPU = 32 * GIB
# Each lever, and a backend that Trainer cannot run, is more for the user to set up, so it has to gain this much.
_WORTHWHILE_GAIN = 1.03
# The estimate for a split is hopeful, and a trial takes seconds, so one is tried for speed only if it promises this.
_PROMISING_SPLIT = 1.1
# A search gives up after this many trials that were no better than its best.
_PATIENCE = 3
_FAR_FASTER = 1.25


class Trial(NamedTuple):
    space: Space
    candidate: Candidate

    def backend_handicap(self) -> float:
        return _WORTHWHILE_GAIN if self.space.needs_plain_loop else 1

    def handicap(self) -> float:
        changes = len(self.candidate.levers()) + (1 if self.space.job.mesh.ranks_per_batch > 1 else 0)
        return _WORTHWHILE_GAIN**changes * self.backend_handicap()

    def order_among_equals(self) -> tuple[int, ...]:
        """The more frugal is the likelier to fit, and the newer FSDP is usually the faster."""
        newness = BACKENDS[self.space.job.backend].fsdp_version or 0
        return -self.candidate.stage, self.candidate.grad_accum, -newness

    def room(self) -> int:
        return capacity.allocator_capacity(self.space.job_for(self.candidate))


class HostMemory(NamedTuple):
    # None stands for an assumed amount for each GPU.
    node_bytes: int | None = None
    # Whether the user gave it, so that loading the model is held to it too.
    is_given: bool = False

    def of_node(self, ranks_per_node: int) -> int:
        return self.node_bytes or ranks_per_node * ASSUMED_HOST_BYTES_PER_GPU


def has_no_verdict(case: Case) -> bool:
    """Whether a prediction failed, or had to guess, so that it says nothing about fitting."""
    return case.status != "oom_device" and (case.status != "ok" or metrics.fit(case) is None)


def _would_fail_again(failed: Candidate, case: Case, candidate: Candidate) -> bool:
    """What keeps a lever from working would do so again. Without a lever, a crash would stop every candidate."""
    if case.status == "unsupported" and not failed.levers():
        return candidate.needs_all_that_is_needed_by(failed)
    return failed.levers() <= candidate.levers()


def _peak(case: Case) -> int:
    return max(metrics.training_peak(case) or 0, metrics.setup_peak(case) or 0)


def _trials_in(spaces: Sequence[Space], runs_triton: bool) -> list[Trial]:
    trials = [Trial(space, candidate) for space in spaces for candidate in space.candidates]
    return [trial for trial in trials if runs_triton or not trial.candidate.liger]


class Search:
    """The predictions that were made in some spaces, and what they rule out."""

    def __init__(self, spaces: Sequence[Space], estimates: Estimates, host: HostMemory) -> None:
        self.spaces = spaces
        self.tried: dict[Trial, Case] = {}
        # The step time of each trial that has one.
        self.seconds: dict[Trial, float] = {}
        self._peaks: dict[Trial, int] = {}
        # How many trials it has proposed in all, and up to each one that was made.
        self._proposed = 0
        self._proposed_before: dict[Trial, int] = {}
        self._estimates = estimates
        self._host = host
        self._unsupported: set[Trial] = set()
        self._waiting_for_peers: set[Trial] = set()
        # Trials that overflowed only through fragmentation, each with expandable segments.
        self._second_chances: list[Trial] = []

    def _overfills_host(self, case: Case) -> bool:
        if not (case.settings["offload"] != "none" or case.settings["activation_offload"] or self._host.is_given):
            return False
        node_size = metrics.ranks_per_node(case)
        return (metrics.host_peak(case) or 0) + node_size * HOST_BYTES_PER_RANK > self._host.of_node(node_size)

    def fits(self, case: Case, or_tightly: bool = False) -> bool:
        fit = metrics.fit(case)
        if case.status != "ok" or fit is None or (fit.verdict != "fits" and not or_tightly):
            return False
        return not self._overfills_host(case)

    def learn(self, trial: Trial, case: Case) -> None:
        space, candidate = trial
        self._proposed_before[trial] = self._proposed
        self._peaks[trial] = _peak(case)
        step = step_times.step_of(case, space.job_for(candidate))
        self._estimates.learn(space, candidate, case, step)
        if step:
            self.seconds[trial] = step.seconds
            if step.bound == "communication":
                self._waiting_for_peers.add(trial)
        fit = metrics.fit(case)
        has_room = fit and fit.verdict != "fits" and self._peaks[trial] < trial.room() * (1 - capacity.TIGHT_MARGIN)
        is_fragmented = has_room or (fit and fit.fits_if_expandable)
        if is_fragmented and "expandable" in space.open_levers and not candidate.expandable:
            self._second_chances.append(Trial(space, candidate._replace(expandable=True)))
        # This comes last, so that Ctrl-C cannot leave a trial that counts as made but has no figures.
        self.tried[trial] = case

    def cannot_hold(self, trial: Trial, share: float = 1) -> bool:
        """Whether its least needs are more than that share of the GPU, or more than the host has."""
        job = trial.space.job
        device_bytes, host_bytes = self._estimates.least_bytes(job, trial.candidate)
        return device_bytes > share * capacity.allocator_capacity(job) or host_bytes > self._host.of_node(job.node_size)

    def rules_out(self, trial: Trial, share: float = 1) -> bool:
        if trial in self._unsupported or self.cannot_hold(trial, share):
            return True
        space, candidate = trial
        room = share * capacity.allocator_capacity(space.job)
        for (other_space, other), case in self.tried.items():
            if other_space is not space:
                continue
            if has_no_verdict(case):
                if _would_fail_again(other, case, candidate):
                    return True
                continue
            if other.saves_at_least_as_much_as(candidate) and self._peaks[Trial(space, other)] > room:
                return True
            if other.uses_no_more_of_the_host_than(candidate) and self._overfills_host(case):
                return True
        return self._estimates.likely_bytes(space, candidate) > room

    def _hoped_for_seconds(self, trial: Trial) -> float:
        """The estimate, raised by what it missed in trials that should have had less overhead than this one."""
        space, candidate = trial
        job = space.job
        own_ratios: list[float] = []
        borrowed_ratios: list[float] = []
        least_seconds = 0.0
        for (other_space, other), seconds in self.seconds.items():
            if other_space.job.mesh == job.mesh:
                ours = candidate
            elif other_space.job.mesh.ranks_per_batch == 1:
                # A split only adds overhead to what a rank would have with its own share of the batch.
                ours = candidate._replace(batch_size=math.ceil(candidate.batch_size / job.mesh.ranks_per_batch))
            else:
                continue
            if not other.has_no_more_overhead_than(ours):
                continue
            if other_space.draft.name != space.draft.name:
                seconds *= self._estimates.least_time_ratio(space.draft.name, other_space.draft.name, other)
            ratios = own_ratios if other_space is space else borrowed_ratios
            ratios.append(seconds / self._estimates.seconds(other_space, other))
            # Split layers have less of the weights to exchange, which can outweigh their overhead.
            if other_space.job.tensor_parallel == job.tensor_parallel and other.is_no_slower_than(ours):
                least_seconds = max(least_seconds, seconds)
        ratio = max(1, min(own_ratios or borrowed_ratios, default=1))
        return max(least_seconds, self._estimates.seconds(space, candidate) * ratio) * trial.handicap()

    def ranked(self, or_tightly: bool = False) -> list[Trial]:
        """The trials that fit, the best first."""
        fitting = [trial for trial, case in self.tried.items() if self.fits(case, or_tightly)]
        return sorted(fitting, key=lambda trial: self.seconds[trial] * trial.handicap())

    def _next_trial(
        self, untried: list[Trial], found: list[Trial], wanted: int, share: float, gain: float
    ) -> Trial | None:
        to_beat = self.seconds[found[0]] * found[0].handicap() / gain if len(found) >= wanted else None
        hopes = {trial: self._hoped_for_seconds(trial) for trial in untried}
        for trial in sorted(hopes, key=lambda trial: (hopes[trial], *trial.order_among_equals())):
            if to_beat and hopes[trial] >= to_beat:
                return None
            if self.rules_out(trial, share):
                continue
            if trial.space.is_supported(trial.candidate):
                return trial
            self._unsupported.add(trial)
        return None

    def _control(self) -> Trial | None:
        """If only failures have come so far, the last one without its levers shows whether those are to blame."""
        if len(self.tried) < 2 or not all(map(has_no_verdict, self.tried.values())):
            return None
        space, failed = list(self.tried)[-1]
        plain = failed.without_levers()
        if Trial(space, plain) in self.tried or plain not in space.candidates or not space.is_supported(plain):
            return None
        return Trial(space, plain)

    def _shows_room_to_gain(self, trial: Trial) -> bool:
        """A setup that overflows, but is far faster than the best, is no reason to give up."""
        found = self.ranked()
        if not found or trial in found or trial not in self.seconds:
            return False
        return self.seconds[trial] * _FAR_FASTER < self.seconds[found[0]]

    def _is_stuck(self, wanted: int, since: int) -> bool:
        found = self.ranked()
        return len(found) >= wanted and self._proposed - max(since, self._proposed_before[found[0]]) >= _PATIENCE

    def _could_gain_by_splitting(self) -> bool:
        """Splitting adds collectives, so it pays only where memory is short or the weights' traffic sets the pace."""
        if not (found := self.ranked()):
            # A prediction that fails without any lever would fail with a split too.
            return not any(has_no_verdict(case) and not trial.candidate.levers() for trial, case in self.tried.items())
        return found[0].candidate.is_slowed_to_fit() or found[0] in self._waiting_for_peers

    def is_blind_guess(self, trial: Trial) -> bool:
        """Whether memory is short, and no trace has yet shown what a row keeps with the trial's settings."""
        return trial.candidate.is_slowed_to_fit() and not self._estimates.knows_rows_of(trial.candidate)

    # These yield each trial that they want predicted, and find its outcome in `tried` when they are resumed. A blind
    # guess may be put off instead, and the search then thinks again.

    def _try(
        self, trials: list[Trial], wanted: int, or_tightly: bool = False, gain: float = _WORTHWHILE_GAIN
    ) -> Generator[Trial, None, None]:
        share = 1 if or_tightly else 1 - capacity.TIGHT_MARGIN
        since = self._proposed
        while not self._is_stuck(wanted, since):
            untried = [
                trial
                for trial in trials + self._second_chances
                if trial not in self.tried and not self.cannot_hold(trial, share)
            ]
            trial = self._control() or self._next_trial(untried, self.ranked(or_tightly), wanted, share, gain)
            if not trial:
                return
            self._proposed += 1
            yield trial
            if trial not in self.tried or self._shows_room_to_gain(trial):
                self._proposed -= 1

    def fastest(self, wanted: int = 1, runs_triton: bool = True) -> Generator[Trial, None, list[Trial]]:
        """The best `wanted` that fit with room to spare, or failing that, the best that fits tightly."""
        everything = _trials_in(self.spaces, runs_triton)
        yield from self._try(everything, wanted)
        if self._could_gain_by_splitting():
            spaces = [split for space in self.spaces for split in space.splits(space.ranks)]
            with_splits = _trials_in(spaces, runs_triton)
            yield from self._try(with_splits, 1, gain=_PROMISING_SPLIT)
            everything += with_splits
        if not self.ranked():
            yield from self._try(everything, 1, or_tightly=True)
        return self.ranked()[:wanted] or self.ranked(or_tightly=True)[:1]
