# LiBai's GPT-2 recipe: 30M parameters on one node of 4 Z100 (16 GB).
# 10,000 steps take about 0.35 hours at the recipe's published 129.55 samples/s.
needs_accelerators: true # where there are too few, the workflow plans and rehearses it
model:
  family: gpt2
  layers: 6
  hidden_size: 384
  heads: 16
  ffn_size: 1536
  seq_length: 1024
  dropout: 0.1
  residual_dropout: 0.0
data: {dataset: oscar}
train:
  steps: 10000
  global_batch_size: 16
  micro_batch_size: 4
  lr: 1.5e-4
  min_lr: 1.5e-6
  precision: fp16
  loss_scale_window: 2000
  eval_every: 1000
  save_every: 5000
parallel: {data: 4}
inference: {prompts: ["The meaning of life is"], top_p: 0.9}
