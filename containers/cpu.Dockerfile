# For CPUs. BASE has Python 3.10 or later. If it has PyTorch too, it is kept as it is.
ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS torch
ARG PYTHON=python3
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# The compiler is for snakelm's CPU kernels. Without it the steps run more slowly, and say so.
RUN if "$PYTHON" -c 'import importlib.util as u; raise SystemExit(bool(u.find_spec("torch")))'; then \
        (apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev) || true; \
        "$PYTHON" -m pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0; \
    fi

# A stage of its own, so that pip's settings, which may hold a password, stay out of the image.
FROM torch AS packages
ARG PYTHON=python3
COPY . /tmp/kit
RUN PIP_CONFIG_FILE=/tmp/kit/pip.conf "$PYTHON" /tmp/kit/install.py /opt/snakelm/packages

FROM torch
COPY --from=packages /opt/snakelm/packages /opt/snakelm/packages
ENV PYTHONPATH=/opt/snakelm/packages${PYTHONPATH:+:$PYTHONPATH}
