# Your machines. On a DCU cluster, `partition` and `runtime.image` are often all that is needed.

partition: null # null: Slurm's default. A class of nodes may have its own
account: null
qos: null

# What the steps run in, with or without a cluster. With nothing set, it is Snakemake's own Python.
runtime:
  image: null # such as /cluster/images/pytorch-dtk26.04.sif
  # python: /opt/vendor/bin/python3 # the vendor's Python, in the image or instead of one
  # env_script: /opt/dtk/env.sh # sourced first, inside the image if there is one
  # modules: [apptainer] # or, without an image, [compiler/dtk/26.04]
  # mounts: [/cluster/corpora:ro]
  # variables:
  #   NCCL_SOCKET_IFNAME: ib0
  #   NCCL_IB_HCA: mlx5_0
  #   HSA_FORCE_FINE_GRAIN_PCIE: 1

# Classes of node, under names of your choice. Each takes all the keys shown under `default`.
nodes:
  cpu: {} # no devices. Give it a partition if that of the devices refuses jobs without any
  default:
    device: Z100 # an entry of config/devices.yaml, which runs are planned for
    count: 4 # devices in a node
    # partition: dcu # also account and qos
    # gres: dcu:z100 # where the profile's dcu or gpu is not enough
    # time_limit_minutes: 1440 # of one attempt. By default all that Slurm allows, up to a day
    # cpus_per_task: 8 # by default a device's share of the node, up to 8
    # memory_gb_per_task: 24 # by default worked out from the model and the layout
    # exclusive: true # for steps that use all of a node's devices
    # exclude: [node17, "node[30-32]"]
    # numa_nodes: [0, 1, 2, 3] # binds each rank to the NUMA node of its device, with numactl
  large:
    device: Z100L
    count: 8
  k100_ai:
    device: K100_AI
    count: 8
  bw1000:
    device: BW1000
    count: 8

placement:
  cpu_steps: cpu # decompress, preprocess, convert
  device_steps: default # pretrain, sweeps, gemm_profile, inference, evaluate
  # Other classes for the device steps of some runs.
  runs: {glm_130b: large, t5_small: large, llama_7b: k100_ai, qwen3_30b_a3b: bw1000}

stop_margin_minutes: 15 # training saves and stops this long before a job's time limit
doctor_from_nodes: 4 # a run of this many nodes is preceded by a short `doctor` job

mirrors:
  pypi: null # a package index, for pip
  hub: null # a Hugging Face endpoint

# All nodes must share these, and the working folder. $VARIABLES and ~ are expanded.
folders:
  data: data # downloads and token files
  results: results # with checkpoints. If it is elsewhere, results/ becomes a link to it
  cache: null # images and packages. null: DATA/cache
  # Once any of the three is moved, pip, the hub and Apptainer keep their caches there too.
  # Your hub token stays where it is.

quota_gb: null # what the data and results folders may hold together. A run that would pass it is refused
