description: What do accelerate and Trainer change, against a plain loop?
model: {model_type: gpt2, n_embd: 1600, n_layer: 48, n_head: 25}  # GPT-2 XL
backends: [ds, fsdp, fsdp2]
cases:
  native: {driver: native}
  accelerate: {driver: accelerate}
  trainer: {driver: trainer}
