# From the repository's root:
#   docker build -f docker/Dockerfile -t egowatch .
#   docker build -f docker/Dockerfile -t egowatch:gpu --build-arg TORCH=cu130 .
FROM python:3.12-slim AS build

# cpu, or a CUDA version. The CUDA wheels bundle their libraries, so the host needs only a driver.
ARG TORCH=cpu
WORKDIR /source
COPY constraints.txt pyproject.toml README.md LICENSE ./
COPY egowatch egowatch
RUN pip install --no-cache-dir --constraint constraints.txt uv \
    && uv venv /opt/egowatch \
    && uv pip install --python /opt/egowatch --no-cache --compile-bytecode \
        --torch-backend "$TORCH" --constraint constraints.txt '.[oidc,postgres,registry]'

FROM python:3.12-slim

RUN useradd --uid 10001 --create-home egowatch \
    && install --directory --owner egowatch /data
COPY --from=build /opt/egowatch /opt/egowatch
# Cache compiled kernels on the volume, so that a new container does not compile them again.
ENV PATH=/opt/egowatch/bin:$PATH NUMBA_CACHE_DIR=/data/.cache/numba
USER 10001
WORKDIR /data
VOLUME /data
ENTRYPOINT ["egowatch"]
CMD ["--help"]
