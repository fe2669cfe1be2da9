description: Why does LoRA on an 11B model load under ZeRO-3 and then run out of memory in forward?
model: models.py:merged_llamas
lora: {r: 16, target_modules: [q_proj, v_proj]}
precision: fp16
seq_len: 2048
init: eager
tuning: library
gpu_memory: 32GiB
cases:
  2 ranks: {backends: [ds], ranks: 2}
  4 ranks: {backends: [ds], ranks: 4}
  8 ranks: {backends: [ds], ranks: 8}
  2 ranks checkpointed: {backends: [ds], ranks: 2, activation_checkpointing: true, init: deferred}
