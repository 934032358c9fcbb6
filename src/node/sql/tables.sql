-- The tables that Lockstep keeps in every database. None of them is copied between nodes as rows.

-- The publication comes first: decoding any row fails while it is missing.
DO $$ BEGIN
  EXECUTE 'CREATE PUBLICATION lockstep FOR ALL TABLES'
    || CASE WHEN current_setting('server_version_num')::int >= 180000
            THEN ' WITH (publish_generated_columns = stored)' ELSE '' END;
END $$;

CREATE SCHEMA IF NOT EXISTS lockstep;

CREATE TABLE lockstep.installation (
  version int PRIMARY KEY,
  -- Signs what the triggers remember in settings, which any role can overwrite.
  secret uuid NOT NULL DEFAULT gen_random_uuid()
);
INSERT INTO lockstep.installation VALUES (1);

-- How far this database has come. It moves in the same transaction as the rows.
CREATE TABLE lockstep.progress (
  only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
  epoch bigint NOT NULL DEFAULT 0,
  lsn pg_lsn NOT NULL DEFAULT '0/0',
  -- The node holds every record of that branch of the journal up to this index, in all its databases.
  journal text NOT NULL DEFAULT '',
  floor bigint NOT NULL DEFAULT 0,
  -- The tenure in which this node led, until it follows again, and that tenure's first epoch.
  tenure text NOT NULL DEFAULT '',
  tenure_epoch bigint NOT NULL DEFAULT 0,
  -- The one connection that may move it, and the member list which that connection's proxy knew.
  writer text NOT NULL DEFAULT '',
  generation bigint NOT NULL DEFAULT 0,
  -- In "postgres": a repair has begun and not finished, so no position on this node can be trusted.
  repair text NOT NULL DEFAULT ''
);
INSERT INTO lockstep.progress DEFAULT VALUES;

-- The member list, used in the database "postgres".
CREATE TABLE lockstep.members (
  only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
  generation bigint NOT NULL,
  list text NOT NULL,
  -- What the list calls this node, and the process and the address of the proxy that holds it.
  name text NOT NULL,
  holder text NOT NULL DEFAULT current_setting('application_name'),
  holder_address inet DEFAULT inet_client_addr()
);

CREATE TABLE lockstep.names (
  epoch bigint,
  lsn pg_lsn,
  ordinal int,
  operation text NOT NULL,
  kind text NOT NULL,
  name text NOT NULL,
  id uuid NOT NULL,
  old_name text,
  old_id uuid,
  definition text NOT NULL,
  role text,
  settings jsonb NOT NULL,
  PRIMARY KEY (epoch, lsn, ordinal)
);
-- A name can be longer than an index entry.
CREATE INDEX ON lockstep.names (hashtextextended(name, 0), epoch, lsn, ordinal);

-- The way into the stream for all that is not a row. A note is inserted and deleted at once, so it
-- commits, rolls back and keeps its order exactly as rows do, and only a superuser can write one.
CREATE TABLE lockstep.notes (
  id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
  body text NOT NULL,
  CHECK (has_table_privilege('pg_authid'::regclass, 'TRUNCATE'))
);

-- Sequences as tickets found them. Many transactions write one, so it has no index and nothing
-- deletes from it: the rows are for the stream alone, and the proxy truncates it now and then.
CREATE TABLE lockstep.readings (
  stamp pg_lsn,
  sequence oid,
  name text,
  value bigint,
  called boolean,
  rising boolean,
  CHECK (has_table_privilege('pg_authid'::regclass, 'TRUNCATE'))
) WITH (autovacuum_enabled = false);

-- What one event trigger tells a later one about the same statement.
CREATE UNLOGGED TABLE lockstep.scratch (
  xid xid8 NOT NULL DEFAULT pg_current_xact_id(),
  scope text NOT NULL,
  kind text NOT NULL,
  value jsonb
);
CREATE INDEX ON lockstep.scratch (xid);

-- Tables that were given REPLICA IDENTITY FULL for want of a key, and what they had before.
CREATE TABLE lockstep.keyless (relation oid PRIMARY KEY, identity "char" NOT NULL);

-- The large objects that the followers know of.
CREATE TABLE lockstep.large_objects (oid oid PRIMARY KEY);

-- The functions and checks that lockstep.tame has changed for the time being.
CREATE TABLE lockstep.tamed (object oid NOT NULL, is_function boolean NOT NULL);

CREATE FUNCTION lockstep.note(kind text, body json) RETURNS void LANGUAGE plpgsql AS $$
DECLARE written tid;
BEGIN
  INSERT INTO lockstep.notes (body) VALUES (json_build_object(kind, note.body)) RETURNING ctid INTO written;
  DELETE FROM lockstep.notes WHERE ctid = written;
END $$;

-- The types, other than built-in ones, that a table's columns are made of.
CREATE FUNCTION lockstep.type_parts(relation oid, only_column name DEFAULT NULL) RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(
    WITH RECURSIVE parts (oid) AS (
      SELECT atttypid FROM pg_attribute WHERE attrelid = relation AND atttypid >= 16384 AND attname = coalesce(only_column, attname)
      UNION SELECT part FROM parts, LATERAL (
        SELECT unnest(ARRAY[typbasetype, typelem] || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid)
                      || ARRAY(SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)))
          FROM pg_type t WHERE t.oid = parts.oid) inside (part) WHERE part >= 16384)
    SELECT oid FROM parts);
END $$;

CREATE PROCEDURE lockstep.fail(code text, message text, hint text) LANGUAGE plpgsql AS $$
BEGIN
  RAISE EXCEPTION USING ERRCODE = code, MESSAGE = message, HINT = hint;
END $$;

CREATE PROCEDURE lockstep.refuse(what text, hint text) LANGUAGE plpgsql AS $$
BEGIN
  CALL lockstep.fail('0A000', pg_catalog.concat('Lockstep cannot replicate ', what), hint);
END $$;
