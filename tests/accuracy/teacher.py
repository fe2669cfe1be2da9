"""A model whose peak is in a pass under torch.inference_mode."""

import torch
import transformers
from torch import nn


class Distilled(nn.Module):
    def __init__(self, is_frozen):
        super().__init__()
        sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4, "num_attention_heads": 8}
        self.student = nn.Linear(64, 64)
        self.teacher = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=1000, **sizes))
        self.teacher.requires_grad_(not is_frozen)

    def forward(self, tokens):
        with torch.inference_mode():
            target = self.teacher(tokens, use_cache=False).last_hidden_state[..., :64]
        glance = self.teacher(tokens[:1, :8], use_cache=False).last_hidden_state
        return self.student(target.clone()).float().square().mean() + glance.float().mean()


def build(is_frozen=True):
    return {
        "model": Distilled(is_frozen),
        "batch": lambda rows, length: torch.ones(rows, length, dtype=torch.long),
        "loss": lambda model, tokens: model(tokens),
    }
