# docs/deployment.md says how to build and run this.
FROM docker.io/library/python:3.12-slim AS build
ARG TORCH=cpu
RUN apt-get update && apt-get install -y --no-install-recommends g++ make
WORKDIR /opt/vllm-hw-plugin
COPY . .
RUN make install TORCH=$TORCH && rm -rf build

FROM docker.io/library/python:3.12-slim
COPY --from=build /opt/vllm-hw-plugin /opt/vllm-hw-plugin
RUN useradd --uid 1000 --create-home vllm && install -d -o vllm /cache
USER 1000
ENV PATH=/opt/vllm-hw-plugin/.venv/bin:$PATH HF_HOME=/cache/huggingface VLLM_CACHE_ROOT=/cache/vllm
# Who can reach the server is decided where the container's port is published.
ENV HW_PLUGIN_HIJACK_LOOPBACK_DEFAULT=0
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["vllm", "serve"]
CMD ["HuggingFaceTB/SmolLM2-135M-Instruct"]
