templates: [slack.tmpl]

route:
  receiver: team
  group_by: [alertname, run]
  # Keep both below the sidecar's hold_seconds, or a one-step spike can notify nobody.
  group_wait: 10s
  group_interval: 1m
  repeat_interval: 4h

# The sidecar's own alert names the cause, so Prometheus's adds nothing while it fires.
inhibit_rules:
  - source_matchers: ['service="rlvitals"', 'alertname="mask_rate"']
    target_matchers: ['alertname="RlvitalsMaskRateHigh"']
    equal: [run, role]

receivers:
  # Until it has a destination, alerts show only on Alertmanager's page.
  - name: team
    # webhook_configs: [{url: "https://pager.example.com/hook"}]
    # slack_configs: [{api_url: "https://slack.example.com/hook", send_resolved: true, mrkdwn_in: [pretext]}]
