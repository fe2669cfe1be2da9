"""The mesh decides which rows a rank gets, and so every figure and check that counts rows."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardbench.advice.remedies import Kind, remedies
from shardbench.analysis import fairness, metrics
from shardbench.analysis.work import differing_keys, work_of
from shardbench.backends.limits import why_unsupported
from shardbench.commands.fit.space import Space
from shardbench.errors import UserError
from shardbench.launcher.runner import new_case
from shardbench.report import advice, job_words, labels
from shardbench.schema.job import AttentionFacts
from shardbench.schema.mesh import Mesh
from shardbench.schema.record import Case, Run
from tests.planning import FACTS, drafts_of, job_for, job_of
from tests.unit.test_checks import READ_BACK, make_launch
from tests.unit.test_remedies import LLAMA_8B

INDEPENDENT = FACTS.model_copy(update={"has_independent_rows": True})
HEADS = {"attention_heads": 24, "key_value_heads": 6, "attention": AttentionFacts()}
SPLITTABLE = LLAMA_8B.model_copy(update={"has_sdpa": True, "has_tensor_plan": True, **HEADS})


def finished(name, facts=INDEPENDENT, read_back=READ_BACK, losses=(5.0, 4.9, 4.8), **settings):
    case = new_case(name, job_of(mode="gpu", facts=facts, **{"backends": "fsdp2", "ranks": 4} | settings))
    return case.model_copy(update={"status": "ok", "launches": [make_launch(read_back, losses)]})


@given(st.builds(Mesh, *[st.integers(1, 4)] * 4))
def test_each_batch_is_split_once_in_each_way(mesh):
    places = {(mesh.data_rank(rank), mesh.context_rank(rank), rank % mesh.tensor) for rank in range(mesh.ranks)}
    assert len(places) == mesh.ranks
    assert {place[0] for place in places} == set(range(mesh.data_ranks))
    assert Mesh.of(mesh.ranks, mesh.replicate, mesh.context, mesh.tensor) == mesh


def test_ranks_that_share_a_batch_count_its_tokens_once():
    job = job_of(backends="fsdp2", ranks=16, shard_group=8, context_parallel=2, tensor_parallel=2, grad_accum=3)
    assert job.mesh == Mesh(2, 2, 2, 2)
    assert metrics.tokens_per_step(new_case("", job)) == 4 * 2 * 3 * 512


def test_a_result_from_before_the_mesh_is_the_same_work():
    case = finished("new")
    stored = case.model_dump()
    for key in ("context_parallel", "tensor_parallel", "compile"):
        del stored["job"][key]
    assert work_of(Case.model_validate(stored)) == work_of(case)


def test_one_global_batch_is_checked_and_ranked_whatever_its_mesh():
    cases = [
        finished("plain", batch_size=1),
        finished("tensor", batch_size=1, grad_accum=2, tensor_parallel=2),
        finished("wrong", batch_size=2, context_parallel=2, losses=(5.5, 4.9, 4.8)),
        finished("fewer rows", batch_size=1, context_parallel=2, losses=(6.0, 5.0, 4.0)),
    ]
    assert list(fairness.disagreements(cases)) == ["wrong"]
    assert differing_keys(cases[:3]) == []
    assert differing_keys([cases[0], cases[3]]) == ["context_parallel"]


@pytest.mark.parametrize(
    "cause",
    [{"facts": FACTS}, {"read_back": READ_BACK | {"dropout": 0.1}}, {"lora": {"r": 4, "lora_dropout": 0.1}}],
)
def test_other_splits_are_not_checked_where_the_split_changes_the_loss(cause):
    cases = [finished("plain", batch_size=1, **cause), finished("split", batch_size=2, context_parallel=2, **cause)]
    assert fairness.peers(cases) == {"plain": [], "split": []}


def test_global_batch_decides_the_factor_that_was_not_given():
    def factors(**settings):
        drafts = drafts_of(vary={"context_parallel": [1, 2, 4]}, backends="ds", ranks=4, **settings)
        return [(job.batch_size, job.grad_accum) for job in map(job_for, drafts)]

    assert factors(global_batch=4) == [(1, 1), (2, 1), (4, 1)]
    assert factors(global_batch=4, batch_size=1) == [(1, 1), (1, 2), (1, 4)]
    assert factors(scenario={"global_batch": 4, "batch_size": 1}) == [(1, 1), (1, 2), (1, 4)]
    with pytest.raises(UserError, match="global_batch=6 is no multiple of grad_accum=1 x 4 data-parallel ranks"):
        factors(global_batch=6)
    with pytest.raises(UserError, match="leave out batch_size or grad_accum"):
        factors(global_batch=4, batch_size=1, grad_accum=1)


def test_a_mesh_that_cannot_run_is_unsupported():
    assert "fsdp has no context_parallel" in why_unsupported(job_of(backends="fsdp", context_parallel=2))
    assert "does not divide 8 ranks" in why_unsupported(job_of(backends="fsdp2", context_parallel=3, global_batch=8))
    assert "one copy of the model" in why_unsupported(job_of(backends="fsdp2", context_parallel=4, shard_group=2))


def overflowed(**settings):
    work = {"backends": "fsdp2", "batch_size": 1, "activation_checkpointing": True, "loss": "chunked"}
    case = new_case("case", job_of(mode="gpu", facts=SPLITTABLE, **work | settings))
    case.status = "oom_device"
    return case, Run(id="x", started="", scenario="x", cases=[case])


def test_fit_tries_every_group_that_divides_the_ranks():
    [draft] = drafts_of(backends="fsdp2", ranks=6, batch_size=1, seq_len=12288)
    jobs = [space.job for space in Space(draft, SPLITTABLE, 6).splits(6)]
    assert [job.mesh[2:] for job in jobs] == [(2, 1), (3, 1), (6, 1), (1, 2), (1, 3), (1, 6)]
    assert {job.global_rows for job in jobs} == {6}


def test_fit_splits_no_batch_that_its_ranks_could_share_as_whole_rows():
    [draft] = drafts_of(backends="fsdp2", ranks=4, batch_size=2, seq_len=12288)
    spaces = Space(draft, SPLITTABLE, 4).splits(4)
    sizes = {space.job.mesh[2:]: {candidate.batch_size for candidate in space.candidates} for space in spaces}
    assert (sizes[2, 1], sizes[1, 2]) == ({1}, {1, 2, 4})
    [asked] = drafts_of(backends="fsdp2", ranks=4, batch_size=2, seq_len=12288, context_parallel=2)
    assert {candidate.batch_size for candidate in Space(asked, SPLITTABLE, 4).candidates} == {1, 2}


def test_advice_splits_rows_between_an_odd_number_of_ranks_before_it_asks_for_more():
    [first, *_] = remedies(*overflowed(ranks=5, seq_len=163840, gpu_memory="80GiB"))
    assert first.kind is Kind.SAME_MATHS
    assert (first.change["context_parallel"], first.change["grad_accum"]) == (5, 5)


def test_more_gpus_that_split_the_same_rows_are_not_said_to_add_rows():
    text = " ".join(advice.remedy_lines(overflowed(ranks=1, seq_len=393216, gpu_memory="80GiB")[1]))
    assert "context_parallel" in text
    assert "which split the same rows" in text
    assert "more rows" not in text


def test_a_prediction_without_a_verdict_is_not_called_ok():
    case = finished("compiled", compile=True, gpu_memory="80GiB")
    assert labels.outcome(case) == "ok"
    assert labels.outcome(case.model_copy(update={"mode": "predicted"})) == "no verdict"


@pytest.mark.parametrize(("group", "is_hybrid"), [(8, True), ("node", True), (16, False), ("all", False)])
def test_the_header_names_hybrid_sharding(group, is_hybrid):
    parts = job_words.setup_parts(finished("", ranks=16, ranks_per_node=8, shard_group=group))
    assert any("sharded in" in (part or "") for part in parts) == is_hybrid
    assert ("sharded in groups of 8" in parts) == is_hybrid
