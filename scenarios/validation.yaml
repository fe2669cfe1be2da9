description: The grid that `shardbench validate` predicts and measures; every case fits an 80 GB GPU
learning_rate: 1.0e-5
# Ordered so that a run which is cut short has still seen every model and backend.
cases:
  gpt2 x2:
    model: &gpt2 {model_type: gpt2}
    backends: [ds, fairscale, fsdp, fsdp2, ddp]
    ranks: 2
    batch_size: 8
  codegen-2b x8:
    model: &codegen {model_type: codegen, n_embd: 2560, n_layer: 32, n_head: 32, rotary_dim: 64, vocab_size: 51200}
    ranks: 8
  llama-8b x64 checkpointed:
    model: &llama
      model_type: llama
      hidden_size: 4096
      intermediate_size: 14336
      num_hidden_layers: 32
      num_attention_heads: 32
      num_key_value_heads: 8
      vocab_size: 128256
      max_position_embeddings: 8192
    ranks: 64
    batch_size: 1
    seq_len: 4096
    activation_checkpointing: true
  gpt2-xl x16 offloaded:
    model: &xl {model_type: gpt2, n_embd: 1600, n_layer: 48, n_head: 25}
    ranks: 16
    offload: all
    activation_checkpointing: true
  gpt2 x4 fp32:
    model: *gpt2
    backends: [ds, fsdp2]
    ranks: 4
    precision: fp32
    optimizer_kernel: foreach
  gpt2-xl x4 fp16:
    model: *xl
    backends: [ds, fairscale]
    ranks: 4
    precision: fp16
  llama-8b x8 pure-bf16:
    model: *llama
    backends: [fsdp, fsdp2]
    ranks: 8
    precision: pure-bf16
  codegen-2b x3 stage 2:
    model: *codegen
    backends: [ds, fsdp]
    ranks: 3
    stage: 2
    grad_accum: 2
