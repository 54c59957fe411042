# Perdure on one host. docs/operations.md says how to fill in deploy/.env and roll out a change.
# Temporal and its UI ask for no credentials here, so every port is published on loopback only.
name: perdure

x-perdure: &perdure
  image: perdure-app
  pull_policy: never
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    namespace: {condition: service_completed_successfully}
    collector: {condition: service_started}

x-settings: &settings
  TEMPORAL_ADDRESS: temporal:7233
  PERDURE_STORE: postgresql://perdure:${STORE_PASSWORD:?set it in deploy/.env}@postgres/perdure
  PERDURE_KEYS: ${PERDURE_KEYS:?set it in deploy/.env}
  OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4318

services:
  worker:
    <<: *perdure
    command: [worker, app.py]
    environment:
      <<: *settings
      PERDURE_HEALTH_PORT: "8081"
      PERDURE_GRACEFUL_TIMEOUT: "25"
      PERDURE_LOG_FORMAT: json
      OPENAI_API_KEY:
      OPENAI_BASE_URL:
      ANTHROPIC_API_KEY:
      GOOGLE_API_KEY:
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.urlopen('http://127.0.0.1:8081/readyz')
      interval: 10s
      timeout: 5s
      start_period: 60s
    deploy:
      replicas: 2
    # Time for running steps, and then for the last telemetry to be sent.
    stop_grace_period: 60s
    restart: unless-stopped

  api:
    <<: *perdure
    command: [api, app.py]
    environment:
      <<: *settings
      PERDURE_API_HOST: 0.0.0.0
      PERDURE_API_PORT: "8000"
      PERDURE_API_URL: ${PERDURE_API_URL:-http://localhost:8000}
      PERDURE_API_TOKENS: ${PERDURE_API_TOKENS:?set it in deploy/.env}
      PERDURE_TEMPORAL_UI: http://localhost:8233
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')
      interval: 10s
      timeout: 5s
      start_period: 60s
    stop_grace_period: 30s
    restart: unless-stopped

  # The gate before a deploy: `docker compose run --rm --build check`.
  check:
    <<: *perdure
    profiles: [gate]
    command: [check, app.py]
    environment: *settings

  postgres:
    image: postgres:16
    environment:
      POSTGRES_USER: temporal
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in deploy/.env}
      STORE_PASSWORD: ${STORE_PASSWORD:?set it in deploy/.env}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./compose/databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck:
      # Over TCP, since the socket already answers while the databases are being made.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, temporal]
      interval: 2s
      retries: 60
    restart: unless-stopped

  schema:
    image: temporalio/admin-tools:1.31.0
    entrypoint: [sh, /schema.sh]
    environment:
      SQL_PASSWORD: ${POSTGRES_PASSWORD:?set it in deploy/.env}
    volumes: ["./compose/schema.sh:/schema.sh:ro"]
    depends_on:
      postgres: {condition: service_healthy}

  temporal:
    image: temporalio/server:1.31.0
    environment:
      DB: postgres12
      DB_PORT: "5432"
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: ${POSTGRES_PASSWORD:?set it in deploy/.env}
      BIND_ON_IP: 0.0.0.0
      DYNAMIC_CONFIG_FILE_PATH: /etc/temporal/dynamic.yaml
    volumes: ["./compose/temporal.yaml:/etc/temporal/dynamic.yaml:ro"]
    ports: ["127.0.0.1:7233:7233"]
    depends_on:
      schema: {condition: service_completed_successfully}
    restart: unless-stopped

  namespace:
    image: temporalio/admin-tools:1.31.0
    entrypoint: [sh, /namespace.sh]
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    volumes: ["./compose/namespace.sh:/namespace.sh:ro"]
    depends_on: [temporal]

  temporal-ui:
    image: temporalio/ui:2.49.1
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    ports: ["127.0.0.1:8233:8080"]
    depends_on: [temporal]
    restart: unless-stopped

  collector:
    image: otel/opentelemetry-collector-contrib:0.165.0
    command: [--config=/etc/collector.yaml]
    volumes: ["./compose/collector.yaml:/etc/collector.yaml:ro"]
    ports: ["127.0.0.1:8889:8889"]
    restart: unless-stopped

volumes:
  postgres:
