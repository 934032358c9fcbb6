# Three PostgreSQL nodes and Lockstep, for trying it out and for an application's tests.
# COMPOSE_PROFILES=standby adds etcd and a second proxy.

x-node: &node
  image: ${POSTGRES_IMAGE:-postgres:17-bookworm}
  command: postgres -c wal_level=logical
  environment:
    POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-secret}
    PGDATA: /var/lib/postgresql/data
  healthcheck:
    # The server that sets the folder up listens on no TCP port.
    test: [CMD, pg_isready, --host, 127.0.0.1]
    interval: 1s
    start_period: 60s

x-proxy: &proxy
  build:
    context: .
    args:
      RUST_IMAGE: ${RUST_IMAGE:-rust:1.100-bookworm}
      POSTGRES_IMAGE: ${POSTGRES_IMAGE:-postgres:17-bookworm}
  environment:
    POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-secret}
    LOCKSTEP_TOKEN: ${LOCKSTEP_TOKEN:-secret}
  depends_on:
    a: { condition: service_healthy }
    b: { condition: service_healthy }
    c: { condition: service_healthy }

services:
  a:
    <<: *node
    volumes: [data-a:/var/lib/postgresql/data]
  b:
    <<: *node
    volumes: [data-b:/var/lib/postgresql/data]
  c:
    <<: *node
    volumes: [data-c:/var/lib/postgresql/data]
  lockstep:
    <<: *proxy
    hostname: lockstep
    ports:
      - 127.0.0.1:${LOCKSTEP_PORT:-6432}:6432
      - 127.0.0.1:${LOCKSTEP_ADMIN_PORT:-6480}:6480
    volumes:
      - ./deploy/compose${COMPOSE_PROFILES:+-standby}.toml:/etc/lockstep/lockstep.toml:ro
      - lockstep:/var/lib/lockstep
  second:
    <<: *proxy
    profiles: [standby]
    hostname: second
    ports:
      - 127.0.0.1:6433:6432
      - 127.0.0.1:6481:6480
    volumes:
      - ./deploy/compose-standby.toml:/etc/lockstep/lockstep.toml:ro
      - second:/var/lib/lockstep
  etcd:
    profiles: [standby]
    image: ${ETCD_IMAGE:-quay.io/coreos/etcd:v3.5.21}
    entrypoint: etcd
    command: --data-dir /data --listen-client-urls http://0.0.0.0:2379 --advertise-client-urls http://etcd:2379 --auto-compaction-retention 1
    volumes: [etcd:/data]

volumes:
  data-a:
  data-b:
  data-c:
  lockstep:
  second:
  etcd:
