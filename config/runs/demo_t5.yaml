# The released T5-small learns to write a paragraph's first sentence from the rest of it, on the
# State of the Union addresses: 12 steps, about two minutes on 2 CPU cores, after a 240 MB download.
model:
  family: t5
  layers: 6
  hidden_size: 512
  heads: 8
  ffn_size: 2048
  seq_length: 128
  target_length: 32
  vocab_size: 32128
weights: hf://google-t5/t5-small
tokenizer: hf://google-t5/t5-small
data:
  dataset: sotu
  split: "90,10"
  pairs: {lead_sentences: 1, prefix: "summarize: "}
train:
  steps: 12
  global_batch_size: 8
  lr: 3.0e-4
  decay: linear
  precision: fp32
  eval_batches: 4
inference:
  tensor: 2
  greedy: true
  prompts:
    - >-
      summarize: Our roads and bridges are wearing out. Farmers cannot bring their crops to market,
      and workers lose hours in traffic. I ask the Congress to pass a highway bill this year.
    - "translate English to German: The state of our union is strong."
