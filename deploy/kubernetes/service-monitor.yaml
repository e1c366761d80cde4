# For the Prometheus Operator. The job is named after the Service, as the rules expect.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: rlvitals
spec:
  selector:
    matchLabels: {app: rlvitals}
  endpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: rlvitals-tokens, key: read}
