# Qwen3-30B-A3B's shape and tokenizer, from random weights: 30.5B parameters, of which a token
# passes 3.3B, on 8 nodes of 8 BW1000 (64 GB). It has been planned, and has not run.
# 100 steps read the sample corpus about once. A model worth having needs far more of both.
# A checkpoint takes 366 GB. Expert parallelism needs fast links between a node's cards, and the
# device table assumes PCIe, on which a layout without it is predicted to be faster. So run the
# doctor on your nodes, and then `snakelm plan --search`.
needs_accelerators: true # where there are too few, the workflow plans and rehearses it
model:
  family: llama
  layers: 48
  hidden_size: 2048
  heads: 32
  kv_heads: 4
  head_dim: 128
  qk_norm: true
  ffn_size: 6144 # of a dense layer, of which it has none
  experts: 128
  experts_per_token: 8
  expert_ffn_size: 768
  rope_theta: 1000000
  norm_epsilon: 1e-6
  seq_length: 4096
  vocab_size: 151936
data: {dataset: oscar}
tokenizer: hf://Qwen/Qwen3-30B-A3B-Base
train:
  steps: 100
  global_batch_size: 512
  micro_batch_size: 1
  lr: 3e-4
  min_lr: 3e-5
  warmup_steps: 10
  eval_every: 50
  eval_batches: 1
  save_every_minutes: 60
  keep_checkpoints: 2
parallel: {data: 16, expert: 8, pipeline: 4, zero: 1}
export_dtype: bf16
inference: {tensor: 2, prompts: ["The meaning of life is"], top_p: 0.9}
