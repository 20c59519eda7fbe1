# A Prometheus for weft alone. Each weftd needs `--http 0.0.0.0:9460` to be scraped from another node.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [rules.yml]
scrape_configs:
  - job_name: weft
    static_configs:
      - targets: ["localhost:9460"]
