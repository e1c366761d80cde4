# From the repository's root: docker build -f deploy/Dockerfile -t rlvitals .
FROM python:3.12.11-slim-bookworm AS base
ENV PATH=/opt/rlvitals/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
RUN useradd --uid 10001 --user-group --create-home rlvitals \
    && install -d -o rlvitals -g rlvitals -m 700 /data
ENTRYPOINT ["rlvitals"]

FROM base AS build
ARG EXTRAS=postgres,wandb
WORKDIR /src
COPY pyproject.toml README.md ./
COPY metrics_core metrics_core
COPY service service
COPY dashboards dashboards
RUN python -m venv /opt/rlvitals && /opt/rlvitals/bin/pip install ".[$EXTRAS]"

FROM build AS demo
# Give PyTorch's index of CPU wheels. The default wheel also works, but brings gigabytes of CUDA.
ARG TORCH_INDEX_URL
RUN /opt/rlvitals/bin/pip install ${TORCH_INDEX_URL:+--index-url=$TORCH_INDEX_URL} torch==2.13.0
USER 10001:10001
CMD ["demo", "--exit"]

# Last, so that it is the default target.
FROM base AS sidecar
COPY --from=build /opt/rlvitals /opt/rlvitals
# A folder inside the volume, so that the sidecar owns it even where root owns the volume.
ENV RLVITALS_HOST=0.0.0.0 RLVITALS_PORT=9747 RLVITALS_DATA_DIR=/data/rlvitals
USER 10001:10001
VOLUME /data
EXPOSE 9747
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD no_proxy=127.0.0.1 python -c "import sys, urllib.request as r; r.urlopen(sys.argv[1])" \
    "http://127.0.0.1:$RLVITALS_PORT/healthz"
CMD ["serve"]
