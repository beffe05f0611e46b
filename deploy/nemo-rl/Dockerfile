# NeMo-RL with a Megatron-Core policy, on EFA, with Crossdock in place of DeepEP. docs/deployment.md is the guide.
# Build it with build-image; the context is the repository's root. pins.json explains each pin.
# THIS FILE HAS NEVER BEEN BUILT. The scripts that it calls are tested on small stand-ins.

# Crossdock's wheels, and the workers' environments, on the base for which NeMo-RL's lock was made.
FROM nvcr.io/nvidia/cuda-dl-base:25.05-cuda12.9-devel-ubuntu24.04 AS builder
ENV PATH=/opt/tools/bin:$PATH \
    NEMO_RL_VENV_DIR=/opt/ray_venvs \
    TORCH_CUDA_ARCH_LIST=9.0 \
    UV_LINK_MODE=copy \
    UV_PYTHON=/usr/bin/python3
COPY scripts/install-packages /opt/source/scripts/
RUN /opt/source/scripts/install-packages build python
COPY deploy/nemo-rl/tools.txt /opt/crossdock/
RUN /usr/bin/python3 -m venv /opt/tools && pip install --no-cache-dir --no-deps --requirement /opt/crossdock/tools.txt

COPY deploy/nemo-rl/pins.json deploy/nemo-rl/pins.py deploy/nemo-rl/nemo_project.py /opt/crossdock/
RUN /opt/crossdock/pins.py fetch nemo-rl /opt/NeMo-RL && /opt/crossdock/nemo_project.py floor /opt/NeMo-RL /usr/bin/python3

COPY . /opt/source/
RUN /opt/source/deploy/nemo-rl/build-wheels /opt/source /opt/wheels
# The cache saves compiling Transformer Engine again when only Crossdock has changed. MAX_JOBS limits that build.
ARG MAX_JOBS
RUN --mount=type=cache,target=/root/.cache/uv /opt/source/deploy/nemo-rl/build-workers /opt/NeMo-RL /opt/wheels

FROM nvcr.io/nvidia/pytorch:26.02-py3@sha256:bbc2b67e2533edd63ff1496bb1ed00a00338cdc1478af6c1a0bf9f4b369977e7
COPY deploy/nemo-rl/pins.json deploy/nemo-rl/pins.py deploy/nemo-rl/install-fabric /opt/crossdock/
RUN /opt/crossdock/install-fabric /

COPY --from=builder /usr/local/cuda/ /opt/cuda-12/
COPY --from=builder /opt/tools/bin/uv /usr/local/bin/
COPY --from=builder /opt/wheels/ /opt/wheels/
COPY --from=builder /opt/NeMo-RL/ /opt/NeMo-RL/
COPY --from=builder /opt/ray_venvs/ /opt/ray_venvs/
COPY deploy/nemo-rl/ /opt/crossdock/

# The base's LD_LIBRARY_PATH names its own PyTorch's libraries, which must not reach the workers' PyTorch.
# The fabric's variables are not set here: they come from the profile, on the node.
ENV PATH=/opt/venv/bin:/opt/crossdock:/opt/amazon/efa/bin:$PATH \
    LD_LIBRARY_PATH=/opt/amazon/efa/lib:/opt/amazon/ofi-nccl/lib:/opt/amazon/openmpi/lib:/usr/local/cuda/compat/lib:/usr/local/nvidia/lib:/usr/local/nvidia/lib64 \
    OPAL_PREFIX=/opt/amazon/openmpi \
    NEMO_RL_DIR=/opt/NeMo-RL \
    NEMO_RL_VENV_DIR=/opt/ray_venvs \
    WORKER_CUDA_HOME=/opt/cuda-12 \
    UV_PYTHON_DOWNLOADS=never \
    RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 \
    RAY_USAGE_STATS_ENABLED=0 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    VLLM_NO_USAGE_STATS=1
RUN --mount=type=cache,target=/root/.cache/uv --mount=from=builder,source=/opt/tools,target=/opt/tools \
    PATH=/opt/tools/bin:$PATH UV_LINK_MODE=copy \
    /opt/crossdock/install-driver /usr/bin/python3 /opt/venv /opt/NeMo-RL /opt/Megatron-LM /opt/wheels

RUN --network=none /opt/crossdock/verify-image
