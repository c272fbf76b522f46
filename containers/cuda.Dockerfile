# For NVIDIA GPUs. BASE has PyTorch 2.10 or later for CUDA, and that torch is kept.
ARG BASE=pytorch/pytorch:2.10.0-cuda12.8-cudnn9-runtime

# A stage of its own, so that pip's settings, which may hold a password, stay out of the image.
FROM ${BASE} AS packages
ARG PYTHON=python3
COPY . /tmp/kit
RUN PIP_CONFIG_FILE=/tmp/kit/pip.conf "$PYTHON" /tmp/kit/install.py /opt/snakelm/packages

FROM ${BASE}
COPY --from=packages /opt/snakelm/packages /opt/snakelm/packages
ENV PYTHONPATH=/opt/snakelm/packages${PYTHONPATH:+:$PYTHONPATH}
