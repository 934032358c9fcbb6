-- Every table needs a replica identity, or PostgreSQL refuses to update it while it is published.

-- Gives FULL to those of these tables that have no usable key, and takes it back once they have one.
-- The catalog is written directly: ALTER TABLE would fire triggers, and fails while any are pending.
CREATE FUNCTION lockstep.fit_identities(tables oid[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE t record;
BEGIN
  -- These stream no rows. They are listed only to show that they have been seen.
  INSERT INTO lockstep.keyless SELECT oid, relreplident FROM pg_class WHERE oid = ANY (tables) AND (relkind = 'm' OR relkind = 'r' AND relpersistence = 'u')
    ON CONFLICT DO NOTHING;
  FOR t IN
    SELECT c.oid, c.relreplident, chosen, EXISTS (
             SELECT FROM pg_index
              WHERE indrelid = c.oid AND indisvalid AND indimmediate
                AND CASE chosen WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident ELSE false END
                AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attnum = ANY (indkey) AND attgenerated <> '')) keyed
      FROM pg_class c LEFT JOIN lockstep.keyless ON relation = c.oid,
           LATERAL (SELECT CASE c.relreplident WHEN 'f' THEN coalesce(identity, 'f') ELSE c.relreplident END) choice (chosen)
     WHERE c.oid = ANY (tables) AND c.oid >= 16384 AND relkind = 'r' AND relpersistence = 'p' AND chosen <> 'f'
  LOOP
    IF t.keyed AND t.relreplident = 'f' THEN
      DELETE FROM lockstep.keyless WHERE relation = t.oid;
      UPDATE pg_class SET relreplident = t.chosen WHERE oid = t.oid;
    ELSIF NOT t.keyed AND t.relreplident <> 'f' THEN
      INSERT INTO lockstep.keyless VALUES (t.oid, t.chosen) ON CONFLICT (relation) DO UPDATE SET identity = t.chosen;
      UPDATE pg_class SET relreplident = 'f' WHERE oid = t.oid;
    END IF;
  END LOOP;
END $$;

SELECT lockstep.fit_identities(ARRAY(SELECT oid FROM pg_class WHERE relkind IN ('r', 'm')));
