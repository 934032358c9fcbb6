"""psycopg at work: prepared statements, pipelines, COPY, cursors, custom types, cancel."""

import threading
import time

import psycopg
from psycopg.types.composite import CompositeInfo, register_composite

with psycopg.connect(autocommit=True) as connection:
    connection.execute("CREATE TYPE pair AS (n int, word text)")
    connection.execute("CREATE TABLE items (id serial PRIMARY KEY, pair pair, made timestamptz DEFAULT now())")
    info = CompositeInfo.fetch(connection, "pair")
    register_composite(info, connection)

    for n in range(10):
        connection.execute("INSERT INTO items (pair) VALUES (%s)", [info.python_type(n, "é")], prepare=True)
    assert connection.execute("SELECT pair FROM items WHERE id = 3", binary=True).fetchone()[0] == (2, "é")

    with connection.transaction():
        connection.cursor().executemany("INSERT INTO items (id) VALUES (%s)", [[n] for n in range(100, 600)])
    try:
        with connection.pipeline():
            for n in (700, 100, 701):
                connection.execute("INSERT INTO items (id) VALUES (%s)", [n])
        raise AssertionError("a duplicate went in")
    except psycopg.errors.UniqueViolation:
        pass

    with connection.cursor().copy("COPY items (id) FROM STDIN (FORMAT binary)") as copy:
        copy.set_types(["int4"])
        for n in range(1000, 21000):
            copy.write_row([n])
    with connection.cursor().copy("COPY items TO STDOUT") as copy:
        assert sum(1 for _ in copy.rows()) == 20510
    with connection.transaction(), connection.cursor("server side") as cursor:
        assert sum(1 for _ in cursor.execute("SELECT id FROM items")) == 20510

    def cancel_when_asleep():
        with psycopg.connect(autocommit=True) as watcher:
            while not watcher.execute("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'").fetchone():
                time.sleep(0.01)
        connection.cancel_safe()

    threading.Thread(target=cancel_when_asleep).start()
    try:
        connection.execute("DELETE FROM items WHERE pg_sleep(600) IS NULL")
        raise AssertionError("it was not cancelled")
    except psycopg.errors.QueryCanceled:
        pass

# The newest protocol, whose cancel key is longer.
with psycopg.connect(max_protocol_version="latest") as connection:
    assert connection.pgconn.full_protocol_version == 30002
