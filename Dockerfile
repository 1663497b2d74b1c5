# The base can be any glibc Linux image with Python 3.11 or later and its venv module.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
# The package extras to install, such as "s3".
ARG EXTRAS=""
# The processor levels to compile kernels for. A container uses the highest level that its host supports.
ARG CPU_LEVELS=""
ENV PATH=/opt/layerserve/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY service service
RUN python3 -m venv /opt/layerserve \
    && pip install --only-binary :all: --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}" \
    && pip uninstall --yes pip setuptools
RUN LAYERSERVE_KERNEL_CACHE=/opt/layerserve/kernels layerserve compile-kernels --portable ${CPU_LEVELS} \
    && chmod -R a+rX /opt/layerserve/kernels

FROM ${BASE}
LABEL org.opencontainers.image.title="layerserve" \
      org.opencontainers.image.description="Serves TensorFlow.js and Keras models, with no TensorFlow"
COPY --from=build /opt/layerserve /opt/layerserve
# Group 0 also has write access, for platforms that run a container as an arbitrary user.
RUN useradd --uid 10001 --gid 0 --no-create-home --home-dir /tmp layerserve \
    && install -d -o layerserve -g 0 -m 770 /data
ENV PATH=/opt/layerserve/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    LAYERSERVE_HOST=:: \
    LAYERSERVE_PORT=8501 \
    LAYERSERVE_STORE=/data \
    LAYERSERVE_CPU_LEVEL=auto \
    LAYERSERVE_KERNEL_CACHE=/opt/layerserve/kernels:/tmp/kernels
USER 10001
# The server writes only to these directories, so the root file system can be read-only.
VOLUME ["/data", "/tmp"]
EXPOSE 8501
HEALTHCHECK --interval=10s --timeout=3s --start-period=60s CMD ["python3", "-m", "layerserve.health_check"]
ENTRYPOINT ["layerserve", "serve"]
