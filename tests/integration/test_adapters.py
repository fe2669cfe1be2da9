"""LoRA and QLoRA."""

import importlib.util

import pytest

from shardbench import UserError
from shardbench.analysis import metrics
from tests.conftest import ALL, SMALL, assert_all_ok, assert_losses_agree, statuses

LORA = {"lora": {"r": 4, "target_modules": ["q_proj", "v_proj"]}, "learning_rate": 1e-2}
needs_bitsandbytes = pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="needs the qlora extra")


def test_lora_agrees_and_frozen_weights_get_no_gradient(cpu):
    result = cpu(model=SMALL, backends=ALL, precision="fp32", **LORA)
    assert_losses_agree(result)
    adapters = 2 * 2 * (2 * 4 * 64)  # in two layers, two targets of two matrices
    for case in result.record.cases:
        share = 4 * adapters // (1 if case.backend == "ddp" else 2)
        assert metrics.read_back(case)["weight_bytes"]["trainable float32"] == share
        assert metrics.breakdown(case).moments["before_update"]["gradients"] == share
    assert "weights, frozen float32" in result.explain()


@needs_bitsandbytes
def test_qlora_agrees_where_it_can_run(cpu):
    result = cpu(model=SMALL, backends=ALL, quantize="nf4", **LORA)
    assert_losses_agree(result, within=2e-3)
    assert [name for name, status in statuses(result).items() if status != "ok"] == ["fairscale"]
    assert "zero.Init did not engage" in repr(result)


@needs_bitsandbytes
def test_predicted_4_bit_weights_take_a_quarter_of_the_room(predict):
    result = predict(backends=["ds", "fsdp", "fsdp2"], ranks=2, vary={"quantize": ["none", "nf4"]}, **LORA)
    assert_all_ok(result)
    frozen = [metrics.read_back(case)["weight_bytes"]["frozen bfloat16"] for case in result.record.cases]
    in_blocks = 4 * (4 * 256 * 256 + 3 * 256 * 704)
    assert [plain - packed for plain, packed in zip(frozen[:3], frozen[3:], strict=True)] == [1.5 * in_blocks / 2] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": {"target_modules": "query"}}, "linear layers are down_proj"),
        ({"quantize": "nf4"}, "nothing to train"),
        ({"lora": {"rank": 4}}, "Unknown key 'lora.rank'"),
    ],
)
def test_bad_adapter_settings_are_refused(cpu, options, message):
    with pytest.raises(UserError, match=message):
        cpu(model=SMALL, **options)
