"""The built-in scenarios that each answer a common question."""

import importlib.util

import pytest

from shardbench.analysis import metrics
from shardbench.units import GIB
from tests.conftest import SMALL, assert_all_ok, assert_losses_agree, by_case, statuses


def test_one_unit_explains_fairscales_threefold_memory(predict):
    result = predict("zero3-vs-fairscale")
    peaks = {name: row["peak_allocated_bytes"] for name, row in by_case(result).items()}
    assert peaks["fairscale as one unit"] > 3 * peaks["ZeRO-3"]
    assert peaks["fairscale by block"] - peaks["ZeRO-3"] < 0.1 * (peaks["fairscale as one unit"] - peaks["ZeRO-3"])
    explanation = " ".join(result.explain().split())
    assert "fairscale as one unit keeps the whole model in one unit, so 5.18 GiB stays gathered" in explanation
    assert "try `--set wrap=block`" in explanation


def test_max_memory_covers_weights_only(predict):
    result = predict("max-memory", model={"num_layers": 4, "d_ff": 131072})
    assert statuses(result) == {"10 GiB each": "ok", "6 GiB each": "ok"}
    for case in result.record.cases[1:]:
        assert len(metrics.device_peaks(case)) == 2
        assert metrics.read_back(case)["placed_bytes"]["0"] < 6 * GIB < metrics.device_peaks(case)[0]
    assert "max_memory counts weights only" in result.explain()


def test_a_device_map_that_spills_to_the_host_is_unsupported(predict):
    [row] = predict(backends=["device-map"], max_memory={0: "8MiB", "cpu": "1GiB"}).rows()
    assert row["status"] == "unsupported"
    assert "only for inference" in row["reason"]


def test_a_device_map_can_begin_on_the_second_gpu(predict):
    assert_all_ok(predict(backends=["device-map"], max_memory={0: "1MiB", 1: "1GiB"}))


def test_a_dispatched_model_trains_from_its_checkpoint_as_ddp_does(cpu):
    model = {"model_type": "t5", "num_layers": 1, "d_model": 32, "d_ff": 64, "vocab_size": 128}
    options = {
        "optimizer": "adafactor",
        "precision": "fp32",
        "learning_rate": 1e-2,
        "dropout": 0,
        "max_memory": {"cpu": "1GiB"},
    }
    assert_losses_agree(cpu(model=model, backends=["device-map", "ddp"], ranks=1, **options))


def test_the_merged_model_runs_for_real_when_small(cpu):
    result = cpu(
        "merged-11b",
        model_args=SMALL | {"num_attention_heads": 4},
        seq_len=16,
        precision="fp32",
        ranks=2,
        learning_rate=1e-2,
    )
    assert_losses_agree(result)
    assert "DeepSpeed's estimate" in result.explain()


@pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="needs the qlora extra")
def test_qlora_under_zero_3_with_offload_runs_through_trainer(cpu):
    small_buckets = {"zero_optimization": {"reduce_bucket_size": 10**5}}
    model = SMALL | {"model_type": "llama", "num_attention_heads": 4}
    result = cpu("deferred-init", model=model, backends=["ds"], seq_len=16, deepspeed=small_buckets)
    assert_all_ok(result)
    facts = metrics.read_back(result.record.cases[-1])
    assert (facts["quantize"], facts["offload"], facts["zero_init"]) == ("nf4", "all", False)
