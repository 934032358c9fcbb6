-- Takes Lockstep out of one database.

DELETE FROM pg_depend
 WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'plpgsql')
   AND (SELECT schema = 'lockstep' OR identity = 'lockstep' OR type = 'event trigger' FROM pg_identify_object(classid, objid, 0));
DROP EVENT TRIGGER "~lockstep_start", "!lockstep_rewrite", "!lockstep_drop", "!lockstep_end";
DROP PUBLICATION lockstep;
UPDATE pg_class SET relreplident = identity FROM lockstep.keyless WHERE oid = relation AND relreplident = 'f';
DROP SCHEMA lockstep CASCADE;
DELETE FROM pg_shseclabel WHERE classoid = 'pg_shseclabel'::regclass;
