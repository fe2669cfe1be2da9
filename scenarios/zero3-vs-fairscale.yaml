description: Why does fairscale take three times the memory of ZeRO-3 on CodeGen-2B with offload?
model: {model_type: codegen, n_embd: 2560, n_layer: 32, n_head: 32, rotary_dim: 64, vocab_size: 51200}
ranks: 3
seq_len: 8  # one short sentence
precision: fp16
offload: all
activation_checkpointing: true
learning_rate: 1.0e-5
tuning: library
cases:
  ZeRO-3: {backends: [ds]}
  fairscale as one unit: {backends: [fairscale], wrap: root}
  fairscale by size: {backends: [fairscale], wrap: 1e8}  # auto_wrap's default, which no block reaches
  fairscale by block: {backends: [fairscale], wrap: block}
