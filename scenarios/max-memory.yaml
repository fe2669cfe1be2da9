description: Why does max_memory not hold when T5 is trained under a device map?
model:  # T5 XL with 32 layers a side: 3.8B parameters
  model_type: t5
  d_model: 1024
  d_ff: 16384
  d_kv: 128
  num_heads: 32
  num_layers: 32
optimizer: adafactor
precision: fp32
batch_size: 1
learning_rate: 1.0e-5
cases:
  10 GiB each: {backends: [device-map], max_memory: {0: 10GiB, 1: 10GiB, cpu: 120GiB}}
  6 GiB each: {backends: [device-map], max_memory: {0: 6GiB, 1: 6GiB, cpu: 120GiB}}
