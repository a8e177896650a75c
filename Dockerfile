# One image for a single container and for every node of a cluster. See docs/cluster.md.
FROM python:3.12-slim

# g++ also links each shard's library at start-up. KubeRay's probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends g++ wget && rm -rf /var/lib/apt/lists/*

# For CPUs alone, build with --build-arg EXTRAS=
ARG EXTRAS=[cuda]
COPY pyproject.toml README.md /source/
COPY native /source/native
COPY engine_worker /source/engine_worker
COPY deployments /source/deployments
RUN pip install --no-cache-dir "ray[serve]==2.61.0" "/source${EXTRAS}"

RUN useradd --create-home shardserve && install -d -o shardserve /home/shardserve/.cache
USER shardserve
WORKDIR /home/shardserve
ENV RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0
# GKE mounts the node's NVIDIA driver here, and does not add it to the linker's cache.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
EXPOSE 8000
CMD ["shardserve", "serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--host", "0.0.0.0"]
