# A fleet for the example servers, each in containers of its own.
#
#   for name in REDIS_PASSWORD POSTGRES_PASSWORD FLOWER_PASSWORD GATEWAY_TOKEN METRICS_TOKEN TOOLQ_SECRET_KEY; do
#     echo $name=$(openssl rand -hex 24)
#   done > .env
#   docker compose up --build --scale worker-git=3
#   docker compose exec registry toolq call --agent assistant mcp__time__get_current_time timezone=UTC
#
# For a Redis Cluster, first add COMPOSE_PROFILES=cluster and REDIS_HOST=shard-1 to .env.
name: toolq

x-toolq: &toolq
  build: .
  init: true
  restart: unless-stopped
  environment: &environment
    TOOLQ_REDIS_URL: redis://:${REDIS_PASSWORD:?set REDIS_PASSWORD}@${REDIS_HOST:-redis}:6379/0
    # Celery can't speak to a Cluster, so it stays on the plain Redis.
    TOOLQ_CELERY_URL: ${REDIS_HOST:+redis://:${REDIS_PASSWORD}@redis:6379/0}
  volumes: ["./examples:/etc/toolq:ro"]
  depends_on:
    redis: {condition: service_healthy}
    cluster: {condition: service_healthy, required: false}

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

x-shard: &shard
  profiles: [cluster]
  image: redis:8
  restart: unless-stopped
  command:
    - redis-server
    - --cluster-enabled
    - "yes"
    - --cluster-require-full-coverage # or one shard's outage would stop the calls on all
    - "no"
    - --appendonly
    - "yes"
    - --maxmemory-policy
    - noeviction
    - --requirepass
    - ${REDIS_PASSWORD:?set REDIS_PASSWORD}
  environment: &redis-login
    REDISCLI_AUTH: ${REDIS_PASSWORD:?set REDIS_PASSWORD}
  healthcheck:
    <<: *timing
    test: [CMD, redis-cli, -e, ping]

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
    environment: *redis-login
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis-data:/data"]
    healthcheck:
      <<: *timing
      test: [CMD, redis-cli, -e, ping]

  postgres:
    image: postgres:17
    restart: unless-stopped
    command: [docker-entrypoint.sh, postgres]
    environment:
      POSTGRES_USER: toolq
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-${REDIS_PASSWORD}}
      PGDATA: /var/lib/postgresql/data/toolq
    expose: ["5432"]
    volumes: ["postgres-data:/var/lib/postgresql/data"]
    healthcheck:
      <<: *timing
      test: [CMD, pg_isready, --username, toolq]

  shard-1:
    <<: *shard
    volumes: ["shard-1-data:/data"]

  shard-2:
    <<: *shard
    volumes: ["shard-2-data:/data"]

  shard-3:
    <<: *shard
    volumes: ["shard-3-data:/data"]

  cluster:
    profiles: [cluster]
    image: redis:8
    init: true
    user: redis
    restart: unless-stopped
    command: [sh, /etc/form-cluster.sh, "shard-1:6379", "shard-2:6379", "shard-3:6379"]
    environment: *redis-login
    volumes: ["./deploy/form-cluster.sh:/etc/form-cluster.sh:ro"]
    depends_on:
      shard-1: {condition: service_healthy}
      shard-2: {condition: service_healthy}
      shard-3: {condition: service_healthy}
    healthcheck:
      <<: *timing
      test: [CMD, redis-cli, --cluster, check, "shard-1:6379"]

  registry:
    <<: *toolq
    command: [toolq, registry, /etc/toolq/mcp.json, /etc/toolq/agents.yaml]
    environment:
      <<: *environment
      # It doesn't wait for the database, and catches up once that answers.
      TOOLQ_HISTORY_URL: &history postgresql://toolq:${POSTGRES_PASSWORD:-${REDIS_PASSWORD}}@postgres:5432/toolq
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
      TOOLQ_SECRET_KEY: ${TOOLQ_SECRET_KEY:-}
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
      TOOLQ_HISTORY_URL: *history
      FLOWER_BASIC_AUTH: admin:${FLOWER_PASSWORD:?set FLOWER_PASSWORD}
    ports: ["127.0.0.1:5555:5555"]
    healthcheck:
      <<: *timing
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:5555/healthcheck')"]

volumes:
  redis-data:
  postgres-data:
  shard-1-data:
  shard-2-data:
  shard-3-data:
