# The demo on 8 ranks, with every kind of parallelism at once. CPU ranks will do.
model: {family: gpt2, layers: 2, hidden_size: 128, heads: 4, ffn_size: 512, seq_length: 128}
data: {dataset: sotu, split: "90,10"}
train:
  steps: 200
  global_batch_size: 8
  micro_batch_size: 2
  lr: 3.0e-3
  min_lr: 3.0e-4
  warmup_steps: 10
  precision: fp32
  recompute: true
  eval_every: 50
  eval_batches: 8
  save_every: 50
parallel: {data: 2, tensor: 2, pipeline: 2, zero: 1}
inference:
  tensor: 2
  prompts: ["The Congress", "We must work together to"]
  max_new_tokens: 40
  temperature: 0.8
  top_k: 40
