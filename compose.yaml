# Three PostgreSQL nodes and Lockstep, for trying it out and for an application's tests.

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
    build:
      context: .
      args:
        RUST_IMAGE: ${RUST_IMAGE:-rust:1.95-bookworm}
        POSTGRES_IMAGE: ${POSTGRES_IMAGE:-postgres:17-bookworm}
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-secret}
      LOCKSTEP_TOKEN: ${LOCKSTEP_TOKEN:-secret}
    ports:
      - 127.0.0.1:${LOCKSTEP_PORT:-6432}:6432
      - 127.0.0.1:${LOCKSTEP_ADMIN_PORT:-6480}:6480
    volumes:
      - ./deploy/compose.toml:/etc/lockstep/lockstep.toml:ro
      - lockstep:/var/lib/lockstep
    depends_on:
      a: { condition: service_healthy }
      b: { condition: service_healthy }
      c: { condition: service_healthy }

volumes:
  data-a:
  data-b:
  data-c:
  lockstep:
