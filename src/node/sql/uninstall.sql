-- Takes Lockstep out of one database.

DELETE FROM pg_depend
 WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'plpgsql')
   AND (SELECT schema = 'lockstep' OR identity = 'lockstep' OR type = 'event trigger' FROM pg_identify_object(classid, objid, 0));
DROP EVENT TRIGGER "~lockstep_start", "!lockstep_rewrite", "!lockstep_drop", "!lockstep_end";
DROP PUBLICATION lockstep;
UPDATE pg_class SET relreplident = identity FROM lockstep.keyless WHERE oid = relation AND relreplident = 'f';
DO $$ BEGIN
  IF NOT EXISTS (TABLE lockstep.id_segments) THEN
    DROP SCHEMA lockstep CASCADE;
    RETURN;
  END IF;
  -- Counters stay for the next install, or their IDs would be issued again.
  CREATE SCHEMA "lockstep kept";
  ALTER TABLE lockstep.id_segments SET SCHEMA "lockstep kept";
  DROP SCHEMA lockstep CASCADE;
  ALTER SCHEMA "lockstep kept" RENAME TO lockstep;
  COMMENT ON SCHEMA lockstep IS 'The ID counters of Lockstep, version 1';
  DELETE FROM pg_init_privs WHERE (classoid, objoid) = ('pg_class'::regclass, 'lockstep.id_segments'::regclass);
END $$;
DELETE FROM pg_shseclabel WHERE classoid = 'pg_shseclabel'::regclass;
