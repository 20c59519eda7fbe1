# The Prometheus of compose.yaml, which mounts rules.yml beside this file.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [rules.yml]
scrape_configs:
  - job_name: weft
    static_configs:
      - targets: ["alpha:9460", "beta:9460"]
