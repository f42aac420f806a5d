# From the checkout's root: docker build -f clusters/kubernetes/Dockerfile -t IMAGE .
FROM python:3.11-slim

# KubeRay's probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

# Keep it equal to rayVersion in rayjob.yaml.
ARG RAY_VERSION=2.61.0
COPY pyproject.toml README.md /source/
COPY rayfl /source/rayfl
RUN pip install --no-cache-dir "ray==$RAY_VERSION" "/source[optuna]" && rm -rf /source

RUN useradd --create-home --uid 1000 rayfl
USER 1000
WORKDIR /home/rayfl

# Without this file and these variables, a head queries cloud metadata addresses and posts a usage report.
RUN echo '{}' >ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off

# Add your own experiments here.
COPY examples examples
COPY tuning tuning
