# A fleet for the example servers, each in containers of its own.
#
#   for name in REDIS_PASSWORD FLOWER_PASSWORD GATEWAY_TOKEN METRICS_TOKEN; do
#     echo $name=$(openssl rand -hex 24)
#   done > .env
#   docker compose up --build --scale worker-git=3
#   docker compose exec registry toolq call --agent assistant mcp__time__get_current_time timezone=UTC
name: toolq

x-toolq: &toolq
  build: .
  init: true
  restart: unless-stopped
  environment: &environment
    TOOLQ_REDIS_URL: redis://:${REDIS_PASSWORD:?set REDIS_PASSWORD}@redis:6379/0
  volumes: ["./examples:/etc/toolq:ro"]
  depends_on:
    redis: {condition: service_healthy}

x-timing: &timing
  interval: 10s
  timeout: 10s
  start_period: 30s

x-worker: &worker
  <<: *toolq
  stop_grace_period: 50s # drainTimeoutMs, and time to hand on what is left
  healthcheck:
    <<: *timing
    test: [CMD, toolq, health, worker]

services:
  redis:
    image: redis:8
    restart: unless-stopped
    command:
      - redis-server
      - --appendonly
      - "yes"
      - --maxmemory-policy
      - noeviction
      - --requirepass
      - ${REDIS_PASSWORD:?set REDIS_PASSWORD}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set REDIS_PASSWORD}
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis-data:/data"]
    healthcheck:
      <<: *timing
      test: [CMD, redis-cli, -e, ping]

  registry:
    <<: *toolq
    command: [toolq, registry, /etc/toolq/mcp.json, /etc/toolq/agents.yaml]
    healthcheck:
      <<: *timing
      test: [CMD, toolq, health, registry]

  worker-time:
    <<: *worker
    command: [toolq, worker, /etc/toolq/mcp.json, --server, time]

  worker-git:
    <<: *worker
    command: [toolq, worker, /etc/toolq/mcp.json, --server, git]

  gateway:
    <<: *toolq
    command: [toolq, gateway, /etc/toolq/agents.yaml, --host, 0.0.0.0, --port, "8720"]
    environment:
      <<: *environment
      GATEWAY_TOKEN: ${GATEWAY_TOKEN:?set GATEWAY_TOKEN}
      METRICS_TOKEN: ${METRICS_TOKEN:?set METRICS_TOKEN}
    ports: ["127.0.0.1:8720:8720"]
    stop_grace_period: 35s
    healthcheck:
      <<: *timing
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8720/healthz')"]

  flower:
    <<: *toolq
    command: [toolq, flower, --host, 0.0.0.0, --port, "5555"]
    environment:
      <<: *environment
      FLOWER_BASIC_AUTH: admin:${FLOWER_PASSWORD:?set FLOWER_PASSWORD}
    ports: ["127.0.0.1:5555:5555"]
    healthcheck:
      <<: *timing
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:5555/healthcheck')"]

volumes:
  redis-data:
