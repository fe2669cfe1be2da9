"""A case that does not fit gets advice, and following the first advice, as it is printed, makes it fit."""

import random
import re
import shlex

import pytest

from shardbench.documents import merge
from shardbench.errors import UserError
from shardbench.planning.flags import command_line_settings
from shardbench.report import summary

MODEL = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 2, "num_attention_heads": 16}
DEEP = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 6}
WIDE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
EXPERTS = {
    "model_type": "mixtral", "hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 20,
    "num_local_experts": 16, "num_key_value_heads": 4,
}  # fmt: skip
START = {"model": MODEL | {"vocab_size": 1000}, "backends": "fsdp2", "ranks": 8, "batch_size": 1, "gpu_memory": "8GiB"}
# Each case, and what the first advice has to change.
OVERFLOWS = {
    "logits": ({"model": {"vocab_size": 64000}, "seq_len": 8192}, {"loss"}),
    "activations": ({"model": DEEP, "seq_len": 32768}, {"activation_checkpointing"}),
    "experts that ZeRO-3 gathered": (
        {"model": EXPERTS, "backends": "ds", "ranks": 64, "seq_len": 1024, "gpu_memory": "6GiB"},
        {"activation_checkpointing"},
    ),
    "batch": ({"batch_size": 16, "seq_len": 4096, "activation_checkpointing": True}, {"batch_size", "grad_accum"}),
    "attention matrices": ({"attention": "eager", "seq_len": 8192}, {"attention"}),
    "replicated state": ({"model": WIDE, "backends": "ddp"}, {"backends"}),
    "low stage": (
        {"model": WIDE | {"num_hidden_layers": 4}, "backends": "fairscale", "stage": 1, "gpu_memory": "9GiB"},
        {"stage"},
    ),
    "sharded state": ({"model": WIDE, "backends": "ds", "ranks": 2, "gpu_memory": "6GiB"}, {"offload"}),
    "bucket": ({"backends": "ds", "tuning": "library", "precision": "fp32", "gpu_memory": "5GiB"}, {"deepspeed"}),
    "set-up": ({"model": DEEP | {"hidden_size": 4096}, "init": "eager", "ranks": 64, "gpu_memory": "4GiB"}, {"init"}),
    "one GPU": ({"model": WIDE, "backends": "ddp", "ranks": 1}, {"backends", "offload"}),
}  # fmt: skip


def words(text):
    return " ".join(text.split())


def first_advice(result):
    """The flags of the first advice that `explain` prints, as keywords."""
    printed = words(result.explain().partition("What to try")[2])
    arguments = shlex.split(re.search(r"`(--[^`]+)`", printed)[1])
    pairs = zip(arguments[::2], arguments[1::2], strict=True)
    return command_line_settings([value if flag == "--set" else f"{flag[2:]}={value}" for flag, value in pairs])


@pytest.mark.parametrize("kind", OVERFLOWS)
def test_following_the_first_advice_makes_it_fit(predict, kind):
    options, keys = OVERFLOWS[kind]
    options = merge(START, options)
    before = predict(**options)
    assert before.rows()[0]["status"] == "oom_device"
    change = first_advice(before)
    assert change.keys() == keys
    assert predict(**merge(options, change)).rows()[0]["status"] == "ok"


def test_backends_with_one_cause_get_one_line_under_the_table(predict):
    result = predict(**merge(START, OVERFLOWS["logits"][0]) | {"backends": ["fsdp", "fsdp2"]})
    table = words(summary.render([result.record]))
    assert "To make fsdp and fsdp2 fit, try `--set loss=chunked`. By an estimate" in table
    assert "kernels=liger" in table
    assert words(result.explain()).count("Logits and their gradients") == 1


@pytest.mark.slow
def test_advice_reaches_a_fit_in_random_cases(predict):
    choose = random.Random(0).choice
    fitted = []
    while len(fitted) < 20:
        hidden = choose([1024, 2048, 4096])
        model = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "num_hidden_layers": choose([3, 6])}
        options = {
            "model": MODEL | model | {"vocab_size": choose([32000, 128000])},
            "backends": choose(["ds", "fairscale", "fsdp", "fsdp2", "ddp"]),
            "stage": choose([2, 3, 3]),
            "ranks": choose([1, 2, 4, 8]),
            "batch_size": choose([1, 2, 8]),
            "seq_len": choose([512, 4096, 16384]),
            "grad_accum": choose([1, 2]),
            "activation_checkpointing": choose([False, True]),
            "tuning": choose(["matched", "library"]),
            "lora": choose([None, None, {"r": 16}]),
            "gpu_memory": choose(["12GiB", "16GiB", "24GiB"]),
        }
        try:
            before = predict(**options)
        except UserError:
            continue
        if before.rows()[0]["status"] == "oom_device":
            fitted.append(predict(**merge(options, first_advice(before))).rows()[0]["status"] == "ok")
    assert sum(fitted) >= 18
