# For CPUs:
#   docker build -t lockstep .
# For NVIDIA GPUs:
#   docker build -t lockstep:cuda --build-arg CUDA=ON \
#       --build-arg BUILD_BASE=nvidia/cuda:12.8.1-devel-ubuntu24.04 \
#       --build-arg BASE=nvidia/cuda:12.8.1-runtime-ubuntu24.04 .
#
# Both bases must be the same release of Debian or Ubuntu. CUDA 12.8 is the oldest that compiles for Blackwell,
# and CUDA 13 would need driver 580. The `runtime` base holds NCCL, which the `base` one lacks.
ARG BASE=debian:12-slim
ARG BUILD_BASE=${BASE}

FROM ${BUILD_BASE} AS build
WORKDIR /source
COPY scripts/setup scripts/setup-xgrammar scripts/
# For a mirror of PyPI, which has xgrammar.
ARG PIP_INDEX_URL
RUN scripts/setup
COPY . .
ARG CUDA=OFF
# Such as "90a". Empty builds for every card that Lockstep supports.
ARG CUDA_ARCHITECTURES=
RUN cmake -B build -G Ninja -DLOCKSTEP_CUDA="$CUDA" \
        ${CUDA_ARCHITECTURES:+"-DCMAKE_CUDA_ARCHITECTURES=$CUDA_ARCHITECTURES"} \
    && cmake --build build --target package \
    && mkdir /package && mv build/lockstep_*.deb /package

FROM ${BASE}
# curl is for health probes under mutual TLS, where the kubelet's own have no certificate to show.
RUN --mount=type=bind,from=build,source=/package,target=/package \
    apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends /package/*.deb curl \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*.bin /var/cache/apt/archives/*.deb \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /nonexistent lockstep \
    && install -d -o lockstep -g lockstep /models
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
ENV HF_HUB_CACHE=/models
# NCCL then shares memory through /dev/shm. Its other way needs CAP_SYS_NICE, and before 2.26.5 has no fallback.
ENV NCCL_CUMEM_HOST_ENABLE=0
EXPOSE 50051 8000
ENTRYPOINT ["lockstep"]
CMD ["serve", "--grpc-listen=0.0.0.0:50051", "--http-listen=0.0.0.0:8000"]
