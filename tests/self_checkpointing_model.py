"""A model function that turns activation checkpointing on, as many training scripts do."""

from transformers import LlamaConfig, LlamaForCausalLM


def build():
    config = LlamaConfig(
        hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, vocab_size=64
    )
    model = LlamaForCausalLM(config)
    model.gradient_checkpointing_enable()
    return model
