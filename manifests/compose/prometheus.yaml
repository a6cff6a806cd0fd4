global: {scrape_interval: 5s}
rule_files: [/etc/prometheus/alerts.yaml]
scrape_configs:
  - job_name: stoker
    # The dashboards select by namespace and tell processes apart by pod.
    static_configs:
      - {targets: ["router:29000"], labels: {namespace: compose, pod: router}}
      - {targets: ["sglang:30000"], labels: {namespace: compose, pod: sglang}}
