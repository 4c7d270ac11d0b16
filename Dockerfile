# One image for every tier and for batch jobs, on CPUs and GPUs alike.
# Another base must have apt, and `python` and `pip` of Python 3.11 or later, with its headers.
ARG BASE_IMAGE=python:3.12-slim
FROM $BASE_IMAGE

# The compiler stays in the image, as Triton builds its launchers at run time. procps is for
# sending a tier SIGUSR1, since it is not process 1. The font has the Chinese, Japanese and Korean
# characters that many PDFs do not embed.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev procps tini fonts-wqy-microhei \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /src

# pip's usual torch brings CUDA and Triton. An index of CPU builds makes a far smaller image.
ARG TORCH_INDEX_URL
COPY constraints.txt ./
RUN pip install --constraint constraints.txt ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch

COPY . .
# An install succeeds without the CPU kernels, but an image should not.
RUN pip install --constraint constraints.txt '.[parquet,s3,gs,http]' \
    && python -c "from tandem_compute.native.library import usable_builds; assert usable_builds()" \
    && useradd --uid 10001 --user-group --home-dir /tmp tandem \
    && install --directory --owner tandem --group tandem /models

# torch asks for the user's name, which an arbitrary user id does not have.
ENV HOME=/tmp USER=tandem HF_HUB_CACHE=/models
# Some clusters mount the GPU's driver here, and do not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
WORKDIR /tmp
EXPOSE 8000 50051
ENTRYPOINT ["tini", "--", "tandem"]
CMD ["serve", "--host=0.0.0.0"]
