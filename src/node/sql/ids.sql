-- ID counters. Those in the database "postgres" count, and their rows are replicated like any others.
-- The table is there already if an uninstall has kept it.

CREATE TABLE IF NOT EXISTS lockstep.id_segments (
  namespace text COLLATE "C",
  name text COLLATE "C",
  last_max_id bigint NOT NULL,
  start bigint NOT NULL DEFAULT 0,
  step bigint NOT NULL DEFAULT 100,
  -- With one of "day", "month" and "year", each group has a row of its own, named NAME@GROUP.
  period text,
  PRIMARY KEY (namespace, name)
);

-- The proxy answers these itself. The server checks the arguments' types and the caller's right,
-- and runs them only where the proxy cannot.
CREATE FUNCTION lockstep.next_id(namespace text, name text) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
  RAISE feature_not_supported USING MESSAGE = 'lockstep.next_id works only as a statement of its own, through Lockstep',
    HINT = 'Send SELECT lockstep.next_id(''shop'', ''order'') by itself, with literals or parameters, and use its result in the next statement.';
END $$;

CREATE FUNCTION lockstep.next_segment(namespace text, name text, step bigint, OUT first_id bigint, OUT last_id bigint) LANGUAGE plpgsql AS $$
BEGIN
  RAISE feature_not_supported USING MESSAGE = 'lockstep.next_segment works only as a statement of its own, through Lockstep',
    HINT = 'Send SELECT * FROM lockstep.next_segment(''shop'', ''order'', 1000) by itself, with literals or parameters.';
END $$;
