# What one device can do at best: dense TFLOP/s, without sparsity. MFU is measured against these.
#
# A working folder's config/devices.yaml is laid over this file, so one line there corrects a peak:
#   Z100: {tflops: {fp16: 24.5}, source: our vendor's data sheet}
#   names       as `torch.cuda.get_device_name()` gives them. The key is a name too
#   generic_names  that several cards give. They count only with the right architecture and memory_gb
#   architecture   HIP's `gcnArchName`. A card that is not listed gets its architecture's limits
#   precision   what `precision: auto` means on this device
#   tflops      only the arithmetic that the hardware has; anything else gets a measured peak
#   triton      false where its maker does not support Triton, so that training compiles nothing
#   confidence  high: the vendor's figure; medium: one credible report; low: inferred
#   origins     the source and confidence of a peak that has its own
#   planning    what `snakelm plan` assumes until `doctor` has measured: see docs/reference/planning.md

Z100:
  names: [Z100SM, Z200SM_71, ZIFANG]
  generic_names: [Device 66a1]
  architecture: gfx906
  precision: fp16
  tflops: {fp32: 10.24, fp16: 20.48}
  memory_gb: 16
  triton: false
  source: >-
    FlagOpen/FlagPerf, training/dcu, aquila2_7B_container-in_container/config.py, for a 16 GB DCU
    that it does not name
  confidence: low
  origins: &gfx906
    fp32: {source: "half of the fp16 peak, since gfx906 packs two fp16 values", confidence: low}
  planning: &gfx906_node
    devices_per_node: 4
    usable_share: 1 # a Z100L shows 31.98 GiB
    fused_attention: false
    memory: {gb_per_second: 784, source: "the Z100L's, which is the same chip", confidence: low}
    link:
      gb_per_second: 28.4
      latency_us: 95
      source: sibadaaa/z100-vllm, measured between 4 Z100L. With PCIe ACS on it was 6.95
      confidence: medium
    network: &dcu_network
      gb_per_second: 25
      source: public DCU job scripts, which give each of 4 cards 50 Gb/s of InfiniBand
      confidence: low
Z100L:
  generic_names: [Device 66a1]
  architecture: gfx906
  precision: fp16
  tflops: {fp32: 12.25, fp16: 24.5}
  memory_gb: 32
  bandwidth_gb_per_second: 784
  triton: false
  source: >-
    sibadaaa/z100-vllm, docs/archive/hygon_z100.md: the top of the range 20.2 to 24.5, where 19.6
    was measured. The bandwidth is a measured one
  confidence: medium
  origins: *gfx906
  planning: *gfx906_node
K100:
  architecture: gfx926
  precision: fp16
  tflops: {fp32: 24.5, fp16: 100}
  memory_gb: 64
  triton: false
  source: wangzy0327/hblas-bench, DCU-bench.md, a user's copy of the vendor's figures
  confidence: low
  planning:
    fused_attention: false
    memory: {gb_per_second: 896, source: "the K100_AI's", confidence: low}
    link: &pcie4
      gb_per_second: 31
      source: PCIe 4 is assumed, at its rate in stas00/ml-engineering, network/README.md
      confidence: low
    network: *dcu_network
K100_AI:
  names: [K100AI]
  architecture: gfx928
  precision: bf16
  tflops: {fp32: 49, tf32: 98, fp16: 196, bf16: 196}
  memory_gb: 64
  bandwidth_gb_per_second: 896
  source: wangzy0327/hblas-bench, DCU-bench.md, a user's copy of the vendor's figures
  confidence: medium
  planning: {masked_attention: false, link: *pcie4, network: *dcu_network}
BW1000:
  names: [BW200, "BW200, UBB BW1000"]
  generic_names: [BW]
  architecture: gfx936
  precision: bf16
  tflops: {fp32: 60, tf32: 240, fp16: 480, bf16: 480}
  memory_gb: 64
  bandwidth_gb_per_second: 1600
  source: >-
    wangzy0327/hblas-bench, DCU-bench.md (as BW200) and HYGON-AI/hcu-train-simulator, README.md.
    That the two names mean one card is inferred
  confidence: medium
  planning: {masked_attention: false, link: *pcie4, network: *dcu_network}
BW1100:
  generic_names: [BW]
  architecture: gfx938
  precision: bf16
  tflops: {} # so MFU is against a measured ceiling, and a plan needs the doctor's figures
  memory_gb: 144
  source: no published peak was found. Public logs give the architecture, and 147,440 MiB
  confidence: low
  planning: {masked_attention: false, link: *pcie4, network: *dcu_network}

V100-16GB: &v100
  names: [V100, Tesla V100-SXM2-16GB]
  precision: fp16
  tflops: {fp32: 15.7, fp16: 125}
  memory_gb: 16
  bandwidth_gb_per_second: 900
  source: NVIDIA's V100 figures as commonly quoted, not checked against the data sheet
  confidence: medium
  planning:
    link: &link
      gb_per_second: 150
      source: stas00/ml-engineering, network/README.md, from the vendor's figures
      confidence: high
V100-32GB: {<<: *v100, names: [Tesla V100-SXM2-32GB], memory_gb: 32}
V100-PCIe-16GB: &v100_pcie
  <<: *v100
  names: [Tesla V100-PCIE-16GB]
  tflops: {fp32: 14, fp16: 112}
  planning: {link: {gb_per_second: 15.5, source: "PCIe 3, half of PCIe 4", confidence: medium}}
V100-PCIe-32GB: {<<: *v100_pcie, names: [Tesla V100-PCIE-32GB], memory_gb: 32}

A100-80GB: &a100
  names: [A100, A100 SXM, A100-SXM4-80GB]
  precision: bf16
  tflops: {fp32: 19.5, tf32: 156, fp16: 312, bf16: 312}
  memory_gb: 80
  bandwidth_gb_per_second: 2000
  source: &vendors stas00/ml-engineering, compute/accelerator/README.md, from the vendor's figures
  confidence: high
  planning:
    link: {<<: *link, gb_per_second: 300}
    network: {gb_per_second: 200, source: 200 Gb/s for each of 8 cards is assumed, confidence: low}
A100-PCIe-80GB:
  <<: *a100
  names: [A100 80GB PCIe, A100 PCIe]
  bandwidth_gb_per_second: 1940
  planning: {link: *pcie4}
A100-40GB:
  <<: *a100
  names: [A100-SXM4-40GB, A100-PCIE-40GB]
  memory_gb: 40
  bandwidth_gb_per_second: 1555
  source: stas00/ml-engineering, compute/accelerator/README.md, for the 80 GB card of the same chip
  confidence: medium
A800: &a800
  <<: *a100
  names: [A800-SXM4-80GB]
  source: &verl >-
    volcengine/verl, verl/utils/flops_counter.py, which gives the A800 and H800 the 16-bit peaks of
    the A100 and H100. The other figures are taken to be theirs too
  confidence: medium
  planning:
    link: &reduced_link {gb_per_second: 200, source: a slower NVLink is assumed, confidence: low}
A800-PCIe:
  <<: *a800
  names: [A800 80GB PCIe]
  bandwidth_gb_per_second: 1940
  planning: {link: *pcie4}

H100: &h100
  names: [H100 80GB HBM3, H100 SXM, H100 SXM5, H100 SXM5 80GB]
  precision: bf16
  tflops: {fp32: 67, tf32: 494.5, fp16: 989, bf16: 989}
  memory_gb: 80
  bandwidth_gb_per_second: 3350
  source: *vendors
  confidence: high
  planning:
    grouped_matmul: true
    link: {<<: *link, gb_per_second: 450}
    network: &fast_network
      gb_per_second: 400
      source: stas00/ml-engineering, network/README.md, as the usual top speed
      confidence: low
H100-PCIe:
  <<: *h100
  names: [H100 80GB PCIe]
  tflops: {fp32: 51, tf32: 378, fp16: 756, bf16: 756}
  bandwidth_gb_per_second: 2000
  planning: &pcie5 {grouped_matmul: true, link: {<<: *link, gb_per_second: 63}}
H100-NVL:
  <<: *h100
  names: []
  tflops: {fp32: 60, tf32: 417.5, fp16: 835.5, bf16: 835.5}
  memory_gb: 94
  bandwidth_gb_per_second: 3900
  source: >-
    public copies of NVIDIA's H100 product page, halved where it counts sparsity.
    pytorch/torchtitan, torchtitan/tools/utils.py, agrees on bf16
  planning: *pcie5
H800:
  <<: *h100
  names: [H800 SXM]
  source: *verl
  confidence: medium
  planning: &reduced_hopper {grouped_matmul: true, link: *reduced_link, network: *fast_network}
H20:
  precision: bf16
  tflops: {fp32: 44, tf32: 74, fp16: 148, bf16: 148}
  memory_gb: 96
  bandwidth_gb_per_second: 4000
  source: >-
    pytorch/torchtitan, torchtitan/tools/utils.py, and zangshuxian.com/new/674733024499207168, both
    from press reports
  confidence: medium
  planning: *reduced_hopper
H200: {<<: *h100, names: [H200 SXM], memory_gb: 141, bandwidth_gb_per_second: 4800}

MI250X:
  architecture: gfx90a
  precision: bf16
  tflops: {fp32: 23.95, fp16: 191.5, bf16: 191.5}
  memory_gb: 64
  bandwidth_gb_per_second: 1640
  source: >-
    stas00/ml-engineering, compute/accelerator/README.md, halved: PyTorch sees a card as two devices
  confidence: medium
  planning:
    link:
      gb_per_second: 175
      source: stas00/ml-engineering, network/README.md, halved. It needs the whole node in one group
      confidence: low
MI300X:
  architecture: gfx942
  precision: bf16
  tflops: {fp32: 163.4, tf32: 653.7, fp16: 1307, bf16: 1307}
  memory_gb: 192
  bandwidth_gb_per_second: 5300
  source: *vendors
  confidence: high
  planning:
    link:
      gb_per_second: 448
      source: stas00/ml-engineering, network/README.md, for all 8 cards in one group. Two get 64
      confidence: medium
    network: *fast_network
