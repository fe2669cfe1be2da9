"""The probe's figures against arithmetic done by hand."""

import pytest

from shardbench.analysis import metrics
from tests.conftest import ALL, SHARDED

# `tiny`: two embeddings, and four blocks of attention, a gated MLP and two norms, then a last norm.
EMBEDDINGS = 2 * 1024 * 256
BLOCK = 4 * 256 * 256 + 3 * 256 * 704 + 2 * 256
PARAMETERS = EMBEDDINGS + 4 * BLOCK + 256


def case_of(result, backend):
    return next(case for case in result.record.cases if case.backend == backend)


@pytest.mark.parametrize("backend", ALL)
def test_state_bytes_match_a_hand_count(tiny_fp32, backend):
    case = case_of(tiny_fp32, backend)
    assert case.job.facts["parameters"] == PARAMETERS
    share = 4 * PARAMETERS / (1 if backend == "ddp" else 2)
    held = metrics.breakdown(case).moments["before_update"]
    assert held["parameters"] == pytest.approx(share, rel=1e-3)
    assert held["gradients"] == pytest.approx(share, rel=1e-3)
    assert held["optimizer"] == pytest.approx(2 * share, rel=1e-3)
    assert sum(held.values()) == pytest.approx(4 * share, rel=0.02)
    assert sum(metrics.components(case).values()) == metrics.training_peak(case) > 4 * share


@pytest.mark.parametrize("backend", SHARDED)
def test_stage_3_frees_gathered_weights_after_forward(tiny_fp32, backend):
    gathered = metrics.breakdown(case_of(tiny_fp32, backend)).moments["after_forward"]["gathered"]
    # The FSDPs keep their root, and DeepSpeed has prefetched up to two blocks for backward.
    assert gathered <= 4 * (2.2 * BLOCK if backend == "ds" else EMBEDDINGS + 256)


@pytest.mark.parametrize("backend", SHARDED)
def test_no_rank_holds_the_whole_model_while_building(tiny_fp32, backend):
    assert metrics.phase_peaks(case_of(tiny_fp32, backend))["build"] < 0.8 * 4 * PARAMETERS


@pytest.mark.parametrize("backend", ALL)
def test_memory_repeats_between_launches(tiny_fp32, backend):
    first, second = (max(map(metrics.rank_peak, launch.ranks)) for launch in case_of(tiny_fp32, backend).launches)
    assert first == pytest.approx(second, rel=0.01)


def test_collectives_match_a_hand_count(tiny_fp32):
    sent = metrics.breakdown(case_of(tiny_fp32, "fsdp")).collectives
    # Five units are gathered for forward, and the four blocks again for backward.
    assert (sent["all_gather"].count, sent["all_gather"].bytes) == (9, 4 * (PARAMETERS + 4 * BLOCK))
    assert (sent["reduce_scatter"].count, sent["reduce_scatter"].bytes) == (5, 4 * PARAMETERS)


def test_every_phase_is_read_and_timed_steps_are_not_tracked(tiny_fp32):
    case = case_of(tiny_fp32, "fsdp2")
    assert list(metrics.phase_peaks(case)) == ["build", "shard", "forward", "backward", "optimizer"]
    timed = [step for step in case.launches[0].ranks[1].steps if step.timed]
    assert [step.phases["step"].peak_allocated_bytes for step in timed] == [None, None]


def test_cases_are_interleaved(tiny_fp32):
    launches = sorted((launch.order, case.name) for case in tiny_fp32.record.cases for launch in case.launches)
    assert [name for _, name in launches] == [*ALL, *ALL[1:], ALL[0]]
