global:
  scrape_interval: 5s # Grafana's data source repeats this as timeInterval.
  evaluation_interval: 15s

rule_files: [rules.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  - job_name: rlvitals
    static_configs:
      - targets: ["sidecar:9747"]
    # docker-compose.yml writes this file. It is empty if the sidecar has no token.
    authorization: {credentials_file: /tmp/rlvitals-token}
    # A run keeps its series when another sidecar takes the lead, so no window counts it twice.
    metric_relabel_configs:
      - {source_labels: [run], regex: "(?s).+", target_label: instance, replacement: rlvitals}
