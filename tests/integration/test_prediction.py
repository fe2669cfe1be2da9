"""The predicted mode, and the emulated mode's collectives."""

import json

import pytest

from shardbench.analysis import metrics
from shardbench.commands import validate
from shardbench.units import GIB
from tests.conftest import ALL, SHARDED, SMALL, assert_all_ok, by_case, statuses
from tests.editing import scaled

LLAMA = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 4096}
TIED_GPT2 = {"model_type": "gpt2", "n_embd": 256, "n_layer": 2, "n_head": 4, "vocab_size": 16384}


def counted(result):
    assert_all_ok(result)
    return {case.name: case.launches[0].ranks[0].counted for case in result.record.cases}


@pytest.mark.parametrize(
    "options",
    [{"model": LLAMA, "seq_len": 128}, {"model": TIED_GPT2, "precision": "fp32", "activation_checkpointing": True}],
    ids=["llama bf16", "tied gpt2 fp32"],
)
def test_traced_accounting_matches_the_profiler_on_real_tensors(predict, options):
    traced, real = (
        counted(predict(backends=ALL, ranks=3, hook={"name": name}, **options))
        for name in ("count_as_on_cpu", "profile_real_tensors")
    )
    assert traced == pytest.approx(real, rel=1e-3)


def test_model_families_need_no_special_cases(predict):
    size = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 512}
    grouped = {"intermediate_size": 256, "num_key_value_heads": 2}
    families = dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "mixtral"], grouped)
    families |= {name: {} for name in ("gpt2", "gpt_neox", "codegen", "opt")}
    families["codegen"] = {"rotary_dim": 16}
    result = predict(
        backends=["fsdp"], vary={"model": [size | own | {"model_type": name} for name, own in families.items()]}
    )
    assert_all_ok(result)
    for row in result.rows():
        assert row["optimizer_bytes"] == pytest.approx(8 * row["parameters"] / 8, rel=0.01)


def test_our_cuda_paths_never_mix_host_and_device(predict):
    options = {"offload": "all", "grad_accum": 2, "grad_clip": 1, "precision": "fp16", "activation_checkpointing": True}
    result = predict(backends=SHARDED, dropout=0.1, **options)
    assert_all_ok(result)
    for row in result.rows():
        assert row["optimizer_bytes"] == 0
        # Eight ranks of a node hold all of the fp32 weights, gradients and two moments.
        assert row["host_peak_bytes"] > 16 * row["parameters"]


def test_one_rank_and_lower_stages_take_their_cuda_paths(predict):
    assert_all_ok(predict(model=SMALL, backends=ALL, ranks=1, grad_clip=1))
    assert_all_ok(predict(model=SMALL, backends=["ds", "fairscale"], precision="fp16", vary={"stage": [1, 2]}))


def test_an_op_that_mixes_devices_is_an_error(predict):
    [row] = predict(model=SMALL, backends=["ddp"], hook={"name": "mix_devices"}).rows()
    assert row["status"] == "crashed"
    assert "same device" in row["reason"]


def test_a_broken_tracer_names_the_torch_release(predict):
    [row] = predict(model=SMALL, backends=["ddp"], hook={"name": "misbehave", "how": "segfault", "step": 1}).rows()
    assert "the tracer cannot follow it on torch 2." in row["reason"]


def test_data_dependent_routing_is_unsupported(predict):
    model = SMALL | {"model_type": "mixtral", "num_attention_heads": 4, "num_key_value_heads": 2}
    [row] = predict(model=model | {"experts_implementation": "eager"}, backends=["fsdp2"]).rows()
    assert (row["status"], row["peak_allocated_bytes"]) == ("unsupported", None)
    assert "expert routing" in row["reason"]


def test_cuda_kernels_are_followed(predict):
    tokens, heads, length = 2 * 1024, 4, 1024
    result = predict(backends=["fsdp2"], seq_len=length, vary={"attention": ["sdpa", "eager"], "dropout": [0, 0.1]})
    held = {case.name: metrics.anatomy(case).moments["after_forward"]["activations"] for case in result.record.cases}
    assert held["fsdp2 attention=sdpa dropout=0.1"] == held["fsdp2 attention=sdpa dropout=0.0"]
    # In each of four layers, CUDA's dropout keeps a one-byte mask beside its output, which replaces its input.
    extra = held["fsdp2 attention=eager dropout=0.1"] - held["fsdp2 attention=eager dropout=0.0"]
    assert extra == 4 * tokens * heads * length


def test_autocast_follows_cudas_rules(predict):
    """On CUDA, but not on the CPU, pow runs in fp32; GPT-2's GELU has one, so what follows it is kept in fp32."""
    result = predict(model=TIED_GPT2, backends=["fsdp2", "ddp"], seq_len=512, dropout=0)
    plain, autocast = (metrics.anatomy(case).moments["after_forward"]["activations"] for case in result.record.cases)
    assert autocast > 1.4 * plain


def test_fit_verdicts_and_figures_that_are_kept(predict):
    rows = {
        size: predict("gpt2", backends=["fsdp"], batch_size=8, gpu_memory=size).rows()[0]
        for size in ("5GiB", "7.5GiB", "40GiB")
    }
    assert [row["fit"] for row in rows.values()] == ["does not fit", "tight", "fits"]
    assert rows["5GiB"]["status"] == "oom_device"
    assert "forward phase" in rows["5GiB"]["reason"] or "backward phase" in rows["5GiB"]["reason"]
    assert rows["5GiB"]["peak_allocated_bytes"] == pytest.approx(rows["40GiB"]["peak_allocated_bytes"], rel=0.01)


def test_auto_predicts_a_large_model_and_claims_no_time_or_loss(predict):
    if predict.server.devices:
        pytest.skip("with a GPU, auto measures")
    result = predict("codegen-2b", backends=["fsdp"], mode="auto")
    [row] = result.rows()
    assert (row["mode"], row["ranks"], row["parameters"]) == ("predicted", 8, 2_779_356_160)
    assert (row["step_seconds"], row["first_loss"], row["tokens_per_second"]) == (None, None, None)
    assert 16 * row["parameters"] / 8 < row["peak_allocated_bytes"] <= row["peak_reserved_bytes"] < 20 * GIB
    assert "predicted and not measured" in " ".join(repr(result).split())


def test_the_emulated_collectives_train_every_backend(cpu):
    result = cpu(model=SMALL, backends=ALL, ranks=1, hook={"name": "fake_process_group_on_cpu"}, tuning="library")
    for case in result.record.cases:
        [launch] = case.launches
        assert launch.status == "ok", launch.failure
        [rank] = launch.ranks
        assert 0 < rank.update.gradient_square_sum < 100
        assert rank.update.elements == pytest.approx(
            case.job.facts["parameters"] / (1 if case.backend == "ddp" else 4), rel=0.01
        )


def test_validation_reports_the_error_of_each_measured_case(predict):
    predicted = predict(model=SMALL, backends=["fsdp", "ddp"]).record
    measured = scaled(predicted, "fsdp", memory=1.25)
    measured.cases[1].status = "interrupted"
    for case in measured.cases:
        case.mode = "emulated"
    first, second = json.loads(validate.render(predicted, measured, "json"))
    assert first["error"] == pytest.approx(-0.2)
    assert (second["status"], second["error"]) == ("interrupted", None)
    assert "Over 1 of 2 cases" in validate.render(predicted, measured, "table")


def test_unsupported_settings_are_not_substituted(predict):
    result = predict(model=SMALL, backends=["ds", "fsdp"], optimizer_kernel="deepspeed", offload="optimizer")
    assert statuses(result) == {"ds": "ok", "fsdp": "unsupported"}
    assert metrics.effective(result.record.cases[0])["optimizer"] == "DeepSpeedCPUAdam"
    assert "only under ds" in by_case(result)["fsdp"]["reason"]
