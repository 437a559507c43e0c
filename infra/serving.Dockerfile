# Without Ray, DeepSpeed or CUDA.
FROM python:3.14-slim

ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY . /app
WORKDIR /app
RUN infra/install.sh serving

RUN useradd --uid 1000 --home-dir /tmp distrec
ENV HOME=/tmp NUMBA_CACHE_DIR=/tmp/numba
USER 1000
EXPOSE 8000
CMD ["distrec", "--help"]
