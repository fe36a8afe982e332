# docker build -f docker/Dockerfile -t fairray:0.1.0-cpu .
# docker build -f docker/Dockerfile -t fairray:0.1.0-cuda --build-arg DEVICE=cuda .
ARG DEVICE=cpu

FROM python:3.11.14-slim-bookworm AS base
# Ray's VM launcher reaches other nodes, and copies files into the container, with ssh and rsync.
# train.compile needs a C++ compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client rsync \
    && rm -rf /var/lib/apt/lists/*
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /opt/fairray
COPY constraints.txt ./

# torch has a layer of its own, since it is most of the image and seldom changes.
FROM base AS torch-cpu
# uv knows where PyTorch keeps its CPU wheels.
RUN pip install uv==0.13.8 \
    && uv pip install --system --no-cache --constraint constraints.txt --no-deps --torch-backend=cpu \
        torch torchvision \
    && pip uninstall --yes uv

# These wheels bring CUDA's libraries, so the host needs only NVIDIA's driver and container toolkit.
FROM base AS torch-cuda
RUN pip install --constraint constraints.txt torch torchvision
# GKE mounts the driver's libraries here, and tells the loader nothing.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM torch-${DEVICE}
COPY LICENSE pyproject.toml README.md ./
COPY fairray fairray
RUN pip install --constraint constraints.txt '.[server]' && pip check && rm -rf build fairray fairray.egg-info

RUN useradd --create-home --uid 1000 --user-group --shell /bin/bash fairray
# A number, so that Kubernetes can tell that it is not root.
USER 1000:1000
ENV HOME=/home/fairray
WORKDIR /home/fairray
# Without this file in its home, Ray's head asks cloud-metadata addresses where it runs.
# The folders are made here so that what is mounted on or in them is this user's.
RUN echo '{}' > ray_bootstrap_config.yaml && mkdir .cache .ray
# With usage statistics off, Ray still posts one report. This address is no URL, so it goes nowhere.
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=nowhere \
    RAY_AUTH_MODE=token \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    HF_HUB_DISABLE_TELEMETRY=1 \
    AWS_EC2_METADATA_DISABLED=true
# Ray would give a stopped job three seconds to close its records and send its last checkpoint.
ENV RAY_JOB_STOP_WAIT_TIME_S=120
CMD ["fairray", "--help"]
