"""Models as users write them."""

import torch
from torch import nn


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(3))
        self.scale = nn.Parameter(torch.randn(32))
        self.head = nn.Linear(32, 1)
        nn.init.trunc_normal_(self.head.weight, std=0.5)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x * self.scale)


def regressor(weights=None):
    return {
        "model": Regressor(),
        "batch": lambda batch_size, seq_len: {
            "x": torch.randn(batch_size, seq_len, 32),
            "y": torch.ones(batch_size, seq_len, 1),
        },
        "loss": lambda model, batch: (model(batch["x"]) - batch["y"]).float().square().mean(),
        "weights": weights,
    }


def without_loss():
    return nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))


def all_frozen():
    return without_loss().requires_grad_(False)


def without_tokens():
    return Regressor()


def not_a_model():
    return 5


def batch_normalised():
    layers = (nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.GELU()) for _ in range(3))
    return {
        "model": nn.Sequential(*layers),
        "batch": lambda batch_size, seq_len: torch.randn(batch_size * seq_len, 32),
        "loss": lambda model, batch: (model(batch).float() - 1).square().mean(),
    }
