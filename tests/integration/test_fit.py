"""`fit`, on real predictions."""

import pytest

import shardbench
from shardbench import UserError
from shardbench.commands.fit.predictor import Predictor
from shardbench.commands.fit.search import Search
from shardbench.commands.fit.space import Space
from shardbench.launcher import preflight
from shardbench.launcher.local import LocalLauncher
from shardbench.launcher.progress import Display
from shardbench.planning import catalog, expansion
from shardbench.units import GIB
from tests.conftest import SMALL
from tests.planning import FSDP, written

MODEL = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 2, "num_attention_heads": 16}
WORK = {"model": MODEL, "seq_len": 2048, "batch_size": 4, "ranks": 4}


def fit(predict, limit, scenario="tiny", hook=None, **options):
    predict.plant(hook)
    return shardbench.fit(
        scenario, limit, server=predict.server, out=predict.defaults["out"], quiet=True, **WORK | options
    )


def test_the_search_finds_what_trying_everything_finds_in_a_quarter_of_the_runs(predict):
    predict.plant(None)
    settings = WORK | {"backends": ["fsdp"], "gpu_memory": "3700MiB", "driver": "native"}
    [draft] = expansion.expand(catalog.find("tiny"), settings)
    [facts] = preflight.describe_models(predict.server, [draft.scenario]).facts
    space = Space(draft, facts, WORK["ranks"])
    search = Search(space, 64 * GIB)
    predictor = Predictor(LocalLauncher(predict.server), Display(quiet=True))
    [found] = predictor.drive({search: search.cheapest()})[search]
    assert 1 < len(search.tried) <= len(space.candidates) / 4
    cheaper = space.candidates[: space.candidates.index(found)]
    assert cheaper
    assert not any(map(search.fits, predictor.predict([space.job_for(candidate) for candidate in cheaper])))


def test_the_winner_keeps_the_maths_and_fits_again_from_its_files(predict):
    answer = fit(predict, "4GiB", backends=["fsdp", "fsdp2"])
    assert "does not fit" in answer.conclusion()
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
    tight = {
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
ONE_ROW = {"model": SMALL | {"vocab_size": 50000}, "batch_size": 1, "backends": ["fsdp"]}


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
