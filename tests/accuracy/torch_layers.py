"""A model of torch's own layers, which reach attention, dropout and norms by other paths than transformers does."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, width=1024, vocabulary=32000):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 16, 4 * width, batch_first=True) for _ in range(2)
        )
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, input_ids, labels):
        length = input_ids.size(1)
        mask = torch.ones(length, length, dtype=torch.bool, device=input_ids.device).triu(1)
        hidden = self.embedding(input_ids)
        for block in self.blocks:
            hidden = block(hidden, mask)
        log_probabilities = self.head(self.norm(hidden)).log_softmax(-1)
        return -log_probabilities.gather(-1, labels.unsqueeze(-1)).float().mean()


def build():
    return Model()
