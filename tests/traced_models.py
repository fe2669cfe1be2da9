"""Custom models that test the limits of a prediction."""

import torch
from torch import nn


class BranchesInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.tanh() if (gradient != 0).any() else gradient


class Branching(nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.branch = branch
        self.mix = nn.Linear(64, 64)

    def forward(self, rows):
        rows = self.mix(rows)
        # This branch is no guess: the mask takes only its shape from the activations.
        assert torch.ones_like(rows[..., 0]).all()
        if self.branch == "backward":
            return BranchesInBackward.apply(rows)
        # Real activations always take the costly side, and zeros never do.
        if self.branch == "none" or (rows != 0).any():
            return rows.repeat(1, 1, 32).tanh()
        return rows


def branching(branch):
    return {
        "model": Branching(branch),
        "batch": lambda rows, length: torch.randn(rows, length, 64),
        "loss": lambda model, batch: model(batch).float().square().mean(),
    }


class Enormous(nn.Module):
    """Each weight takes 1 TiB, and is made in another way."""

    def __init__(self):
        super().__init__()
        width = 1 << 19
        self.layer = nn.Linear(width, width, bias=False)
        self.drawn = nn.Parameter(torch.randn(width, width) * 0.02)
        self.zeros = nn.Parameter(torch.zeros(width, width))

    def forward(self, rows):
        return (self.layer(rows) @ self.drawn @ self.zeros).float().mean()


def enormous():
    return {"model": Enormous(), "batch": lambda rows, length: torch.randn(rows, 1 << 19)}


def mostly_frozen():
    """Only the second of four layers trains, so the second of four ranks has all of the optimizer's state."""
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False).requires_grad_(index == 1) for index in range(4)))
    return {
        "model": model,
        "batch": lambda rows, length: torch.randn(rows, 2048),
        "loss": lambda model, batch: model(batch).float().square().mean(),
    }
