"""asyncpg at work: its Flush without Sync, batches, binary COPY, custom types, cancel, LISTEN."""

import asyncio

import asyncpg


async def main():
    connection = await asyncpg.connect()
    await connection.execute("""
        CREATE TYPE mood AS ENUM ('ok', 'meh');
        CREATE TYPE pair AS (n int, mood mood);
        CREATE TABLE items (id int PRIMARY KEY, pairs pair[], token uuid DEFAULT gen_random_uuid())
    """)
    insert = await connection.prepare("INSERT INTO items (id, pairs) VALUES ($1, $2) RETURNING pairs")
    assert tuple((await insert.fetchval(0, [(1, "meh")]))[0]) == (1, "meh")
    await insert.executemany([(n, [(n, "ok")]) for n in range(1, 2000)])
    await connection.copy_records_to_table("items", records=[(n,) for n in range(2000, 9000)], columns=["id"])

    for statement, error in [
        ("SELEC", asyncpg.PostgresSyntaxError),
        ("INSERT INTO items VALUES (1)", asyncpg.UniqueViolationError),
        ("DELETE FROM items WHERE pg_sleep(600) IS NULL", asyncio.TimeoutError),
    ]:
        try:
            await connection.fetch(statement, timeout=1 if "sleep" in statement else None)
            raise AssertionError(statement)
        except error:
            pass

    # A migration under a cached statement, which asyncpg prepares again by itself.
    assert len(await connection.fetchrow("SELECT * FROM items")) == 3
    await connection.execute("ALTER TABLE items ADD luck float8 DEFAULT random()")
    assert len(await connection.fetchrow("SELECT * FROM items")) == 4

    async with connection.transaction():
        assert len([row async for row in connection.cursor("SELECT id FROM items")]) == 9000

    heard = asyncio.get_running_loop().create_future()
    await connection.add_listener("news", lambda *notification: heard.set_result(notification[-1]))
    async with asyncpg.create_pool(min_size=1) as pool:
        await pool.execute("NOTIFY news, 'hello'")
    assert await heard == "hello"
    await connection.close()


asyncio.run(main())
