# A two-layer GPT-2 on the State of the Union addresses: 200 steps, a few minutes on 2 CPU cores.
model: {family: gpt2, layers: 2, hidden_size: 128, heads: 4, ffn_size: 512, seq_length: 128}
data: {dataset: sotu, split: "90,5,5"}
train:
  steps: 200
  global_batch_size: 8
  lr: 3.0e-3
  min_lr: 3.0e-4
  warmup_steps: 10
  precision: fp32
  eval_every: 50
  eval_batches: 8
  save_every: 50
evaluate: {test_tokens: 30000, tensor: 1}
inference:
  tensor: 2
  prompts: ["The Congress", "We must work together to"]
  max_new_tokens: 40
  temperature: 0.8
  top_k: 40
