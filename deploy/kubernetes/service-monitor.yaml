# For the Prometheus Operator. The job is named after the Service, as the rules expect.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: rlvitals
  labels:
    # kube-prometheus-stack selects only monitors with the name of its Helm release. Put yours here.
    release: kube-prometheus-stack
spec:
  selector:
    matchLabels: {app: rlvitals}
  endpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: rlvitals-tokens, key: read}
