# The sidecar, Prometheus, Alertmanager and Grafana on one machine. See docs/deploy.md.
# The sidecar needs no token here, so keep every port on loopback. deploy/network.yml opens it up.
name: rlvitals

x-probe: &probe
  interval: 10s
  timeout: 5s
  start_period: 60s

# Docker gives every container the proxy in ~/.docker/config.json, which can't reach these names.
x-no-proxy: &no-proxy
  no_proxy: &direct sidecar,prometheus,alertmanager,localhost,127.0.0.1,${no_proxy:-${NO_PROXY:-}}
  NO_PROXY: *direct

services:
  sidecar:
    build:
      context: .
      dockerfile: deploy/Dockerfile
      target: sidecar # It has its own health check.
      args: [EXTRAS]
    environment:
      <<: *no-proxy
      RLVITALS_NO_AUTH: "true" # It has no effect once there is a token.
      RLVITALS_ALLOWED_HOSTS: sidecar
      RLVITALS_PUBLIC_URL: &public-url ${RLVITALS_PUBLIC_URL:-http://127.0.0.1:9747}
      RLVITALS_ALERTMANAGER_URL: http://alertmanager:9093
      RLVITALS_DATABASE_URL: ${SIDECAR_DATABASE_URL:-}
      # These are passed on from the shell or .env, if they are set there.
      RLVITALS_TOKEN:
      RLVITALS_SLACK_URL:
      RLVITALS_WEBHOOK_URL:
      RLVITALS_WANDB_PROJECT:
      WANDB_API_KEY:
      WANDB_ENTITY:
      WANDB_BASE_URL:
      WANDB_MODE:
    ports: ["127.0.0.1:9747:9747"]
    volumes: ["sidecar:/data"]
    depends_on:
      postgres: {condition: service_healthy, required: false}
    stop_grace_period: 60s # Time for the exporters to finish.
    restart: unless-stopped

  # It does not wait for the sidecar, since it must report one that never starts.
  prometheus:
    image: prom/prometheus:v3.13.2
    environment:
      RLVITALS_TOKEN:
    # Prometheus takes a token from a file, but not from a variable.
    entrypoint:
      - /bin/sh
      - -c
      - printf %s "$$RLVITALS_TOKEN" >/tmp/rlvitals-token && exec prometheus "$$@"
      - sh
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
      <<: *no-proxy
      # Or each start would replace the image's Prometheus plugin with the latest one.
      GF_PLUGINS_PREINSTALL_AUTO_UPDATE: "false"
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
    environment:
      <<: *no-proxy
      RLVITALS_TOKEN:
    # Its 100 steps last five minutes, so that Prometheus scrapes enough for curves.
    command: [demo, --step-seconds, "3", --url, "http://sidecar:9747", --public-url, *public-url]
    depends_on:
      sidecar: {condition: service_healthy}
      prometheus: {condition: service_healthy}

  # `--env-file deploy/postgres.env` turns this on and points the sidecar at it.
  postgres:
    # `--profile demo` overrides that file's COMPOSE_PROFILES, so the file adds `demo` here too.
    profiles: [postgres, "${POSTGRES_SECOND_PROFILE:-postgresql}"]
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
