scrape_configs:
  - job_name: layerserve
    scrape_interval: 10s
    static_configs:
      - targets: ["layerserve:8501"]
