"""Predictions against GPU measurements that others published. docs/prediction.md has the table and the sources."""

import pytest

from shardbench.analysis import metrics

MISTRAL = {
    "model": {"model_type": "mistral", "sliding_window": None},
    "gpu": "a100-80",
    "precision": "pure-bf16",
    "seq_len": 4096,
    "activation_checkpointing": True,
    "optimizer_kernel": "foreach",
}
ZERO = {
    "backends": ["ds"],
    "ranks": 8,
    "batch_size": 1,
    "seq_len": 512,
    "grad_accum": 4,
    "optimizer_kernel": "foreach",
    "tuning": "library",
}
LORA = {"lora": {"r": 16, "lora_dropout": 0.1, "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}}
ROWS = {
    "ZeRO-3": (25_121_192_960, ZERO | {"deepspeed": {"zero_optimization": {"sub_group_size": 10**8}}}),
    "ZeRO-2": (36_455_174_144, ZERO | {"stage": 2}),
    "FSDP1": (36_225_939_968, MISTRAL | {"backends": ["fsdp"], "ranks": 2}),
    "FSDP1 with LoRA": (15_144_870_400, MISTRAL | LORA | {"backends": ["fsdp"], "ranks": 2}),
    "one GPU with LoRA": (26_704_571_904, MISTRAL | LORA | {"backends": ["ddp"], "ranks": 1, "batch_size": 4}),
}


@pytest.mark.parametrize("name", ROWS)
def test_a_published_peak_is_predicted(predict, name):
    published, settings = ROWS[name]
    [case] = predict("llama-3-8b", **settings).record.cases
    peak = metrics.training_peak(case)
    print(f"\n{name}: {peak / 2**30:.2f} GiB, {peak / published - 1:+.1%}")
    if formula := metrics.read_back(case).get("deepspeed_estimate_bytes"):
        print(f"DeepSpeed's formula: {formula / published - 1:+.1%}")
    # They come from older releases of every library, so this is a sanity check and no more.
    assert peak == pytest.approx(published, rel=0.12)
