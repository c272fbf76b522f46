# The steps under `--sdm conda`: the oldest supported stack, on CPUs.
channels: [conda-forge]
dependencies:
  - python=3.10
  - pytorch=2.10.*=cpu*
  - numpy=2.2.6
  - pip=26.2.1
  - pip:
      - filelock==3.32.5
      - gguf==0.19.0
      - gigatoken==0.10.0
      - huggingface_hub==2.8.0
      - jinja2==3.1.6
      - matplotlib==3.10.9
      - nltk==3.10.4
      - orjson==3.13.0
      - psutil==7.2.2
      - pyarrow==25.0.1
      - pydantic==2.14.4
      - pyyaml==6.0.5
      - rensa==0.5.0
      - requests==2.34.2
      - rich==15.0.0
      - safetensors==0.8.0
      - sentencepiece==0.2.3
      - tokenizers==0.23.3
      - typer==0.29.1
      - zstandard==0.25.0
