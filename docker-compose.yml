# The sidecar, Prometheus, Alertmanager and Grafana on one machine. See docs/deploy.md.
# The sidecar asks for no token here, so keep every port on loopback.
name: rlvitals

x-probe: &probe
  interval: 10s
  timeout: 5s
  start_period: 60s

services:
  sidecar:
    build:
      context: .
      dockerfile: deploy/Dockerfile
      target: sidecar # It has its own health check.
      args: [EXTRAS]
    environment:
      RLVITALS_NO_AUTH: "true"
      RLVITALS_ALLOWED_HOSTS: sidecar
      RLVITALS_PUBLIC_URL: http://127.0.0.1:9747
      RLVITALS_ALERTMANAGER_URL: http://alertmanager:9093
      RLVITALS_DATABASE_URL: ${SIDECAR_DATABASE_URL:-}
    ports: ["127.0.0.1:9747:9747"]
    volumes: ["sidecar:/data"]
    depends_on:
      postgres: {condition: service_healthy, required: false}
    stop_grace_period: 60s # Time for the exporters to finish.
    restart: unless-stopped

  # It does not wait for the sidecar, since it must report one that never starts.
  prometheus:
    image: prom/prometheus:v3.13.2
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=90d # Deprecated, but older releases lack the config key.
      - --web.external-url=http://127.0.0.1:9090
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      <<: *probe
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
    restart: unless-stopped

  alertmanager:
    image: prom/alertmanager:v0.34.1
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
      - --web.external-url=http://127.0.0.1:9093
    ports: ["127.0.0.1:9093:9093"]
    volumes:
      - ./deploy/alertmanager:/etc/alertmanager:ro
      - alertmanager:/alertmanager
    healthcheck:
      <<: *probe
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:9093/-/ready"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:13.2.3
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:-admin}
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./dashboards:/etc/grafana/rlvitals:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]
    healthcheck:
      <<: *probe
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:3000/api/health"]
    restart: unless-stopped

  demo:
    profiles: [demo]
    build:
      context: .
      dockerfile: deploy/Dockerfile
      target: demo
      args: [EXTRAS, TORCH_INDEX_URL]
    command: [demo, --exit, --url, "http://sidecar:9747"]
    depends_on:
      sidecar: {condition: service_healthy}
      prometheus: {condition: service_healthy}

  # `--env-file deploy/postgres.env` turns this on and points the sidecar at it.
  postgres:
    profiles: [postgres]
    image: postgres:17.6-alpine
    environment:
      POSTGRES_USER: rlvitals
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-rlvitals}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *probe
      # Over TCP, because the temporary server of a first start answers on the Unix socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=rlvitals]
    restart: unless-stopped

volumes:
  sidecar:
  prometheus:
  alertmanager:
  grafana:
  postgres:
