# layerserve on localhost:8501 and Prometheus on localhost:9090:
#     docker compose -f docker/compose.yaml up --build
# The API key for model management is printed in the log, unless LAYERSERVE_API_KEY is set.
name: layerserve

services:
  layerserve:
    build: ..
    image: layerserve
    ports: ["127.0.0.1:8501:8501"]
    environment:
      LAYERSERVE_API_KEY:
      LAYERSERVE_LOG_FORMAT: json
    volumes: ["store:/data"]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 40s  # longer than the server's 30 s drain timeout
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    depends_on: [layerserve]
    restart: unless-stopped

volumes:
  store:
  metrics:
