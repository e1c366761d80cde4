# Opens the sidecar to trainers in other containers and on other nodes. See docs/deploy.md.
# docker compose -f docker-compose.yml -f deploy/network.yml up
services:
  sidecar:
    environment:
      RLVITALS_NO_AUTH: "false"
      RLVITALS_TOKEN: ${RLVITALS_TOKEN:?Set it to a secret, such as from openssl rand -hex 24}
      RLVITALS_PUSH_TOKEN:
      RLVITALS_PUBLIC_URL: ${RLVITALS_PUBLIC_URL:?Set it to http://HOST:9747, with this machine's name}
    ports: !override ["9747:9747"]
