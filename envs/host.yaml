# The host that runs Snakemake, without PyTorch. It installs on glibc 2.17 (CentOS 7):
#     micromamba create --prefix DIR --file envs/host.yaml && DIR/bin/pip install --no-deps -e .
channels: [conda-forge]
dependencies:
  - python=3.12
  # PyPI's wheels of these need glibc 2.28.
  - greenlet=3.5.6
  - libparquet=25.0.0
  - matplotlib-base=3.10.9
  - numpy=2.5.4
  - pandas=3.0.6
  - pyarrow-core=25.0.0
  - scikit-learn=1.9.1
  - scipy=1.18.1
  - pip=26.2.1
  - pip:
      - --prefer-binary
      - docker==7.2.0
      - filelock==4.7.0
      - gguf==0.19.0
      - huggingface_hub==2.8.0
      - jinja2==3.1.6
      - mlflow==3.18.2
      - nltk==3.10.4
      - orjson==3.13.0
      - psutil==7.2.2
      - pydantic==2.14.4
      - pyyaml==6.0.5
      - requests==2.34.2
      - rich==15.0.0
      - safetensors==0.8.0
      - sentencepiece==0.2.0
      - snakemake==9.27.2
      - snakemake-executor-plugin-slurm==2.8.0
      - snakemake-executor-plugin-slurm-jobstep==0.6.1
      - tokenizers==0.23.3
      - typer==0.29.5
      - zstandard==0.26.0
