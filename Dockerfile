FROM python:3.14-slim AS build
# Any of "s3" and "gcs". TF-Serving has tensorflow-text's ops, so "text" is always installed.
ARG EXTRAS=s3
WORKDIR /src
COPY pyproject.toml setup.py constraints.txt README.md ./
COPY clients/whyserve clients/whyserve
COPY explainers explainers
COPY server server
RUN python -m venv /opt/whyserve
RUN /opt/whyserve/bin/pip install --constraint constraints.txt ".[text,$EXTRAS]"

FROM python:3.14-slim
RUN useradd --uid 10001 --no-create-home whyserve && install -d -o whyserve /state /models
COPY --from=build /opt/whyserve /opt/whyserve
USER 10001
# Only /tmp and the state are written to.
ENV PATH=/opt/whyserve/bin:$PATH HOME=/tmp NUMBA_CACHE_DIR=/tmp/numba
ENV WHYSERVE_MODELS=/models WHYSERVE_STATE=/state WHYSERVE_HOST=0.0.0.0 WHYSERVE_HEALTH_PORT=8602
# As in TF-Serving's image. Its ports, 8500 and 8501, apply with MODEL_NAME or with its flags.
ENV MODEL_BASE_PATH=/models
# gRPC, metrics, health, and HTTP if it is turned on with --http-port 8603.
EXPOSE 8500 8501 8600 8601 8602 8603
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["python", "-m", "whyserve_server.processes.probe"]
ENTRYPOINT ["whyserve"]
CMD ["serve"]
