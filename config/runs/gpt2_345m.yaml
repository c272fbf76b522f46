# Megatron's 345M example on one node of 4 Z100 (16 GB).
# Its micro-batch of 8 and 500,000 steps are cut down, to fit without fused attention and to end
# within a day: about 20 hours at a predicted 20% MFU.
needs_accelerators: true # where there are too few, the workflow plans and rehearses it
model:
  family: gpt2
  layers: 24
  hidden_size: 1024
  heads: 16
  ffn_size: 4096
  seq_length: 1024
  dropout: 0.1
data: {dataset: oscar}
train:
  steps: 7500
  global_batch_size: 64
  micro_batch_size: 4
  lr: 1.5e-4
  min_lr: 1.0e-5
  warmup_steps: 75
  precision: fp16
  recompute: true
  eval_every: 500
  save_every: 500
parallel: {data: 4, zero: 1}
inference: {prompts: ["The meaning of life is"], top_p: 0.9}
