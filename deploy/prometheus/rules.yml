# The sidecar finds spikes and names their cause itself. These rules are a backstop, and watch it.
groups:
  - name: rlvitals-runs
    rules:
      # Summed counters weigh each step by its tokens. A window with none gives no value, not NaN.
      - record: run_role:rlvitals_rejection_fraction:ratio_rate10m
        expr: |
          sum by (run, role) (rate(rlvitals_rejection_fraction_sum_total[10m]))
            / (sum by (run, role) (rate(rlvitals_rejection_fraction_count_total[10m])) > 0)
      - record: run_role:rlvitals_k3:ratio_rate10m
        expr: |
          sum by (run, role) (rate(rlvitals_k3_sum_total[10m]))
            / (sum by (run, role) (rate(rlvitals_k3_count_total[10m])) > 0)
      - record: run_role:rlvitals_approxkl:ratio_rate10m
        expr: |
          sum by (run, role) (rate(rlvitals_approxkl_sum_total[10m]))
            / (sum by (run, role) (rate(rlvitals_approxkl_count_total[10m])) > 0)
      - record: run_role:rlvitals_clipfrac:ratio_rate10m
        expr: |
          sum by (run, role) (rate(rlvitals_clipfrac_sum_total[10m]))
            / (sum by (run, role) (rate(rlvitals_clipfrac_count_total[10m])) > 0)

      - alert: RlvitalsMaskRateHigh
        expr: run_role:rlvitals_rejection_fraction:ratio_rate10m > 0.3
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} masked {{ $value | humanizePercentage }} of its tokens over 10 minutes."
          description: Open the run's live page, and compare its ranks and criteria.

  - name: rlvitals-sidecar
    rules:
      # Service discovery drops a target that is gone, which leaves no `up` to be 0.
      - alert: RlvitalsSidecarDown
        expr: up{job="rlvitals"} == 0 or absent(up{job="rlvitals"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus can't scrape the rlvitals sidecar.
          description: Check its log, and the read token. While it is down, reporters spool and no run is watched.

      # Stays quiet if a retry succeeds soon, but fires for a notification that was dropped.
      - alert: RlvitalsDeliveryFailing
        expr: |
          increase(rlvitals_sidecar_delivery_failures_total[10m]) > 0
            unless increase(rlvitals_sidecar_deliveries_total[10m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Notifications to {{ $labels.receiver }} are failing."
          description: The sidecar's /healthz has the error. `rlvitals alerts test` tries each receiver.

      - alert: RlvitalsTaskFailing
        expr: rlvitals_sidecar_task_up{task!~"receiver:.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The sidecar's task {{ $labels.task }} is failing."
          description: The sidecar's /healthz has the error.
