description: The architecture of GPT-2 (124M parameters, tied embeddings)
model:
  model_type: gpt2
  n_embd: 768
  n_layer: 12
  n_head: 12
  vocab_size: 50257
  n_positions: 1024
