# Other people's results, which results/report.html sets beside yours. None was measured here.
# Their MFU is not copied: it is worked out from `model`, the throughput and config/devices.yaml.
# An entry in a working folder's copy of this file adds to these, or replaces one with its key.

libai-gpt2:
  title: LiBai, GPT-2
  run: gpt2
  model: {layers: 6, hidden_size: 384, heads: 16, seq_length: 1024, vocab_size: 50304}
  device: Z100
  devices: 4
  layout: DP 4
  precision: fp16
  p_train: 129.55 # LiBai's total_throughput includes fetching data
  source: >-
    The training log in the DCU recipe for LiBai's GPT-2. The model is that of Oneflow-Inc/libai at
    b6051989, configs/gpt2_pretrain.py

libai-gpt2-13b:
  title: LiBai, GPT2-13B
  run: gpt2_13b
  # LiBai pads the vocabulary to a multiple of 128 x TP.
  model: {layers: 64, hidden_size: 4096, heads: 32, seq_length: 1024, vocab_size: 50688}
  device: Z100
  devices: 96
  layout: DP 6 x TP 4 x PP 4, ZeRO-1
  precision: fp16
  p_train: 2.27
  source: The training log in the DCU recipe for LiBai's GPT2-13B on Slurm

flagperf-t5-merged: &t5
  title: FlagPerf, T5-small, as first merged
  run: t5_small
  model:
    family: t5
    layers: 6
    hidden_size: 512
    heads: 8
    seq_length: 1024
    target_length: 128
    vocab_size: 32128
  device: A100-SXM4-40GB
  devices: 8
  layout: 1x8
  precision: tf32
  e2e_time: 996.11
  p_whole: 338
  p_train: 398
  p_core: 400.26
  scores: {rouge1: 41.12, rouge2: 18.84, rougeL: 29.15, rougeLsum: 38.32}
  stated_mfu: 0.118
  source: FlagOpen/FlagPerf at 14bbdc0c, training/nvidia/t5_small-pytorch/README.md, and pull request 201
  note: >-
    Its MFU counts 6N. Its table says fp32, and its review that the products ran in TF32. It timed
    p_core without synchronising the device

flagperf-t5-1x1: &latest
  <<: *t5
  title: FlagPerf, T5-small
  devices: 1
  layout: 1x1
  e2e_time: 3317
  p_whole: 96.9
  p_train: 111.5
  p_core: 111.9
  scores: {rouge1: 41.47, rouge2: 19.06, rougeL: 29.39, rougeLsum: 38.66}
  stated_mfu: null
  source: FlagOpen/FlagPerf at 1b5a0303, training/nvidia/t5_small-pytorch/README.md
  note: >-
    Its table says fp32. TF32 is assumed, as in the first version. It timed p_core without
    synchronising the device

flagperf-t5-1x8:
  <<: *latest
  devices: 8
  layout: 1x8
  e2e_time: 549.5
  p_whole: 659.6
  p_train: 871.8
  p_core: 875.1
  scores: {rouge1: 41.09, rouge2: 18.83, rougeL: 29.14, rougeLsum: 38.29}

flagperf-t5-2x8:
  <<: *latest
  devices: 16
  layout: 2x8
  e2e_time: 353.9
  p_whole: 1129.9
  p_train: 1694.3
  p_core: 1706.6
  scores: {rouge1: 40.89, rouge2: 18.68, rougeL: 28.98, rougeLsum: 38.10}
