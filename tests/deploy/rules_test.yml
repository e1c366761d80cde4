# For `promtool test rules`. Counters rise evenly or inside the window, so that the answers do not
# depend on whether a range includes its left edge, which changed in Prometheus 3.
rule_files: [../../deploy/prometheus/rules.yml]
evaluation_interval: 1m

tests:
  - name: a small part counts only for its tokens
    interval: 1m
    input_series:
      # The average of 50% and 12.5% would pass 30%. Pooled, it is (30 + 240) / (60 + 1920).
      - {series: 'rlvitals_rejection_fraction_sum_total{run="a",role="trainer",instance="1"}', values: 0+30x30}
      - {series: 'rlvitals_rejection_fraction_count_total{run="a",role="trainer",instance="1"}', values: 0+60x30}
      - {series: 'rlvitals_rejection_fraction_sum_total{run="a",role="trainer",instance="2"}', values: 0+240x30}
      - {series: 'rlvitals_rejection_fraction_count_total{run="a",role="trainer",instance="2"}', values: 0+1920x30}
      - {series: 'rlvitals_k3_sum_total{run="a",role="trainer"}', values: 0+1x30}
      - {series: 'rlvitals_k3_count_total{run="a",role="trainer"}', values: 0+64x30}
      - {series: 'rlvitals_approxkl_sum_total{run="a",role="trainer"}', values: 0+2x30}
      - {series: 'rlvitals_approxkl_count_total{run="a",role="trainer"}', values: 0+32x30}
      - {series: 'rlvitals_clipfrac_sum_total{run="a",role="trainer"}', values: 0+4x30}
      - {series: 'rlvitals_clipfrac_count_total{run="a",role="trainer"}', values: 0+16x30}
    promql_expr_test:
      - expr: round(run_role:rlvitals_rejection_fraction:ratio_rate10m * 1980, 0.5)
        eval_time: 20m
        exp_samples: [{labels: '{run="a",role="trainer"}', value: 270}]
      - expr: sum(run_role:rlvitals_k3:ratio_rate10m)
        eval_time: 20m
        exp_samples: [{labels: '{}', value: 0.015625}]
      - expr: sum(run_role:rlvitals_approxkl:ratio_rate10m)
        eval_time: 20m
        exp_samples: [{labels: '{}', value: 0.0625}]
      - expr: sum(run_role:rlvitals_clipfrac:ratio_rate10m)
        eval_time: 20m
        exp_samples: [{labels: '{}', value: 0.25}]
    alert_rule_test:
      - {alertname: RlvitalsMaskRateHigh, eval_time: 20m, exp_alerts: []}

  - name: a high mask rate fires for its run, and an idle run has no value
    interval: 1m
    input_series:
      - {series: 'rlvitals_rejection_fraction_sum_total{run="bad",role="trainer"}', values: 0+40x30}
      - {series: 'rlvitals_rejection_fraction_count_total{run="bad",role="trainer"}', values: 0+100x30}
      - {series: 'rlvitals_rejection_fraction_sum_total{run="idle",role="trainer"}', values: 90+0x30}
      - {series: 'rlvitals_rejection_fraction_count_total{run="idle",role="trainer"}', values: 100+0x30}
    promql_expr_test:
      - expr: run_role:rlvitals_rejection_fraction:ratio_rate10m{run="idle"}
        eval_time: 20m
        exp_samples: []
    alert_rule_test:
      - alertname: RlvitalsMaskRateHigh
        eval_time: 20m
        exp_alerts:
          - exp_labels: {run: bad, role: trainer, severity: warning}
            exp_annotations:
              summary: bad masked 40% of its tokens over 10 minutes.
              description: Open the run's live page, and compare its ranks and criteria.

  - name: a restart is quiet, and an outage or a vanished target is not
    interval: 1m
    input_series:
      - {series: 'up{job="rlvitals",instance="1"}', values: 1 0 0 1 0 0 0 0 1 1 stale}
    alert_rule_test:
      - {alertname: RlvitalsSidecarDown, eval_time: 2m, exp_alerts: []}
      - alertname: RlvitalsSidecarDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: rlvitals, instance: "1", severity: critical}
            exp_annotations: &down
              summary: Prometheus can't scrape the rlvitals sidecar.
              description: Check its log, and the read token. While it is down, reporters spool and no run is watched.
      - {alertname: RlvitalsSidecarDown, eval_time: 9m, exp_alerts: []}
      - alertname: RlvitalsSidecarDown
        eval_time: 13m
        exp_alerts:
          - {exp_labels: {job: rlvitals, severity: critical}, exp_annotations: *down}

  - name: a failure that no delivery follows fires once, and a mended one does not
    interval: 1m
    input_series:
      - {series: 'rlvitals_sidecar_delivery_failures_total{receiver="slack"}', values: 0 0 1+0x20}
      - {series: 'rlvitals_sidecar_deliveries_total{receiver="slack"}', values: 3+0x22}
      - {series: 'rlvitals_sidecar_delivery_failures_total{receiver="mended"}', values: 0 0 1+0x20}
      - {series: 'rlvitals_sidecar_deliveries_total{receiver="mended"}', values: 0 0 0 1+0x19}
      - {series: 'rlvitals_sidecar_task_up{task="receiver:slack"}', values: 1 1 0+0x20}
      - {series: 'rlvitals_sidecar_task_up{task="wandb"}', values: 1 1 0+0x20}
    alert_rule_test:
      - alertname: RlvitalsDeliveryFailing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {receiver: slack, severity: critical}
            exp_annotations:
              summary: Notifications to slack are failing.
              description: The sidecar's /healthz has the error. `rlvitals alerts test` tries each receiver.
      - alertname: RlvitalsTaskFailing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {task: wandb, severity: warning}
            exp_annotations:
              summary: The sidecar's task wandb is failing.
              description: The sidecar's /healthz has the error.
