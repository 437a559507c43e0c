# PyTorch's wheel brings CUDA and NCCL, so a node needs only NVIDIA's driver and container toolkit.
FROM python:3.14-slim

# KubeRay's probes use wget, and Ray stops processes through ps. Triton compiles its GPU launchers with gcc.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev procps wget \
    && rm -rf /var/lib/apt/lists/*
COPY . /app
WORKDIR /app
RUN infra/install.sh training

RUN useradd --uid 1000 --home-dir /tmp distrec
ENV HOME=/tmp NUMBA_CACHE_DIR=/tmp/numba NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000
CMD ["distrec", "--help"]
