# whyserve with TF-Serving, Prometheus and Grafana, for one machine: every port is published on loopback only.
# For your own models, set MODELS to their root and list them in models.config.
name: whyserve

x-models: &models "${MODELS:-../../server/whyserve_server/demo_models}:/models:ro"

services:
  tf-serving:
    image: tensorflow/serving:2.20.0
    command: ["--model_config_file=/config/models.config", "--model_config_file_poll_wait_seconds=10"]
    volumes:
      - *models
      - ./models.config:/config/models.config:ro
    restart: unless-stopped

  whyserve:
    build: ../..
    environment:
      WHYSERVE_TF_SERVING: tf-serving:8500
      WHYSERVE_ALLOW_UNAUTHENTICATED: "true"
      WHYSERVE_HTTP_PORT: "8603"
      WHYSERVE_HTTP_HOSTS: whyserve
    ports: ["127.0.0.1:8600:8600", "127.0.0.1:8603:8603"]
    volumes:
      - *models
      - state:/state
    depends_on: [tf-serving]
    init: true
    stop_grace_period: 30s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v2.53.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["../prometheus:/etc/prometheus:ro"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:11.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: "${GRAFANA_PASSWORD:?Set GRAFANA_PASSWORD, the password of Grafana's admin}"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/datasource.yaml:/etc/grafana/provisioning/datasources/whyserve.yaml:ro
      - ../grafana/provider.yaml:/etc/grafana/provisioning/dashboards/whyserve.yaml:ro
      - ../grafana/dashboard.json:/etc/grafana/dashboards/whyserve.json:ro
    restart: unless-stopped

volumes:
  state:
