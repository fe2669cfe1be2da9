description: The architecture of Llama 3 70B; try it with --ranks 64
model:
  model_type: llama
  hidden_size: 8192
  intermediate_size: 28672
  num_hidden_layers: 80
  num_attention_heads: 64
  num_key_value_heads: 8
  vocab_size: 128256
  max_position_embeddings: 8192
batch_size: 1
seq_len: 4096
activation_checkpointing: true
learning_rate: 1.0e-5
