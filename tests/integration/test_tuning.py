"""Under matched tuning each library is at its best, and DeepSpeed's raw keys really take effect."""

import pytest

from shardbench.analysis import metrics
from tests.conftest import ALL, SMALL, assert_all_ok, by_case

# Short rows and many narrow layers, so that the state and the optimizer's temporaries decide the peak.
NARROW = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 12, "vocab_size": 1024}


def zero(**keys):
    return {"zero_optimization": keys}


def predict_variants(predict, variants, **options):
    """One DeepSpeed case for each set of raw keys, by the names given."""
    result = predict(backends=["ds"], vary={"deepspeed": list(variants.values())}, **options)
    return dict(zip(variants, result.record.cases, strict=True))


def test_no_sub_group_size_lowers_the_matched_peak(predict):
    variants = {"matched": {}, "default": zero(sub_group_size=10**9), "smallest": zero(sub_group_size=1)}
    cases = predict_variants(predict, variants, model=NARROW, ranks=2, seq_len=8)
    peaks = {name: metrics.training_peak(case) for name, case in cases.items()}
    assert peaks["default"] > 1.15 * peaks["matched"]
    assert peaks["smallest"] > 0.97 * peaks["matched"]


def test_leaf_modules_take_effect_by_their_bare_class_names(predict):
    # By default, a model as small as this one would stay gathered.
    keys = {"stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 0}
    variants = {
        "none": zero(**keys),
        "blocks": zero(leaf_module={"classes": ["LlamaDecoderLayer"]}, **keys),
        "misspelt": zero(leaf_module={"classes": ["LlamaLayer"]}, **keys),
    }
    cases = predict_variants(predict, variants, model=SMALL, tuning="library", driver="accelerate")
    assert [metrics.read_back(case)["leaf_modules"] for case in cases.values()] == [0, 2, 0]
    gathers = {name: case.launches[0].ranks[0].anatomy.collectives["all_gather"].count for name, case in cases.items()}
    assert gathers["blocks"] < gathers["none"] / 2
    assert "names no module" in " ".join(cases["misspelt"].launches[0].ranks[0].notes)


def test_hpz_muon_and_adagrad_are_predicted_and_a_refusal_is_not_a_crash(predict):
    muon = {"optimizer": {"type": "Muon", "params": {"lr": 1e-3}}}
    variants = {
        "plain": {},
        "hpz": zero(zero_hpz_partition_size=2),
        "muon at stage 1": muon | zero(stage=1),
        "muon at stage 2": muon | zero(stage=2),
        "adagrad": {"optimizer": {"type": "Adagrad"}} | zero(offload_optimizer={"device": "cpu"}),
        "refused": zero(stage=2, offload_optimizer={"device": "cpu", "ratio": 0.5}),
    }
    cases = predict_variants(predict, variants, model=SMALL, ranks=4, grad_accum=2)
    refused = cases.pop("refused")
    assert [(name, case.reason) for name, case in cases.items() if case.status != "ok"] == []
    assert metrics.training_peak(cases["hpz"]) > metrics.training_peak(cases["plain"])
    assert metrics.read_back(cases["muon at stage 2"])["optimizer"] == "MuonWithAuxAdam"
    assert refused.status == "unsupported"
    assert "Partial offloading only supported for ZeRO Stage 3" in refused.reason


def test_offloading_parameters_leaves_the_optimizer_on_the_gpu(predict):
    variants = {
        "parameters": zero(offload_param={"device": "cpu"}),
        "all": zero(offload_param={"device": "cpu"}, offload_optimizer={"device": "cpu"}),
    }
    cases = predict_variants(predict, variants, model=SMALL, ranks=2)
    for name, case in cases.items():
        assert case.status == "ok", case.reason
        assert case.settings["offload"] == metrics.read_back(case)["offload"] == name
    state = [metrics.components(case).get("optimizer", 0) for case in cases.values()]
    assert state == [pytest.approx(4 * cases["all"].job.facts["parameters"], rel=0.1), 0]
    assert "optimizer_kernel=deepspeed" in " ".join(cases["all"].launches[0].ranks[0].notes)


@pytest.fixture(scope="module")
def accumulated(predict):
    return predict(model=SMALL, backends=ALL, grad_accum=2, vary={"accumulation": ["reduce", "no_sync"]})


def test_every_backend_reduces_in_bf16_and_accumulates_in_fp32(accumulated):
    for case in accumulated.record.cases[: len(ALL)]:
        found = metrics.read_back(case)
        assert (found["reduce_dtype"], found["gradient_dtype"]) == ("bfloat16", "float32"), case.name
        assert found["attention_kernel"] in ("flash", "cuDNN")


def test_no_sync_halves_the_reductions_of_two_micro_batches(accumulated):
    def reduced_bytes(case):
        collectives = case.launches[0].ranks[0].anatomy.collectives
        return collectives.get("reduce_scatter", collectives.get("all_reduce")).bytes

    cases = accumulated.record.cases
    for each, last in zip(cases[1 : len(ALL)], cases[len(ALL) + 1 :], strict=True):
        assert (each.status, last.status) == ("ok", "ok")
        assert reduced_bytes(each) == 2 * reduced_bytes(last), each.backend
    assert by_case(accumulated)["ds accumulation=no_sync"]["status"] == "unsupported"


def test_a_reduction_in_another_dtype_ends_invalid(predict):
    result = predict(model=SMALL, backends=["fsdp2"], hook={"name": "reduce_in_fp32"})
    assert result.rows()[0]["reason"] == "The live model has reduce_dtype=float32, where bfloat16 was asked for."


def test_the_drivers_honour_the_accumulation_key(predict):
    vary = {"driver": ["accelerate", "trainer"], "accumulation": [None, "reduce"]}
    result = predict(model=SMALL, backends=["fsdp"], grad_accum=2, tuning="library", vary=vary)
    assert_all_ok(result)
    for case in result.record.cases:
        micro_batches_reduced = 2 if case.varied["accumulation"] else 1
        assert case.launches[0].ranks[0].anatomy.collectives["reduce_scatter"].count == 3 * micro_batches_reduced
    assert "no_sync, which is accelerate's default" in " ".join(repr(result).split())
