description: The architecture of Salesforce CodeGen-2B (2.8B parameters)
model:
  model_type: codegen
  n_embd: 2560
  n_layer: 32
  n_head: 32
  rotary_dim: 64
  vocab_size: 51200
  n_positions: 2048
  tie_word_embeddings: false
learning_rate: 1.0e-5
