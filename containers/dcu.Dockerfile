# For Hygon DCUs. BASE is the vendor's PyTorch image with DTK 26.04 or later, whose torch is kept.
# It has no default, since sites get it from different registries.
ARG BASE

# A stage of its own, so that pip's settings, which may hold a password, stay out of the image.
FROM ${BASE} AS packages
ARG PYTHON=python3
COPY . /tmp/kit
RUN PIP_CONFIG_FILE=/tmp/kit/pip.conf "$PYTHON" /tmp/kit/install.py /opt/snakelm/packages

FROM ${BASE}
COPY --from=packages /opt/snakelm/packages /opt/snakelm/packages
ENV PYTHONPATH=/opt/snakelm/packages${PYTHONPATH:+:$PYTHONPATH}
