"""`fit`, on real predictions."""

from collections import Counter

import pytest

import shardbench
from shardbench import UserError
from shardbench.analysis import metrics, timing
from shardbench.commands.fit.estimates import Estimates
from shardbench.commands.fit.predictor import Predictor
from shardbench.commands.fit.search import HostMemory, Search
from shardbench.commands.fit.space import Space
from shardbench.launcher import preflight
from shardbench.launcher.local import LocalLauncher
from shardbench.launcher.progress import Display
from shardbench.planning import catalog, expansion
from shardbench.units import format_bytes
from tests.conftest import SMALL
from tests.planning import FSDP, written

MODEL = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 2, "num_attention_heads": 16}
WORK = {"model": MODEL, "seq_len": 2048, "batch_size": 4, "ranks": 4}
# Giving a lever's key keeps the search from trying it.
NO_LEVERS = {
    "kernels": "torch",
    "loss": "standard",
    "accumulation": "reduce",
    "activation_offload": False,
    "allocator": "default",
}


def fit(predict, limit, scenario="tiny", hook=None, **options):
    predict.plant(hook)
    return shardbench.fit(
        scenario, limit, server=predict.server, out=predict.defaults["out"], quiet=True, **WORK | options
    )


def test_no_setup_that_fits_is_much_faster_than_the_one_that_the_search_finds(predict):
    predict.plant(None)
    settings = WORK | NO_LEVERS | {"backends": ["fsdp"], "gpu": "a100-40", "gpu_memory": "3700MiB", "driver": "native"}
    [draft] = expansion.expand(catalog.find("tiny"), settings | {"offload": "none"})
    [facts] = preflight.describe_models(predict.server, [draft.scenario]).facts
    space = Space(draft, facts, WORK["ranks"])
    search = Search([space], Estimates(), HostMemory())
    predictor = Predictor(LocalLauncher(predict.server), Display(quiet=True))
    [found] = predictor.drive({search: search.fastest()})[search]
    assert 1 < len(search.tried) <= len(space.candidates) / 2
    everything = dict(zip(space.candidates, predictor.predict(list(map(space.job_for, space.candidates))), strict=True))
    seconds = {candidate: timing.of_case(case).seconds for candidate, case in everything.items() if search.fits(case)}
    assert len(seconds) < len(everything)
    # These figures keep setups from being tried, so they must never be too high.
    for candidate, case in everything.items():
        assert 0 < Estimates().likely_bytes(space, candidate) <= metrics.training_peak(case)
    assert seconds[found.candidate] <= 1.07 * min(seconds.values())


@pytest.fixture
def trials(monkeypatch):
    """Every trial that a search takes in, with its case."""
    made = {}
    learn = Search.learn

    def note_and_learn(search, trial, case):
        made[trial] = case
        learn(search, trial, case)

    monkeypatch.setattr(Search, "learn", note_and_learn)
    return made


def test_where_memory_is_tight_few_setups_are_tried_and_none_misses_by_far(predict, trials):
    answer = fit(predict, "5GiB", backends=["ds", "fairscale", "fsdp"], driver="native", kernels="torch")
    assert len(answer.rows()) == 3
    assert len(trials) <= 12
    assert all(metrics.training_peak(case) < 1.5 * trial.room() for trial, case in trials.items())


def test_an_overflow_that_is_far_faster_than_the_best_is_no_reason_to_give_up(monkeypatch):
    search = Search([], Estimates(), HostMemory())
    search.seconds = {"best": 10, "far faster": 5, "as fast": 9.5}
    monkeypatch.setattr(search, "ranked", lambda: ["best"])
    assert [trial for trial in [*search.seconds, "failed"] if search._shows_room_to_gain(trial)] == ["far faster"]


def test_a_backend_that_was_no_faster_is_not_tried_on_every_number_of_gpus(predict, trials):
    work = NO_LEVERS | {"ranks": "auto", "batch_size": 1, "stage": 2, "driver": "native"}
    fit(predict, None, gpu="h100", backends=["ds", "fsdp2"], **work)
    counts = Counter(trial.space.draft.name for trial in trials if trial.space.ranks > 1)
    assert counts["ds"] < counts["fsdp2"]


def test_eager_attention_gets_a_note_unless_the_user_chose_it(predict):
    work = ONE_ROW | {"model": ONE_ROW["model"] | {"model_type": "gpt_oss", "head_dim": 16, "num_local_experts": 4}}
    assert "--set attention=flash_attention_2" in " ".join(fit(predict, "5GiB", **work).notes)
    assert "flash_attention_2" not in " ".join(fit(predict, "5GiB", attention="eager", **work).notes)


def test_several_gpus_give_the_fewest_the_fastest_and_the_cheapest(predict):
    small = {"name": "small", "like": "l4", "memory": "3400MiB"}
    prices = {"h100": 2.5, "small": 0.1}
    work = {"batch_size": 1, "backends": ["fsdp2"], "offload": "none", "activation_checkpointing": False}
    work |= NO_LEVERS
    answer = fit(predict, None, gpu=["h100", small], tokens="1B", price=prices, **work | {"ranks": "auto"})
    rows = answer.rows()
    by_role = {role: row for row in rows for role in row["roles"]}
    assert by_role["cheapest"] == rows[0] == min(rows, key=lambda row: row["cost"])
    assert by_role["fastest"] == min(rows, key=lambda row: row["hours"])
    assert by_role["fewest GPUs"]["ranks"] == 1
    assert {row["ranks"] * row["settings"]["batch_size"] * row["settings"]["grad_accum"] for row in rows} == {8}
    assert "x small: nothing fits" in " ".join(answer.notes)
    assert answer.conclusion().startswith("For the lowest cost")
    assert (answer.result.path / "cost.png").stat().st_size > 10_000
    [again] = predict(answer.result.path / "winner/scenario.yaml").rows()
    assert (again["gpu"], again["ranks"], again["fit"]) == (rows[0]["gpu"], rows[0]["ranks"], "fits")
    assert again["step_seconds"] == rows[0]["step_seconds"]


@pytest.mark.slow
def test_without_a_cards_rates_no_number_of_gpus_is_called_the_fastest(predict):
    answer = fit(predict, "16GB", **ONE_ROW | {"ranks": "auto"})
    assert answer.conclusion() == "For the fewest GPUs, use 1 x 14.58 GiB with fsdp."
    assert "x h100" not in repr(answer)
    assert not (answer.result.path / "cost.png").exists()


def test_two_gpus_of_one_name_are_refused(predict):
    with pytest.raises(UserError, match="its own name"):
        fit(predict, None, gpu=[{"like": "h100"}, {"like": "l4"}], **ONE_ROW)


def test_a_chunked_loss_is_found_where_the_logits_do_not_fit(predict):
    model = SMALL | {"vocab_size": 100_000}
    answer = fit(predict, "3GiB", model=model, batch_size=1, backends=["fsdp2"], kernels="torch", offload="none")
    assert answer.rows()[0]["settings"]["loss"] == "chunked"


def test_a_starting_setup_that_overflows_is_given_by_its_tensors(predict):
    answer = fit(predict, "3700MiB", backends=["fsdp"], offload="none", **NO_LEVERS)
    peak = format_bytes(metrics.training_peak(answer.start))
    assert f"does not fit: its tensors take {peak}, before CUDA's" in " ".join(repr(answer).split())


def test_the_winner_keeps_the_maths_and_fits_again_from_its_files(predict):
    answer = fit(predict, "4GiB", backends=["fsdp", "fsdp2"], **NO_LEVERS)
    assert "does not fit" in answer.conclusion()
    assert "The training script that you give to launch.sh must" in " ".join(answer.notes)
    assert "The order is not timed" in " ".join(repr(answer).split())
    for row in answer.rows():
        assert row["settings"]["batch_size"] * row["settings"]["grad_accum"] == 4
        assert row["headroom_bytes"] > 0
    [best, _] = answer.rows()
    # The launch command starts a Trainer, so that is what had to fit.
    assert {(case.settings["driver"], case.settings["init"]) for case in answer.result.record.cases} == {
        ("trainer", "rank0")
    }
    [again] = predict(answer.result.path / "winner/scenario.yaml").rows()
    assert (again["backend"], again["fit"], again["peak_allocated_bytes"]) == (
        best["backend"],
        "fits",
        best["peak_allocated_bytes"],
    )
    sizes = [best["largest_batch"], best["largest_batch"] + 1]
    edge = predict(answer.result.path / "winner/scenario.yaml", grad_accum=1, vary={"batch_size": sizes})
    assert [row["fit"] == "fits" for row in edge.rows()] == [True, False]


def test_offload_is_recommended_only_if_the_host_can_hold_it(predict):
    tight = NO_LEVERS | {
        "activation_checkpointing": False,
        "backends": ["fsdp2"],
        "seq_len": 64,
        "batch_size": 1,
        "ranks": 2,
        "model": MODEL | {"num_hidden_layers": 6},
    }
    assert fit(predict, "3GiB", host_memory="64GiB", **tight).rows()[0]["settings"]["offload"] == "all"
    answer = fit(predict, "3GiB", host_memory="6GiB", **tight)
    assert answer.rows() == []
    assert "It would fit on" in repr(answer)
    assert "ran through Trainer" in " ".join(answer.notes)


# One row of this length fills most of the GPU, so that the search for the largest batch is short.
ONE_ROW = {
    "model": SMALL | {"vocab_size": 50000},
    "batch_size": 1,
    "backends": ["fsdp"],
    **NO_LEVERS,
}


def test_what_the_user_fixed_is_kept(predict):
    fixed = {"wrap": "root", "init": "eager", "tuning": "library", "stage": 2, "activation_checkpointing": True}
    [case] = fit(predict, "3.5GiB", **ONE_ROW | fixed).result.record.cases
    assert fixed.items() <= case.settings.items()


def test_every_named_case_is_searched_unless_they_do_different_work(predict, tmp_path):
    model = {"model_type": "llama", "num_attention_heads": 4}
    scenario = written(tmp_path, {"model": model, "cases": {"a": {"wrap": "root"}, "b": {"stage": 2}}}, "two.json")
    cases = fit(predict, "3.5GiB", scenario, **ONE_ROW).result.record.cases
    assert {case.name: case.settings["wrap"] for case in cases} == {"fsdp a": "root", "fsdp b": "block"}
    scenario = written(tmp_path, {"model": model, "cases": {"a": {}, "b": {"precision": "fp32"}}}, "two.json")
    with pytest.raises(UserError, match="differ in precision"):
        fit(predict, "3.5GiB", scenario, **ONE_ROW)


def test_a_config_file_gives_the_work_and_its_tuning_is_searched(predict, tmp_path):
    file = written(tmp_path, FSDP | {"mixed_precision": "no", "fsdp_config": {}})
    answer = fit(predict, "3.5GiB", config=file, **ONE_ROW)
    [case] = answer.result.record.cases
    assert (answer.start.settings["wrap"], case.settings["wrap"], case.job.precision) == ("root", "block", "fp32")
    assert "no wrap policy" not in repr(answer)


def test_a_failed_prediction_is_no_verdict_on_the_gpu(predict):
    answer = fit(predict, "80GB", hook={"name": "misbehave", "how": "host full", "step": 1}, **ONE_ROW)
    assert answer.conclusion().startswith("fit cannot tell")
    assert "this machine's memory" in " ".join(answer.notes)


def test_only_deepspeed_is_searched_for_an_optimizer_that_only_it_has(predict, tmp_path):
    file = written(
        tmp_path, {"zero_optimization": {"stage": 2}, "optimizer": {"type": "Lion"}, "bf16": {"enabled": True}}
    )
    answer = fit(predict, "4.5GiB", config=file, **ONE_ROW | {"backends": ["ds", "fsdp"]})
    assert [row["backend"] for row in answer.rows()] == ["ds"]
    assert "Not searched" in repr(answer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "work"),
    [
        ("context_parallel", {"seq_len": 32768, "model": MODEL | {"max_position_embeddings": 32768}, "stage": 3}),
        # Stage 0 shards nothing, so only splitting the layers makes room for the optimizer's state.
        ("tensor_parallel", {"seq_len": 64, "model": MODEL | {"num_hidden_layers": 4}, "stage": 0}),
    ],
)
def test_rows_or_layers_are_split_when_nothing_else_fits_and_never_against_the_users_word(predict, key, work):
    work = NO_LEVERS | work | {"backends": "ds", "batch_size": 1, "offload": "none", "activation_checkpointing": True}
    limit = "6.5GiB" if key == "context_parallel" else "5GiB"
    answer = fit(predict, limit, **work)
    assert any(note.startswith("It also tried") and key in note for note in answer.notes)
    [best] = answer.result.record.cases
    assert best.status == "ok"
    assert best.settings[key] > 1
    assert best.global_rows == WORK["ranks"]
    assert not fit(predict, limit, **work, context_parallel=1, tensor_parallel=1).setups


def test_the_winner_of_a_compiled_job_is_exported_compiled(predict):
    fixed = {"backends": ["ddp"], "batch_size": 1, "compile": True, **NO_LEVERS}
    predict.plant(None)
    answer = shardbench.fit("tiny", "4GiB", server=predict.server, out=predict.defaults["out"], quiet=True, **fixed)
    assert "compile: true" in (answer.result.path / "winner/scenario.yaml").read_text()


# accelerate's FSDP2 cannot wrap T5's shared embedding.
T5_ON_FSDP2 = {
    "model": {"model_type": "t5", "d_model": 64, "d_ff": 128, "num_layers": 1, "num_heads": 2, "vocab_size": 50000},
    "backends": ["fsdp2"],
    "batch_size": 1,
    "grad_accum": 2,
}


def skip_if_trainer_can_wrap_t5(predict):
    if predict(driver="trainer", **T5_ON_FSDP2).ok:
        pytest.skip("older releases of torch do not refuse a weight in two units")


def test_a_model_that_trainer_cannot_wrap_is_searched_in_a_plain_loop(predict):
    answer = fit(predict, "3.5GiB", **T5_ON_FSDP2 | NO_LEVERS)
    assert answer.result.record.cases[0].settings["driver"] == "native"
    assert "Launch it with: shardbench run" in " ".join(answer.notes)


def test_a_failure_that_every_setup_shares_ends_the_search(predict):
    skip_if_trainer_can_wrap_t5(predict)
    answer = fit(predict, "80GB", driver="trainer", **T5_ON_FSDP2)
    assert answer.conclusion().startswith("fit cannot tell")
    [scope] = [note for note in answer.notes if " predictions covered " in note]
    assert int(scope.split()[0]) <= 6
