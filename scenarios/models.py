"""The custom models of the built-in scenarios. They are also examples to start from."""

import torch
from torch import nn
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


def plain_transformer(width: int = 4096, layers: int = 24, vocabulary: int = 32000) -> dict[str, object]:
    """Plain torch, with its own batches and loss. It is built as usual: shardbench does the deferring."""
    blocks = [Block(width) for _ in range(layers)]
    model = nn.Sequential(nn.Embedding(vocabulary, width), *blocks, nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def batch(batch_size: int, seq_len: int) -> torch.Tensor:
        return torch.randint(vocabulary, (batch_size, seq_len + 1))

    def loss(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())

    return {"model": model, "batch": batch, "loss": loss, "block_class": Block}


class TwoExperts(nn.Module):
    """The MLPs of two models, mixed by a learnt gate. Every token passes through both."""

    def __init__(self, first: nn.Module, config: LlamaConfig) -> None:
        super().__init__()
        self.experts = nn.ModuleList([first, LlamaMLP(config)])
        self.mixer = nn.Linear(config.hidden_size, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.lerp(self.experts[0](x), self.experts[1](x), self.mixer(x).sigmoid())


def merged_llamas(**sizes: int) -> nn.Module:
    """Two 7B Llamas that share their attention: 11B parameters."""
    model = LlamaForCausalLM(LlamaConfig(**sizes))
    for layer in model.model.layers:
        layer.mlp = TwoExperts(layer.mlp, model.config)
    return model
