description: A 3.7M-parameter Llama that trains in seconds on two CPU cores
model:
  model_type: llama
  hidden_size: 256
  intermediate_size: 704
  num_hidden_layers: 4
  num_attention_heads: 4
  vocab_size: 1024
  max_position_embeddings: 8192
# Short rows keep activations small, so that the sharded state is most of the memory.
seq_len: 32
learning_rate: 3.0e-4
steps: 5
