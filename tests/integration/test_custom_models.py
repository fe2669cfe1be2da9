"""Users' own models, other model kinds, optimizers and inits."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from shardbench import UserError
from shardbench.analysis import metrics
from tests import custom_models
from tests.conftest import ALL, SHARDED, SMALL, assert_all_ok, assert_losses_agree, by_case

FILE = Path(custom_models.__file__)
TRANSFORMER = {"model": f"{FILE.parent.parent}/scenarios/models.py:plain_transformer"}


def test_a_custom_model_agrees_on_every_backend_and_init(cpu):
    options = {"precision": "fp32", "learning_rate": 1e-2, "activation_checkpointing": True, "seq_len": 4}
    assert_losses_agree(
        cpu(f"{FILE}:regressor", backends=ALL, vary={"init": ["deferred", "eager", "rank0"]}, **options)
    )


def test_batch_norm_trains_in_16_bits(cpu):
    assert_all_ok(cpu(f"{FILE}:batch_normalised", backends=ALL, seq_len=16))


def test_a_custom_model_loads_sharded_safetensors_under_every_init(cpu, tmp_path):
    parts = custom_models.regressor()
    weights = list(parts["model"].state_dict().items())
    save_file(dict(weights[:3]), tmp_path / "model-1.safetensors")
    save_file(dict(weights[3:]), tmp_path / "model-2.safetensors")
    options = {
        "weights": "pretrained",
        "model_args": {"weights": tmp_path},
        "precision": "fp32",
        "seq_len": 4,
        "batch_size": 1,
    }
    result = cpu(f"{FILE}:regressor", backends=["fsdp"], vary={"init": ["deferred", "eager", "rank0"]}, **options)
    assert_losses_agree(result)
    expected = []
    for rank in range(2):
        torch.manual_seed(rank)
        expected.append(parts["loss"](parts["model"], parts["batch"](1, 4)).item())
    assert result.rows()[0]["first_loss"] == pytest.approx(sum(expected) / 2, abs=1e-5)
    assert all(row["setup_seconds"] and row["host_peak_bytes"] for row in result.rows())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("without_loss", r"returns no loss: it gives a tensor of shape \(1, 8, 50\)"),
        ("all_frozen", "nothing to train"),
        ("without_tokens", "no embedding"),
        ("not_a_model", "must return an nn.Module"),
        ("regresor", "Did you mean 'regressor'"),
    ],
)
def test_a_model_that_cannot_train_is_told_so(cpu, function, message):
    with pytest.raises(UserError, match=message):
        cpu(f"{FILE}:{function}", seq_len=8)


def test_remote_code_runs_only_when_asked(cpu, tmp_path):
    marker = tmp_path / "ran"
    (tmp_path / "own.py").write_text(
        f"import pathlib, transformers\npathlib.Path({str(marker)!r}).touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(
        json.dumps(SMALL | {"model_type": "own", "num_attention_heads": 4, "auto_map": auto_map})
    )
    with pytest.raises(UserError, match="trust_remote_code=true"):
        cpu(tmp_path, backends=["ddp"], seq_len=8)
    assert not marker.exists()
    assert_all_ok(cpu(tmp_path, backends=["ddp"], seq_len=8, trust_remote_code=True))
    assert marker.exists()


@pytest.mark.parametrize(
    "model",
    [
        {"model_type": "t5", "num_layers": 1, "d_model": 32, "d_ff": 64, "vocab_size": 128},
        SMALL | {"model_type": "bert", "num_attention_heads": 4},
    ],
    ids=["encoder-decoder", "masked"],
)
def test_other_kinds_of_language_model_agree(cpu, model):
    assert_losses_agree(cpu(model=model, backends=ALL, precision="fp32", dropout=0))


def test_sgd_agrees_and_sharded_adafactor_says_that_it_differs(cpu):
    result = cpu(
        model=SMALL,
        backends=["fsdp", "fsdp2", "ddp"],
        precision="fp32",
        learning_rate=1e-2,
        vary={"optimizer": ["sgd", "adafactor"]},
    )
    rows = by_case(result)
    assert [row["status"] for row in rows.values()] == ["ok", "ok", "ok", "ok", "unsupported", "ok"]
    assert rows["fsdp2 optimizer=sgd"]["final_loss"] == pytest.approx(rows["ddp optimizer=sgd"]["final_loss"], abs=1e-5)
    assert "fsdp optimizer=adafactor: Flat shards hide each matrix" in repr(result)


def test_only_deferred_set_up_shrinks_as_ranks_grow(predict):
    options = TRANSFORMER | {"model_args": {"width": 512, "layers": 8, "vocabulary": 1024}}
    result = predict(backends=SHARDED, vary={"init": ["deferred", "eager"], "ranks": [4, 16]}, **options)
    assert_all_ok(result)
    peaks = {name: row["setup_peak_bytes"] for name, row in by_case(result).items()}
    for backend in SHARDED:
        assert peaks[f"{backend} init=deferred ranks=16"] < 0.8 * peaks[f"{backend} init=deferred ranks=4"]
        # An eager rank holds every weight once, however many ranks there are.
        assert peaks[f"{backend} init=eager ranks=16"] >= (2 if backend == "ds" else 4) * result.rows()[0]["parameters"]
    engaged = [metrics.read_back(case)["zero_init"] for case in result.record.cases if case.backend == "ds"]
    assert engaged == [True, True, False, False]
