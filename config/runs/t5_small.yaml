# FlagPerf's T5-small case: the released model learns to summarise news, on one node of 8 devices.
# An epoch is 1,122 steps: 0.1 hours at the 875 samples/s published for 8 A100, where it took
# 32 GiB of each. On smaller cards, lower micro_batch_size: the global batch stays the same.
needs_accelerators: true # where there are too few, the workflow plans and rehearses it
model:
  family: t5
  layers: 6
  hidden_size: 512
  heads: 8
  ffn_size: 2048
  seq_length: 1024
  target_length: 128
  vocab_size: 32128
  dropout: 0.1
weights: hf://google-t5/t5-small
tokenizer: hf://google-t5/t5-small
data:
  dataset: cnn_dailymail
  pairs: {prefix: "summarize: "}
train:
  epochs: 3
  target_rouge1: 40.5
  global_batch_size: 256
  micro_batch_size: 32
  seed: 0
  lr: 5.0e-5
  decay: linear
  weight_decay: 0.0
  clip_grad_norm: 0.0
  precision: tf32 # fp32 on a device without it
  eval_batches: all
parallel: {data: 8}
sweep: {layouts: [1x1, 1x8, 2x8]}
inference:
  dtype: fp32
  greedy: true
  max_new_tokens: 127
  prompts:
    - >-
      summarize: The city council voted on Tuesday to reopen the old river bridge, which has been
      closed since a flood damaged two of its piers three years ago. Repairs will begin in May and
      cost 12 million dollars. Shop owners on both banks said that their trade had fallen by half.
