# LiBai's GPT2-13B recipe: 13.1B parameters on 24 nodes of 4 Z100 (16 GB).
# 1,300 steps take about 7.6 hours at the recipe's published 2.27 samples/s.
# A checkpoint takes 157 GB.
needs_accelerators: true # where there are too few, the workflow plans and rehearses it
model:
  family: gpt2
  layers: 64
  hidden_size: 4096
  heads: 32
  ffn_size: 16384
  seq_length: 1024
  dropout: 0.1
  residual_dropout: 0.0
data: {dataset: oscar}
train:
  steps: 1300
  global_batch_size: 48
  micro_batch_size: 2
  lr: 1.5e-4
  min_lr: 1.5e-6
  precision: fp16
  loss_scale_window: 2000
  recompute: true
  eval_every: 250
  eval_batches: 4
  save_every_minutes: 60
  keep_checkpoints: 2
parallel: {data: 6, tensor: 4, pipeline: 4, zero: 1}
inference: {tensor: 4, prompts: ["The meaning of life is"], top_p: 0.9}
