# From the repository's root: docker build -f deploy/Dockerfile -t eigenfold .
ARG PYTHON_VERSION=3.11

FROM python:${PYTHON_VERSION}-slim AS build
# Such as [anndata,tables], for inputs other than Zarr and .npy.
ARG EXTRAS=""
COPY . /source
RUN python -m venv /opt/eigenfold && /opt/eigenfold/bin/pip install --no-cache-dir "/source${EXTRAS}"

FROM python:${PYTHON_VERSION}-slim
# Compiled kernels are cached by CPU type, so the image names one that all its hosts can run:
# x86-64-v3 needs AVX2, x86-64-v4 needs AVX-512, and generic runs anywhere, Arm included.
ARG CPU=x86-64-v3
ENV PATH=/opt/eigenfold/bin:$PATH \
    NUMBA_CACHE_DIR=/opt/eigenfold/kernels \
    NUMBA_CPU_NAME=${CPU} \
    NUMBA_CPU_FEATURES="" \
    PYTHONUNBUFFERED=1 \
    HOME=/tmp
COPY --from=build /opt/eigenfold /opt/eigenfold
COPY deploy/warm.py /opt/eigenfold/warm.py
RUN python /opt/eigenfold/warm.py \
    && chmod -R a+rX /opt/eigenfold/kernels \
    && useradd --uid 10001 --no-create-home --home-dir /tmp eigenfold \
    && install -d -o 10001 /store
USER 10001
WORKDIR /tmp
EXPOSE 50051 9090
CMD ["eigenfold", "--help"]
