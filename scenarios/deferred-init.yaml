description: How much does deferred init save for a custom model, and does QLoRA under ZeRO-3 get it?
model: models.py:plain_transformer
learning_rate: 1.0e-5
cases:
  eager: {backends: [ds, fsdp2], init: eager}
  rank0: {backends: [ds, fsdp2], init: rank0}
  deferred: {backends: [ds, fsdp2], init: deferred}
  qlora through trainer:
    model: {model_type: llama}  # Llama 2 7B
    backends: [ds]
    driver: trainer
    batch_size: 1
    lora: {r: 8, lora_alpha: 16, lora_dropout: 0.1}
    quantize: nf4
    offload: all
    activation_checkpointing: true
    grad_clip: 1.0
    tuning: library
