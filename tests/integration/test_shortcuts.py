"""A prediction leaves out work that repeats. Its figures must be those of a trace that leaves out nothing."""

import json

import pytest

from shardbench.analysis import metrics
from shardbench.simulation import trace
from tests.conftest import ALL, SMALL, assert_all_ok

FULL_TRACE = {"name": "take_no_shortcuts"}


def ranks_of(result):
    assert_all_ok(result)
    return {case.name: metrics.trusted_ranks(case)[0] for case in result.record.cases}


def assert_same_figures(predict, scenario="tiny", **options):
    """Returns whether each case left out micro-batches."""
    short = ranks_of(predict(scenario, **options))
    full = ranks_of(predict(scenario, hook=FULL_TRACE, **options))
    for name, rank in short.items():
        ours, theirs = rank.training, full[name].training
        assert ours.peak_allocated_bytes == pytest.approx(theirs.peak_allocated_bytes, rel=1e-3), name
        assert ours.peak_reserved_bytes == pytest.approx(theirs.peak_reserved_bytes, rel=0.02), name
        assert rank.effective == full[name].effective, name
        assert rank.anatomy.collectives == full[name].anatomy.collectives, name
        time, full_time = rank.step_time, full[name].step_time
        assert time.seconds == pytest.approx(full_time.seconds, rel=0.01), name
        assert (time.bound, time.model_flops) == (full_time.bound, full_time.model_flops), name
        for shares in ("parts", "phases"):
            assert getattr(time, shares) == pytest.approx(getattr(full_time, shares), abs=0.01 * time.seconds), name
    return [trace.Repeat in map(type, trace.unpack(rank.step_trace)) for rank in short.values()]


def test_micro_batches_that_repeat_are_left_out(predict):
    assert all(assert_same_figures(predict, model=SMALL, backends=ALL, grad_accum=7))


@pytest.mark.parametrize("driver", ["accelerate", "trainer"])
def test_the_drivers_pass_over_them_too(predict, driver):
    assert all(assert_same_figures(predict, model=SMALL, backends=["ds", "fsdp2"], grad_accum=6, driver=driver))


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["native", "accelerate", "trainer"])
@pytest.mark.parametrize(
    "keys",
    [
        {"backends": ["ds", "fsdp", "fsdp2", "ddp"], "activation_checkpointing": True},
        {"backends": ["fsdp", "fsdp2", "ddp"], "accumulation": "no_sync"},
        {"backends": ["ds"], "vary": {"stage": [1, 2]}},
        {"backends": ["ds", "fsdp2"], "offload": "all"},
        {"backends": ["ds", "fsdp2"], "lora": {"r": 8}, "task": "dpo", "gpu": "l40s"},
    ],
    ids=str,
)
def test_a_large_model_is_the_same_without_them(predict, driver, keys):
    options = {"model": {"num_hidden_layers": 3}, "batch_size": 1, "seq_len": 2048, "grad_accum": 12}
    assert all(assert_same_figures(predict, "llama-3-8b", driver=driver, **options, **keys))


def write_model(folder, rows="4", extra="pass"):
    (folder / "model.py").write_text(f"""
import torch

KEPT = []

def build():
    def make_batch(batch_size, seq_len):
        KEPT.append(None)
        return torch.ones({rows}, 4096)

    def loss(model, batch):
        output = model(batch)
        {extra}
        return output.square().mean()

    return dict(model=torch.nn.Linear(4096, 4096), batch=make_batch, loss=loss)
""")
    return f"{folder}/model.py:build"


def test_a_model_that_keeps_something_of_each_micro_batch_is_traced_in_full(predict, tmp_path):
    model = write_model(tmp_path, rows="1024", extra="KEPT.append(output.detach())")
    assert assert_same_figures(predict, model, backends=["ddp"], grad_accum=9) == [False]


def test_batches_of_different_shapes_are_all_traced(predict, tmp_path):
    model = write_model(tmp_path, rows="4096 if len(KEPT) % 6 == 5 else 4")
    assert assert_same_figures(predict, model, backends=["ddp"], grad_accum=8) == [False]


@pytest.mark.parametrize(("backend", "tuning"), [("ds", "matched"), ("ds", "library"), ("fsdp2", "matched")])
def test_the_same_step_is_recorded_with_shared_slices(predict, backend, tuning):
    # 53 ranks divide no weight, so slices are padded, and some are empty.
    options = {"model": {"num_hidden_layers": 1}, "backends": [backend], "ranks": 53, "tuning": tuning}
    short = ranks_of(predict(**options))[backend]
    full = ranks_of(predict(hook=FULL_TRACE, **options))[backend]
    assert trace.unpack(short.step_trace) == trace.unpack(full.step_trace)
    assert (short.steps, short.anatomy) == (full.steps, full.anatomy)


LINEAR_ATTENTION = {
    "model_type": "qwen3_5_text", "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 512, "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
}  # fmt: skip
MAMBA = {"model_type": "mamba", "hidden_size": 512, "num_hidden_layers": 3, "vocab_size": 512}


def assert_scans_are_replayed_exactly(predict, folder, is_replayed=True, **keys):
    (folder / "job.yaml").write_text(json.dumps({"model": LINEAR_ATTENTION, "batch_size": 2, "seq_len": 300} | keys))
    short = ranks_of(predict(folder / "job.yaml", hook={"name": "count_replayed_scans"}))
    full = ranks_of(predict(folder / "job.yaml", hook=FULL_TRACE))
    for name, rank in short.items():
        assert bool(rank.replayed_scans) == is_replayed, name
        assert rank.steps == full[name].steps, name
        # The timeline also shows the order in which a dropped graph's tensors go.
        ours, theirs = (each.anatomy.model_dump(exclude={"timeline"}) for each in (rank, full[name]))
        assert ours == theirs, name
        assert rank.step_time.seconds == pytest.approx(full[name].step_time.seconds, rel=0.01), name
        assert rank.step_time.model_flops == full[name].step_time.model_flops, name


@pytest.mark.parametrize("keys", [{}, {"activation_checkpointing": True, "lora": {"r": 8}}], ids=str)
def test_one_layers_scan_is_replayed_for_the_others(predict, tmp_path, keys):
    assert_scans_are_replayed_exactly(predict, tmp_path, backends=["fsdp2"], **keys)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"backends": ALL},
        {"backends": ALL, "activation_checkpointing": True, "grad_accum": 2},
        {"backends": ["ds", "fsdp"], "driver": "trainer", "activation_checkpointing": True},
        {"backends": ["ddp", "fsdp2"], "precision": "fp32", "seq_len": 256, "batch_size": 1},
        {"backends": ["ddp"], "precision": "fp16", "padding": 0.25},
        {"backends": ["fsdp2"], "task": "dpo", "lora": {"r": 8}},
        {"backends": ["ddp"], "lora": {"r": 8, "target_modules": ["in_proj_b"]}},
        {"backends": ["fsdp2"], "model": LINEAR_ATTENTION | {"model_type": "qwen3_next", "num_experts": 16}},
        {"backends": ["ds", "fsdp2", "ddp"], "model": MAMBA, "seq_len": 40, "lora": {"target_modules": ["in_proj"]}},
        {"backends": ["ddp"], "model": MAMBA, "seq_len": 40, "is_replayed": False},
        {"backends": ["fsdp2"], "activation_offload": True, "is_replayed": False},
        {"backends": ["fsdp2"], "activation_checkpointing": "selective", "is_replayed": False},
    ],
    ids=lambda keys: str({key: value["model_type"] if key == "model" else value for key, value in keys.items()}),
)
def test_scans_are_the_same_in_any_job(predict, tmp_path, keys):
    assert_scans_are_replayed_exactly(predict, tmp_path, **keys)


@pytest.mark.slow
@pytest.mark.parametrize(
    "extra",
    [
        "inner.gradient_checkpointing_enable({'use_reentrant': True})",
        "with torch.inference_mode(): inner.model(batch)",
        "kept = inner.model(batch).last_hidden_state.sum(); kept.backward(retain_graph=True)",
        # Its backward pass never runs.
        "inner.model(batch[:, :150])",
    ],
)
def test_scans_are_the_same_in_a_loop_of_the_users_own(predict, tmp_path, extra):
    (tmp_path / "model.py").write_text(f"""
import torch, transformers

def build():
    def loss(model, batch):
        inner = getattr(model, "module", model)
        {extra}
        return model(batch, labels=batch).loss

    config = transformers.AutoConfig.for_model(**{LINEAR_ATTENTION}, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config)
    return dict(model=model, batch=lambda rows, length: torch.ones(rows, length, dtype=torch.long), loss=loss)
""")
    assert_scans_are_replayed_exactly(predict, tmp_path, model=f"{tmp_path}/model.py:build", backends=["ddp"], ranks=1)


@pytest.mark.parametrize("tensor_parallel", [1, 2])
def test_the_optimizer_records_the_same_step_with_one_search_for_strided_shards(predict, tensor_parallel):
    options = {"model": SMALL, "backends": ["fsdp2"], "ranks": 4, "tensor_parallel": tensor_parallel}
    short = ranks_of(predict(**options))["fsdp2"]
    full = ranks_of(predict(hook=FULL_TRACE, **options))["fsdp2"]
    assert (short.steps, short.step_trace) == (full.steps, full.step_trace)
