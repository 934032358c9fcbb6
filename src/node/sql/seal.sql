-- Sets the rights on all that was installed, hides it from pg_dump, and starts the triggers.

DO $$
DECLARE item record;
BEGIN
  -- Default privileges may have given something away.
  FOR item IN
    SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END holder
      FROM (SELECT grantee FROM pg_default_acl, aclexplode(defaclacl) UNION SELECT 0) holders WHERE grantee <> current_user::text::regrole
  LOOP
    EXECUTE format('REVOKE ALL ON SCHEMA lockstep FROM %1$s; REVOKE ALL ON ALL TABLES IN SCHEMA lockstep FROM %1$s;
                    REVOKE ALL ON ALL ROUTINES IN SCHEMA lockstep FROM %1$s', item.holder);
  END LOOP;
  GRANT USAGE ON SCHEMA lockstep TO PUBLIC;
  GRANT EXECUTE ON ROUTINE lockstep.ticket, lockstep.record_ddl, lockstep.on_ddl, lockstep.fail, lockstep.refuse, lockstep.text_length TO PUBLIC;

  -- Values are turned into text one way, whatever the client's session has set.
  -- Catalogs are read by their indexes alone, so that the cost does not grow with the number of tables.
  FOR item IN SELECT unnest('{record_transaction, record_untraced, record_statement}'::text[]) name LOOP
    EXECUTE format($q$ALTER FUNCTION lockstep.%I SET search_path = pg_catalog, pg_temp SET DateStyle = ISO SET IntervalStyle = postgres
      SET TimeZone = UTC SET extra_float_digits = 3 SET bytea_output = hex SET lc_monetary = 'C' SET standard_conforming_strings = on
      SET quote_all_identifiers = off SET debug_print_plan = off SET jit = off
      SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off$q$, item.name);
  END LOOP;

  -- They read Lockstep's views, which a session can forbid itself in all but the oldest releases.
  FOR item IN SELECT unnest('{record_transaction, record_ddl}'::text[]) name FROM pg_settings WHERE pg_settings.name = 'restrict_nonsystem_relation_kind' LOOP
    EXECUTE format($q$ALTER FUNCTION lockstep.%I SET restrict_nonsystem_relation_kind = ''$q$, item.name);
  END LOOP;

  -- Row security with no policy also keeps out pg_read_all_data and pg_write_all_data.
  FOR item IN SELECT oid::regclass name FROM pg_class WHERE relnamespace = 'lockstep'::regnamespace AND relkind = 'r' LOOP
    EXECUTE format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', item.name);
  END LOOP;
  FOR item IN SELECT oid::regclass name FROM pg_class WHERE relnamespace = 'lockstep'::regnamespace AND relkind = 'v' LOOP
    EXECUTE format('ALTER VIEW %s SET (security_invoker)', item.name);
  END LOOP;

  -- Triggers fire in name order. Ours come last before a statement and first after it, so that
  -- what users' event triggers do keeps its place around the statement.
  FOR item IN SELECT * FROM (VALUES ('~lockstep_start', 'ddl_command_start'), ('!lockstep_rewrite', 'table_rewrite'),
                                    ('!lockstep_drop', 'sql_drop'), ('!lockstep_end', 'ddl_command_end')) t (name, event)
  LOOP
    EXECUTE format('CREATE EVENT TRIGGER %1$I ON %2$I EXECUTE FUNCTION lockstep.on_ddl(); ALTER EVENT TRIGGER %1$I ENABLE ALWAYS', item.name, item.event);
  END LOOP;
END $$;

-- pg_dump leaves out the members of an extension, with the privileges that they joined it with,
-- and plpgsql is always there.
WITH ours (class, object, acl) AS (
  SELECT tableoid, oid, nspacl FROM pg_namespace WHERE nspname = 'lockstep'
  UNION ALL SELECT tableoid, oid, relacl FROM pg_class WHERE relnamespace = 'lockstep'::regnamespace AND relkind IN ('r', 'v')
  UNION ALL SELECT tableoid, oid, proacl FROM pg_proc WHERE pronamespace = 'lockstep'::regnamespace
  UNION ALL SELECT tableoid, oid, NULL FROM pg_event_trigger WHERE evtfoid = 'lockstep.on_ddl'::regproc
  UNION ALL SELECT tableoid, oid, NULL FROM pg_publication WHERE pubname = 'lockstep'
), privileges AS (
  INSERT INTO pg_init_privs SELECT object, class, 0, 'e', acl FROM ours WHERE acl IS NOT NULL
)
INSERT INTO pg_depend SELECT class, object, 0, e.tableoid, e.oid, 0, 'e' FROM ours, pg_extension e WHERE extname = 'plpgsql';
