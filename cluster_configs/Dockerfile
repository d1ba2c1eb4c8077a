# The image for daskjob.yaml. From the top of a clone:
#   docker build -f cluster_configs/Dockerfile -t REGISTRY/dkcode .
FROM python:3.14-slim
COPY pyproject.toml README.md LICENSE /src/
COPY dkcode /src/dkcode
RUN pip install --no-cache-dir "/src[io,cluster]" && useradd --uid 1000 --create-home dkcode
USER 1000
