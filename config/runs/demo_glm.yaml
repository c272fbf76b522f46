# A two-layer GLM on the State of the Union addresses: 200 steps, a few minutes on 2 CPU cores.
# It then fills blanks on 2 ranks.
model: {family: glm, layers: 2, hidden_size: 128, heads: 4, seq_length: 128, init_std: 0.04}
data: {dataset: sotu, split: "90,10"}
train:
  steps: 200
  global_batch_size: 8
  lr: 1.5e-3 # at the GPT-2 demo's 3e-3, this model learns no more than word counts
  min_lr: 3.0e-4
  warmup_steps: 20
  precision: fp32
  eval_every: 50
  eval_batches: 8
  save_every: 50
inference:
  tensor: 2
  prompts:
    - The Congress of the [MASK] has passed [MASK] for the people.
    - We must work together to [gMASK]
  max_new_tokens: 20
  temperature: 0.8
  top_k: 40
