# From the repository's root, with BuildKit:
#   docker build -f deploy/Dockerfile --build-arg DEVICE=cuda13 -t sapwood:cuda13 .

# cpu, cuda12, cuda13 or rocm.
ARG DEVICE=cpu

FROM python:3.12-slim-bookworm AS cpu
# These bring PyTorch and Triton. The gpu extra is not installed, since it could replace them.
FROM pytorch/pytorch:2.13.0-cuda12.6-cudnn9-runtime AS cuda12
FROM pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime AS cuda13
FROM rocm/pytorch:rocm10.0_ubuntu24.04_py3.12_pytorch_release_2.13.0 AS rocm

FROM ${DEVICE} AS base
ENV PIP_BREAK_SYSTEM_PACKAGES=1 PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1

FROM base AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ python3-dev
COPY pyproject.toml CMakeLists.txt README.md LICENSE /source/
COPY csrc /source/csrc
COPY src /source/src
RUN python3 -m pip wheel --no-deps --wheel-dir /wheels /source

FROM base AS installed
ARG DEVICE
ARG EXTRAS=cluster,redis,vision
# Triton compiles a launcher in C for each kernel, as it runs.
RUN if [ "$DEVICE" != cpu ]; then \
      apt-get update \
      && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev \
      && rm -rf /var/lib/apt/lists/* \
      && python3 -c "import torch, triton"; \
    fi
RUN --mount=from=build,source=/wheels,target=/wheels \
    python3 -m pip install "$(echo /wheels/*.whl)[$EXTRAS]" \
    && python3 -c "import sapwood.backends.cpu.executor"
# The cache is where vLLM's image has it, and any user may reach it.
RUN mkdir -p /root/.cache/huggingface \
    && chmod a+x /root /root/.cache \
    && chmod 1777 /root/.cache/huggingface
# PyTorch needs USER when an id has no name.
ENV HF_HOME=/root/.cache/huggingface HOME=/tmp USER=sapwood
COPY deploy/entrypoint.py deploy/healthcheck.py /opt/sapwood/
WORKDIR /opt/sapwood

# It stays root: Runpod's volumes are root's, and an endpoint cannot choose its user.
FROM installed AS runpod
RUN python3 -m pip install "runpod>=1.12,<2"
COPY deploy/runpod/handler.py /opt/sapwood/
ENTRYPOINT ["python3", "/opt/sapwood/handler.py"]

FROM installed AS server
USER 10001:10001
EXPOSE 8000
# The first start may have a large model to download.
HEALTHCHECK --interval=15s --timeout=10s --start-period=30m \
    CMD ["python3", "/opt/sapwood/healthcheck.py"]
ENTRYPOINT ["python3", "/opt/sapwood/entrypoint.py"]
