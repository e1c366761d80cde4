apiVersion: 1
providers:
  - name: rlvitals
    type: file
    folder: rlvitals
    options:
      path: /etc/grafana/rlvitals
