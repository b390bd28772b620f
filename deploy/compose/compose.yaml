# A broker and a frontend on one host. Name your replicas in config/broker.yaml; docs/deployment.md has the steps.
name: capq

x-capq: &capq
  build: {context: ../.., dockerfile: deploy/Dockerfile}
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  extra_hosts: ["host.docker.internal:host-gateway"]

services:
  broker:
    <<: *capq
    command: [broker, --config=/etc/capq/broker.yaml, --run-dir=/var/lib/capq]
    environment:
      CAPQ_TOKEN: ${CAPQ_TOKEN:?set it to a long random secret}
      CAPQ_BROKER__READ_TOKEN: ${CAPQ_READ_TOKEN:?set it to another long random secret}
    # A folder, since a mounted file would keep its old content when an editor replaces it.
    volumes: ["./config:/etc/capq:ro", "changes:/var/lib/capq"]
    ports: ["127.0.0.1:7771:7771", "127.0.0.1:7772:7772"]
    healthcheck:
      test: [CMD, capq, status]

  frontend:
    <<: *capq
    command: [frontend, --broker=broker:7771, --host=0.0.0.0, --workers=2, --run-dir=/tmp/capq]
    environment:
      CAPQ_TOKEN: ${CAPQ_TOKEN}
    # Without tenants it asks for no key, so it starts on loopback.
    ports: ["${LISTEN_ON:-127.0.0.1}:7770:7770"]
    # Only so that it stops first, and drains while the broker runs.
    depends_on: [broker]
    # Longer than frontend.drain_timeout.
    stop_grace_period: 620s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:7770/-/healthz')"]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus
    restart: unless-stopped
    command: [--config.file=/etc/capq/prometheus.yaml, --storage.tsdb.path=/prometheus]
    volumes: ["../monitoring:/etc/capq:ro", "prometheus:/prometheus"]
    secrets: [capq_read_token]
    ports: ["127.0.0.1:9090:9090"]

secrets:
  capq_read_token: {environment: CAPQ_READ_TOKEN}

volumes:
  changes:
  prometheus:
