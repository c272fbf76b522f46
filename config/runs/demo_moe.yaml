# A four-layer Mixtral on the State of the Union addresses, with 2 of 8 experts for each token. Its
# 4 ranks divide the experts, and each sample's tokens. CPU ranks will do: 200 steps, a few minutes.
model:
  family: llama
  layers: 4
  hidden_size: 128
  heads: 4
  kv_heads: 2
  ffn_size: 128
  seq_length: 128
  experts: 8
  experts_per_token: 2
data: {dataset: sotu, split: "90,10"}
tokenizer: {train_bpe: 2048}
train:
  steps: 200
  global_batch_size: 16
  optimizer: muon
  lr: 7.0e-3
  warmup_steps: 20
  decay: wsd
  precision: fp32
  eval_every: 50
  eval_batches: 8
  save_every: 50
parallel: {data: 2, expert: 2, context: 2, zero: 1}
inference:
  tensor: 2
  prompts: ["The Congress", "We must work together to"]
  max_new_tokens: 40
  temperature: 0.8
  top_k: 40
