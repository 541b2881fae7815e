# Build from the repository's root:  docker build -f containers/Dockerfile -t paceline .
# For AMD's GPUs, add:               --build-arg BASE=rocm/pytorch:latest
ARG BASE=pytorch/pytorch:latest
FROM ${BASE}

# torch.compile needs a compiler.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

# The base image's torch stays, since it is the one built for these GPUs.
COPY pyproject.toml README.md LICENSE /opt/paceline/
COPY src /opt/paceline/src
RUN PIP_BREAK_SYSTEM_PACKAGES=1 python -m pip install --no-cache-dir "/opt/paceline[all]"

WORKDIR /work
ENTRYPOINT ["python", "-m", "paceline"]
