// node-postgres at work: named statements, transactions, cursors, custom types, errors, cancel.

const assert = require("node:assert");
const { Client, Pool } = require("pg");
const Cursor = require("pg-cursor");

async function main() {
  const pool = new Pool({ max: 5 });
  await pool.query("CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE items (id serial PRIMARY KEY, mood mood, doc jsonb, raw bytea)");
  const insert = (n) => ({
    name: "insert",
    text: "INSERT INTO items (mood, doc, raw) VALUES ($1, $2, $3) RETURNING id",
    values: ["ok", { n }, Buffer.from([0, n])],
  });
  const results = await Promise.all(Array.from({ length: 200 }, (_, n) => pool.query(insert(n))));
  assert.strictEqual(new Set(results.map((result) => result.rows[0].id)).size, 200);

  const client = await pool.connect();
  await client.query("BEGIN");
  await client.query(insert(1));
  await assert.rejects(client.query("INSERT INTO items (id) VALUES ($1)", [1]), { code: "23505" });
  assert.strictEqual((await client.query("COMMIT")).command, "ROLLBACK");

  const cursor = client.query(new Cursor("UPDATE items SET doc = doc || $1 RETURNING doc", [{ seen: true }]));
  assert.strictEqual((await cursor.read(150)).filter((row) => row.doc.seen).length, 150);
  await cursor.close();

  const sleeping = assert.rejects(client.query("SELECT pg_sleep(600)"), { code: "57014" });
  while ((await pool.query("SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'")).rowCount === 0);
  new Client().cancel(client, client.activeQuery);
  await sleeping;
  await client.query(insert(7));
  client.release();
  await pool.end();
}

main().catch((error) => {
  console.error(error);
  process.exit(1);
});
