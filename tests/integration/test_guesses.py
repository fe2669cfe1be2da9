"""A prediction that may have missed the costlier side of a branch never says that the job fits."""

import pytest

from tests.conftest import SMALL

MODEL = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.small, self.large = how, nn.Linear(64, 64), nn.Linear(64, 4096)
        nn.init.trunc_normal_(self.large.weight)
        self.is_initialised = how == "constructor" and bool(self.large.weight.abs().sum() > 0)

    def takes_large_side(self, x):
        if self.how == "caught":
            try:
                return x.abs().max().item() > 0
            except Exception:
                return False
        if self.how == "collective":
            count = torch.ones((), device=x.device)
            torch.distributed.all_reduce(count)
            return bool(count > 1)
        if self.how == "chance":
            return bool(torch.rand([]) < 0.1)
        return self.is_initialised or self.how == "always"

    def forward(self, x):
        x = self.small(x)
        if self.takes_large_side(x):
            return self.large(x).mean()
        return x.mean() + 0 * sum(map(torch.sum, self.parameters()))

def build(how):
    return {"model": Model(how), "batch": lambda rows, length: torch.randn(rows, length, 64)}
"""


def test_no_kind_of_guess_gives_fits(predict, tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    kinds = ["always", "constructor", "caught", "collective", "chance"]
    result = predict(f"{tmp_path}/model.py:build", backends=["fsdp2"], gpu="l4", vary={"model_args.how": kinds})
    assert [(row["status"], row["fit"]) for row in result.rows()] == [("ok", "fits")] + [("ok", None)] * 4


def test_a_model_that_skips_layers_at_random_is_predicted_with_all_of_them(predict):
    model = {"model_type": "opt", "ffn_dim": 128, "num_attention_heads": 4, "word_embed_proj_dim": 64}
    model |= {key: value for key, value in SMALL.items() if key != "intermediate_size"}
    result = predict(backends=["fsdp2"], seq_len=512, vary={"model": [model, model | {"layerdrop": 0.9}]})
    plain, dropping = (row["peak_allocated_bytes"] for row in result.rows())
    assert dropping == pytest.approx(plain)
    assert "skips layers at random" in " ".join(repr(result).split())
