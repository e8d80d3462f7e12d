# In the repository's root:
#   docker build -f deploy/Dockerfile -t psenet .
#   docker build -f deploy/Dockerfile -t psenet --build-arg BASE=IMAGE .    for GPUs
#   docker build -f deploy/Dockerfile -t psenet-etcd --target etcd .        for kubernetes/etcd.yaml

# Debian or Ubuntu, with Python 3.10 or later as `python`. If it has a Paddle, such as a GPU build, that is kept.
ARG BASE=python:3.11-slim-bookworm

FROM debian:bookworm-slim AS etcd
RUN apt-get update \
    && apt-get install --yes --no-install-recommends etcd-server \
    && rm -rf /var/lib/apt/lists/*
USER 10001
ENTRYPOINT ["etcd"]

FROM ${BASE}
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home --home-dir /work psenet

# pip compiles what it installs. Python's own images come without bytecode, which the user could not write.
RUN --mount=type=bind,target=/source,rw \
    cpu=$(python -c 'import importlib.util; print("" if importlib.util.find_spec("paddle") else "cpu,")') \
    && python -m pip install --no-cache-dir --constraint /source/constraints.txt "/source[${cpu}s3,etcd]" \
    && python -m compileall -q -x '/(site-packages|tests?)/' "$(python -c 'import os; print(os.path.dirname(os.__file__))')"

# A number, so that Kubernetes can tell that it is not root.
USER 10001
WORKDIR /work
ENV HOME=/work PYTHONUNBUFFERED=1
# tini reaps the orphans of a killed rank. It passes SIGTERM on to psenet alone, which saves before it ends its ranks.
ENTRYPOINT ["tini", "--", "psenet"]
CMD ["--help"]
