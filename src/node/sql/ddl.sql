-- The event triggers that turn each DDL statement into a note for the followers.

CREATE FUNCTION lockstep.columns_definition(relation oid) RETURNS text LANGUAGE sql BEGIN ATOMIC
  SELECT coalesce(string_agg(
           format('%I %s', attname, format_type(atttypid, atttypmod))
           || CASE WHEN attcollation <> typcollation THEN ' COLLATE ' || attcollation::regcollation ELSE '' END
           || CASE WHEN attnotnull THEN ' NOT NULL' ELSE '' END, ', ' ORDER BY attnum), '')
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped;
END;

-- A table that a query made, without the query: its rows come from the lead.
CREATE FUNCTION lockstep.table_definition(relation oid) RETURNS text LANGUAGE sql BEGIN ATOMIC
  SELECT format('CREATE %sTABLE %s (%s) USING %I', CASE relpersistence WHEN 'u' THEN 'UNLOGGED ' END,
                c.oid::regclass, lockstep.columns_definition(c.oid), amname)
         || coalesce(' WITH (' || (SELECT string_agg(format('%s = %L', option_name, option_value), ', ') FROM pg_options_to_table(reloptions)) || ')', '')
         || coalesce(' TABLESPACE ' || quote_ident(spcname), '')
    FROM pg_class c JOIN pg_am a ON a.oid = relam LEFT JOIN pg_tablespace t ON t.oid = reltablespace WHERE c.oid = relation;
END;

-- EXPLAIN ANALYZE CREATE fires no trigger, and leaves the only kind of table that has neither a key
-- nor a row in lockstep.keyless.
CREATE FUNCTION lockstep.record_silent_tables() RETURNS void LANGUAGE plpgsql AS $$
DECLARE t record;
BEGIN
  FOR t IN
    SELECT DISTINCT c.oid, pg_get_userbyid(relowner) role, relkind = 'm' is_view, relispopulated FROM pg_lock_status() held JOIN pg_class c ON c.oid = held.relation
     WHERE held.pid = pg_backend_pid() AND held.mode = 'AccessExclusiveLock' AND c.oid >= 16384
       AND relkind IN ('r', 'm') AND relpersistence <> 't' AND NOT relhasindex AND relrewrite = 0 AND lockstep.written(c.xmin, NULL)
       AND relreplident = 'd' AND NOT EXISTS (SELECT FROM lockstep.keyless WHERE relation = c.oid) ORDER BY 1
  LOOP
    PERFORM lockstep.fit_identities(ARRAY[t.oid]), lockstep.note('ddl', json_build_object(
      'tag', 'CREATE TABLE AS', 'creates', t.oid::bigint, 'role', t.role, 'definition', CASE WHEN NOT t.is_view THEN lockstep.table_definition(t.oid)
        ELSE format('CREATE MATERIALIZED VIEW %s AS %s WITH NO DATA', t.oid::regclass, rtrim(pg_get_viewdef(t.oid), ';')) END,
      'after', ARRAY(SELECT format('SELECT lockstep.try_as(%L, %L, %L)', t.role, '{}', 'REFRESH MATERIALIZED VIEW ' || t.oid::regclass) WHERE t.is_view AND t.relispopulated),
      'objects', json_build_array(json_build_object('kind', CASE WHEN t.is_view THEN 'materialized view' ELSE 'table' END, 'name', t.oid::regclass))));
  END LOOP;
END $$;

-- Sends all of a table's rows. COPY reads them, since planning a query would run the owner's code.
CREATE FUNCTION lockstep.reload(relation regclass) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  file text := format('%s/pg_stat_tmp/lockstep_%s', current_setting('data_directory'), pg_backend_pid());
  piece CONSTANT int := 256 * 1024;
BEGIN
  EXECUTE format('COPY %s TO %L (ENCODING UTF8)', relation, file);
  PERFORM lockstep.note('reload', json_build_object('id', c.oid::bigint, 'schema', nspname, 'name', relname, 'columns', ARRAY(
            SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum), 'identity', '[]'::json, 'types', ARRAY(
        SELECT (WITH RECURSIVE up (oid, next) AS (
            SELECT oid, typbasetype FROM pg_type WHERE oid = atttypid UNION ALL SELECT b.oid, b.typbasetype FROM up JOIN pg_type b ON b.oid = next)
            SELECT oid::bigint FROM up WHERE next = 0)
        FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum)))
     FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = relation;
  PERFORM lockstep.note('rows', to_json(translate(encode(pg_read_binary_file(file, at, piece), 'base64'), E'\n', '')))
     FROM generate_series(0, (pg_stat_file(file)).size - 1, piece) at;
  EXECUTE format('COPY (SELECT WHERE false) TO %L', file);
END $$;

-- The text that the running statement is part of, given the frames of the call stack above it.
CREATE FUNCTION lockstep.source(frames text, tag text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  bodies text[];
  source text := frames;
BEGIN
  IF frames = '' THEN
    source := current_query();
    -- Only the proxy starts a string this way, and it then names each DDL statement as it comes.
    IF starts_with(source, '/*lockstep*/') THEN
      source := coalesce(current_setting('lockstep.statement', true), '');
    END IF;
    -- The words of a migration's heading are not the statement's.
    IF ascii(source) < ascii('A') THEN
      source := regexp_replace(source, '^(\s|;|--[^\n\r]*)+', '');
    END IF;
  ELSIF NOT starts_with(frames, 'SQL statement "') THEN
    bodies := ARRAY(SELECT DISTINCT prosrc FROM pg_proc JOIN pg_language l ON l.oid = prolang
                     WHERE lanname = 'sql' AND starts_with(frames, format('SQL function "%s" ', proname)) AND prosrc ~* split_part(tag, ' ', 1));
    IF cardinality(bodies) <> 1 THEN
      CALL lockstep.refuse('DDL in a SQL function that shares its name with another that holds DDL', 'Rename one, or write it in PL/pgSQL.');
    END IF;
    source := bodies[1];
  END IF;
  IF tag IN ('CREATE FUNCTION', 'CREATE PROCEDURE', 'COMMENT') OR source !~* 'password' THEN
    RETURN source;
  END IF;
  -- A neighbouring statement's password must not reach the write-ahead log.
  RETURN regexp_replace(source, $r$(\m(?:create|alter)\s+(?:role|user|group)\s[^;(]*\mpassword\s+)'(?:[^']|'')+'$r$, $r$\1''$r$, 'gi');
END $$;

-- Whether an object is built on one of this session's temporary objects, and so will go with it.
CREATE FUNCTION lockstep.rests_on_temporary(class oid, object oid) RETURNS boolean LANGUAGE sql BEGIN ATOMIC
  WITH RECURSIVE below (class, object) AS (
    VALUES (class, object)
    UNION SELECT classid, objid FROM pg_depend
           WHERE (refclassid, refobjid) = (class, object) AND classid IN ('pg_attrdef'::regclass, 'pg_constraint'::regclass) AND deptype = 'a'
    UNION SELECT next.* FROM below, LATERAL (SELECT refclassid, refobjid FROM pg_depend WHERE (classid, objid) = (below.class, below.object) OFFSET 0) next)
  SELECT EXISTS (SELECT FROM below WHERE below.object = pg_my_temp_schema());
END;

-- Notes a statement that has just ended. `statement` has its tag, source, role and settings.
CREATE FUNCTION lockstep.record_statement(statement jsonb, tables oid[], told jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  tag text := statement->>'tag';
  source text := statement->>'source';
  temporary CONSTANT text := '\mpg_temp(_\d+)?\.';
  main record;
  t record;
  objects jsonb;
  definition text;        -- What a follower runs, where that is not the statement itself.
  before text[] := '{}';  -- Run as a superuser, before the statement.
  around text[] := '{}';  -- Run as the role, before the statement.
  amend text[] := '{}';   -- Run as the role, after it.
  after text[] := '{}';   -- Run as a superuser, after that.
  reloads oid[] := '{}';
  outdated oid[];         -- Tables in which values have changed, though no row is sent.
  validations text[];
BEGIN
  SELECT classid, objid, object_identity, bool_and(object_identity ~ temporary OR schema_name = 'pg_temp') OVER () all_temporary INTO main
    FROM pg_event_trigger_ddl_commands() WITH ORDINALITY ORDER BY command_tag <> tag, ordinality LIMIT 1;
  IF tag LIKE 'DROP %' THEN
    objects := jsonb_path_query_array(told, '$[*].drop[*] ? (@.original == true && @.temporary == false)');
    IF tag = 'DROP OWNED' THEN
      objects := objects || '{"kind": "privileges", "name": "owned"}';
    ELSIF told @? '$[*].drop[*] ? (@.original == true && @.temporary == true)' THEN
      definition := (SELECT format('%s %s CASCADE', tag, string_agg(o->>'name', ', ')) FROM jsonb_array_elements(objects) o);
    END IF;
    IF tag <> 'DROP SCHEMA' AND objects <> '[]' THEN
      objects := objects || jsonb_path_query_array(told, '$[*].drop[*] ? (@.original == false && @.temporary == false && (@.kind == "table" || @.kind == "table column"))');
    END IF;
  ELSIF NOT FOUND THEN
    -- A few forms of ALTER report no command, though they did something.
    objects := CASE WHEN tag LIKE 'ALTER %' AND source !~* '\mif\s+exists\M|pg_temp'
                    THEN jsonb_build_array(jsonb_build_object('kind', lower(substr(tag, 7)), 'name', coalesce(told #>> '{0, drop, 0, name}', 'all'))) END;
  ELSIF main.all_temporary THEN
    objects := NULL;
  ELSIF pg_my_temp_schema() <> 0 AND lockstep.rests_on_temporary(main.classid, main.objid) THEN
    IF main.classid = 'pg_class'::regclass THEN
      CALL lockstep.refuse('a lasting table that depends on a temporary object', 'Make both temporary, or neither.');
    END IF;
  ELSE
    objects := (SELECT jsonb_agg(DISTINCT jsonb_build_object('kind', lower(object_type), 'name', coalesce(object_identity, 'privileges'),
                         'last', CASE WHEN tag LIKE 'ALTER %' THEN (SELECT quote_ident(object_names[cardinality(object_names)])
                                                                      FROM pg_identify_object_as_address(classid, objid, objsubid)) END))
                  FROM pg_event_trigger_ddl_commands() WHERE command_tag = tag OR objid = main.objid);
  END IF;
  IF coalesce(objects, '[]') = '[]' THEN
    -- There is nothing to repeat, but the proxy counts its way through strings of statements.
    PERFORM lockstep.note('ddl', statement::json) WHERE source ~ ';\s*\S';
    RETURN;
  END IF;

  -- Temporary tables that the statement names are stood in for by empty ones.
  IF pg_my_temp_schema() <> 0 AND (tag IN ('GRANT', 'REVOKE') OR tag LIKE 'CREATE%TABLE' AND source ~* '\mlike\M') THEN
    around := ARRAY(SELECT format('CREATE TEMP TABLE %I (%s)', relname, lockstep.columns_definition(oid)) FROM pg_class
                     WHERE relnamespace = pg_my_temp_schema() AND relkind IN ('r', 'p', 'v', 'S', 'c')
                       AND source ~* ('(?<![\w$])' || regexp_replace(relname, '(\W)', '\\\1', 'g') || '(?![\w$])'));
    IF around <> '{}' AND source ~* '\mincluding\M' THEN
      CALL lockstep.refuse('LIKE a temporary table with INCLUDING', 'Add the defaults and constraints with ALTER TABLE.');
    END IF;
    statement := statement || jsonb_build_object('optional', tag IN ('GRANT', 'REVOKE') AND (around <> '{}' OR source ~* 'pg_temp' OR EXISTS (
      SELECT FROM pg_type WHERE typnamespace = pg_my_temp_schema() AND typrelid = 0 AND strpos(lower(source), lower(typname)) > 0)));
  END IF;

  IF tag IN ('CREATE TABLE AS', 'SELECT INTO') THEN
    definition := lockstep.table_definition(main.objid);
    statement := statement || jsonb_build_object('creates', main.objid::bigint);
  ELSIF tag = 'CREATE MATERIALIZED VIEW' THEN
    after := ARRAY(SELECT format('SELECT lockstep.try_as(%L, %L, %L)', statement->>'role', statement->'settings', 'REFRESH MATERIALIZED VIEW ' || oid::regclass)
                     FROM pg_class WHERE oid = main.objid AND relispopulated);
  ELSIF tag = 'REFRESH MATERIALIZED VIEW' THEN
    statement := statement || '{"optional": true}';
    -- Where that fails, the view has no rows rather than old ones.
    after := ARRAY[format($u$UPDATE pg_class SET relispopulated = false WHERE oid = %L::regclass AND current_setting('lockstep.left_out', true) = 'on'$u$, main.object_identity)];
  ELSIF main.classid = 'pg_proc'::regclass AND source ~* '\m(set\s+"?(role|session)|from\s+current\M)' THEN
    -- These settings take their values from the session, or cannot be checked in another.
    after := ARRAY(SELECT format('UPDATE pg_proc SET proconfig = %L WHERE oid = %L::regprocedure', proconfig, oid::regprocedure) FROM pg_proc WHERE oid = main.objid);
  ELSIF tag = 'CREATE INDEX' THEN
    before := ARRAY[format('SELECT lockstep.drop_placeholder(%L)', main.object_identity)];
  ELSIF tag = 'CREATE EXTENSION' OR tag = 'ALTER EXTENSION' AND source ~* '\mupdate\M' THEN
    -- A follower's run of the script fills these too, so the lead's rows take their place.
    reloads := ARRAY(SELECT c.oid FROM pg_extension e JOIN pg_depend ON refobjid = e.oid AND deptype = 'e' JOIN pg_class c ON c.oid = objid
                      WHERE lockstep.written(e.xmin, NULL) AND classid = 'pg_class'::regclass AND relkind = 'r' AND relpersistence = 'p');
    statement := statement || jsonb_build_object('replaces', reloads::bigint[]);
  ELSIF tag = 'ALTER SCHEMA' AND source ~* '\mrename\M' THEN
    PERFORM pg_advisory_xact_lock(1819239275, 1);  -- See lockstep.sequence_state.
    -- An open transaction's rows would reach the followers later, under the old name.
    FOR t IN SELECT oid FROM pg_class WHERE relnamespace = main.objid AND relkind = 'r' LOOP
      EXECUTE format('LOCK ONLY %s IN SHARE MODE', t.oid::regclass);
    END LOOP;
  ELSIF tag = 'ALTER TABLE' AND source ~* '\mdetach\M.*\m(concurrently|finalize)\M' THEN
    before := ARRAY[format('UPDATE pg_inherits SET inhdetachpending = false WHERE inhdetachpending AND inhparent = %L::regclass', main.object_identity)];
    -- This form leaves the partition's bounds behind as a constraint.
    after := ARRAY(SELECT format('SELECT lockstep.add_constraint(%L, %L, %L)', conrelid::regclass, conname, pg_get_constraintdef(k.oid))
                     FROM pg_constraint k JOIN pg_class c ON c.oid = conrelid
                    WHERE contype = 'c' AND NOT relispartition AND lockstep.written(c.xmin, NULL));
  END IF;

  -- A rewrite computes values, so a follower rewrites an empty table and takes the lead's rows.
  FOR t IN
    SELECT c.oid, relpersistence, bit_or((r->'rewrite'->1)::int) reasons
      FROM jsonb_array_elements(told) r JOIN pg_class c ON c.oid = (r->'rewrite'->>0)::oid
     WHERE relkind = 'r' AND relpersistence <> 't' GROUP BY 1, 2
  LOOP
    CONTINUE WHEN t.reasons & 3 = 0 AND source !~* '\musing\M' AND NOT lockstep.runs_users_code(
      lockstep.type_parts(t.oid), (SELECT string_agg(conbin::text, '') FROM pg_constraint WHERE conrelid = t.oid AND lockstep.written(xmin, NULL)));
    -- A change of type checks the foreign keys that point here, and needs the rows for that.
    IF source !~* '\mtype\M' OR NOT EXISTS (SELECT FROM pg_constraint WHERE confrelid = t.oid) THEN
      before := before || format('SELECT lockstep.empty(%L)', t.oid::regclass);
    END IF;
    reloads := reloads || t.oid;
  END LOOP;
  after := after || ARRAY(SELECT format('SELECT lockstep.empty(%L)', relation::regclass) FROM unnest(reloads) relation);

  IF tag IN ('ALTER TABLE', 'ALTER DOMAIN') AND source ~* '\m(check|validate)\M' THEN
    -- A check can read the clock or the session, so a follower takes the lead's word that it holds.
    validations := ARRAY(SELECT format('SELECT lockstep.mark_valid(%L, %L, %L)', nullif(conrelid, 0)::regclass, nullif(contypid, 0)::regtype, conname)
                           FROM pg_constraint WHERE contype = 'c' AND convalidated AND (conrelid = ANY (tables) OR contypid = ANY (tables)) AND lockstep.written(xmin, NULL));
    before := before || validations;
    after := after || validations;
  END IF;
  IF tag = 'ALTER TABLE' AND source ~* '\madd\M' THEN
    -- The value that existing rows show in a new column.
    after := after || ARRAY(SELECT format('SELECT lockstep.put_missing_value(%L, %L, %L)', attrelid::regclass, attname, attmissingval)
                              FROM pg_attribute WHERE attrelid = ANY (tables) AND atthasmissing AND lockstep.written(xmin, NULL));
  END IF;
  IF source ~* $r$'\s*(now|today|tomorrow|yesterday)\M$r$ THEN
    amend := ARRAY(SELECT format('ALTER TABLE ONLY %s ALTER %I SET DEFAULT %s', adrelid::regclass, attname, pg_get_expr(adbin, adrelid))
                     FROM pg_attrdef d JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
                    WHERE adrelid = ANY (tables) AND attgenerated = '' AND lockstep.written(d.xmin, NULL)
                   UNION ALL
                   SELECT format('CREATE OR REPLACE VIEW %s %s AS %s', oid::regclass, 'WITH (' || array_to_string(reloptions, ', ') || ')', pg_get_viewdef(oid))
                     FROM pg_class WHERE tag = 'CREATE VIEW' AND oid = main.objid);
  END IF;
  IF source ~* '\mfor\s+values\M.*(\mcurrent_|\mlocaltime|now|today|tomorrow|yesterday|\(.*\w\()' AND tag <> 'CREATE SCHEMA' THEN
    -- Bounds that were computed. The newest partition is the one that this statement made.
    statement := statement || jsonb_build_object('bound', (
      SELECT pg_get_expr(relpartbound, c.oid) FROM pg_inherits i JOIN pg_class c ON c.oid = inhrelid
       WHERE main.objid IN (inhrelid, inhparent) AND lockstep.written(i.xmin, NULL) ORDER BY age(i.xmin), i.cmin::text::bigint DESC LIMIT 1));
  END IF;

  IF tag = 'ALTER TABLE' AND source ~* '\m(add|type)\M' THEN
    outdated := ARRAY(
      SELECT oid FROM pg_class c WHERE oid = ANY (tables) AND oid <> ALL (reloads) AND CASE WHEN relkind = 'r' AND (
        told @? format('$[*].rewrite[0] ? (@ == "%s")', oid)::jsonpath OR EXISTS (
          SELECT FROM pg_attribute a LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
           WHERE attrelid = c.oid AND atthasmissing AND lockstep.written(a.xmin, NULL)
             AND (coalesce(adbin::text ~ ':funcformat [03] |\{SQLVALUEFUNCTION ', true) OR source ~* $r$'\s*(now|today|tomorrow|yesterday)\s*'$r$)))
        THEN pg_relation_size(oid) > 0 END);
  ELSIF tag = 'ALTER TYPE' AND source ~* '\mrename\s+value\M' THEN
    outdated := ARRAY(SELECT oid FROM pg_class WHERE oid >= 16384 AND CASE relkind WHEN 'r' THEN main.objid = ANY (lockstep.type_parts(oid)) END);
  END IF;
  objects := objects || to_jsonb(ARRAY(SELECT jsonb_build_object('kind', 'table values', 'name', oid::regclass) FROM pg_class WHERE oid = ANY (outdated) AND relpersistence = 'p'));

  PERFORM lockstep.note('ddl', (statement || jsonb_build_object(
    'definition', definition, 'objects', objects, 'is_reloaded', reloads <> '{}',
    'old_name', jsonb_path_query_first(told, '$[*].name'), 'before', before, 'around', around, 'amend', amend, 'after', after))::json);
  PERFORM lockstep.reload(oid) FROM pg_class WHERE oid = ANY (reloads) AND relpersistence = 'p';
END $$;

-- The objects of the statement that has just ended, and the tables below them, but for temporary ones.
CREATE FUNCTION lockstep.touched() RETURNS oid[] LANGUAGE plpgsql AS $$
DECLARE
  level oid[] := ARRAY(SELECT DISTINCT objid FROM pg_event_trigger_ddl_commands() WHERE objid IS NOT NULL);
  objects oid[] := '{}';
BEGIN
  WHILE level <> '{}' LOOP
    objects := objects || ARRAY(SELECT object FROM unnest(level) object WHERE (SELECT relpersistence FROM pg_class WHERE oid = object) IS DISTINCT FROM 't');
    level := ARRAY(SELECT DISTINCT inhrelid FROM pg_inherits WHERE inhparent = ANY (level));
  END LOOP;
  RETURN objects;
END $$;

-- Does the work of every event trigger. It takes its arguments on trust, so it first checks that
-- lockstep.on_ddl is its caller: no other statement can show as that frame and still parse.
CREATE FUNCTION lockstep.record_ddl(event text, tag text, role name, search_path text, conforming text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET lc_messages = 'C' SET standard_conforming_strings = on SET debug_print_plan = off SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off AS $$
DECLARE
  caller CONSTANT text := E'SQL statement "SELECT lockstep.record_ddl(tg_event, tg_tag, current_user, pg_catalog.current_setting(''search_path''),\n'
    '    pg_catalog.current_setting(''standard_conforming_strings'')) AS done"\nPL/pgSQL function ';
  applying boolean := false;
  frames text;
  here text;
  source text;
  told jsonb;
  objects oid[];
BEGIN
  GET DIAGNOSTICS frames = PG_CONTEXT;
  frames := substr(frames, strpos(frames, E'\n') + 1);
  here := split_part(substr(frames, length(caller) + 1), E'\n', 1);
  IF NOT starts_with(frames, caller) OR strpos(here, 'on_ddl()') = 0 THEN
    RAISE insufficient_privilege USING MESSAGE = 'lockstep.record_ddl can only be called by its event triggers';
  END IF;
  frames := substr(frames, length(caller) + length(here) + 2);
  IF current_setting('lockstep.applying', true) = 'on' AND current_setting('session_replication_role') = 'replica' THEN
    applying := (SELECT rolsuper FROM pg_authid WHERE rolname = session_user);
  END IF;
  IF EXISTS (SELECT FROM lockstep.tamed) AND NOT (SELECT rolsuper FROM pg_authid WHERE rolname = role) THEN
    RAISE insufficient_privilege USING MESSAGE = 'only a superuser can run DDL while a dump is restored';
  END IF;
  -- DROP INDEX CONCURRENTLY fails if anything was written before it.
  IF event = 'ddl_command_start' AND (tag = 'DROP INDEX' OR applying AND tag NOT LIKE '% EXTENSION')
     OR tag = 'REINDEX' OR current_setting('transaction_read_only')::boolean THEN
    RETURN;
  END IF;
  here := md5(frames);

  -- A follower runs an extension's script itself, so the statements in it are not noted.
  IF event = 'ddl_command_end' AND tag IN ('CREATE EXTENSION', 'ALTER EXTENSION') THEN
    DELETE FROM lockstep.scratch WHERE ctid = (SELECT ctid FROM lockstep.scratch WHERE xid = pg_current_xact_id() AND kind = 'extension' LIMIT 1);
  END IF;
  IF EXISTS (SELECT FROM lockstep.scratch WHERE xid = pg_current_xact_id() AND kind = 'extension') THEN
    event := 'within ' || event;
  END IF;
  IF event LIKE '%start' AND tag IN ('CREATE EXTENSION', 'ALTER EXTENSION') THEN
    INSERT INTO lockstep.scratch (scope, kind) VALUES (here, 'extension');
  END IF;

  IF event = 'ddl_command_start' AND NOT applying THEN
    PERFORM lockstep.record_untraced(false);
    IF tag ~ '^(ALTER|DROP) (FUNCTION|ROUTINE|TEXT SEARCH)' OR tag IN ('CREATE FUNCTION', 'ALTER TYPE') AND lockstep.source(frames, tag) ~* '\m(or\s+replace|rename)\M' THEN
      INSERT INTO lockstep.scratch (scope, kind, value) SELECT here, 'generators', lines FROM lockstep.generators() lines WHERE lines IS NOT NULL;
    END IF;
    IF tag = 'DROP EXTENSION' AND lockstep.source(frames, tag) ~* '\mplpgsql\M' THEN
      CALL lockstep.refuse('DROP EXTENSION plpgsql', 'Its own functions need that language.');
    ELSIF tag IN ('ALTER SEQUENCE', 'ALTER TABLE') AND lockstep.source(frames, tag) ~* '\m(min|max)value\M|\mas\s+(small)?int' THEN
      -- New bounds are checked against the value, which a ticket would bring only afterwards.
      PERFORM lockstep.note('script', to_json(format('SELECT setval(%L, %s)', oid::regclass, pg_sequence_last_value(oid))))
         FROM pg_class WHERE oid = ANY (ARRAY(SELECT relation FROM pg_lock_status() WHERE pid = pg_backend_pid() AND mode = 'RowExclusiveLock'))
          AND CASE WHEN relkind = 'S' AND relpersistence <> 't' THEN pg_sequence_last_value(oid) IS NOT NULL END;
    ELSIF tag = 'CREATE INDEX' AND lockstep.source(frames, tag) ILIKE '%concurrently%' THEN
      -- A refusal at the end would leave an invalid index behind.
      PERFORM lockstep.require_immutable(lockstep.called_in(m[2], lockstep.schemas(search_path, role)), relation,
                CASE WHEN lockstep.source(frames, tag) ~* '\mcreate\s+unique\M' THEN 'a constraint or a partition key' ELSE 'an index or a statistic' END, role)
         FROM regexp_match(lockstep.code(lockstep.source(frames, tag)), '\mon\s+(?:only\s+)?("?[a-zA-Z_]\w*"?(?:\."?[a-zA-Z_]\w*"?)?)[\s\w]*\((.*)') m,
              to_regclass(lockstep.resolve(m[1], search_path, role)) relation
        WHERE relation IS NOT NULL;
    ELSIF tag LIKE 'ALTER %' AND lockstep.source(frames, tag) ILIKE '%schema%' THEN
      source := (regexp_match(lockstep.source(frames, tag), '\s((?:"[^"]+"|[\w$.])+)\s+set\s+schema\s', 'i'))[1];
      IF source IS NOT NULL THEN
        INSERT INTO lockstep.scratch (scope, kind, value) VALUES (here, 'name', to_jsonb(lockstep.resolve(source, search_path, role)));
      END IF;
    END IF;
  ELSIF event = 'table_rewrite' THEN
    INSERT INTO lockstep.scratch (scope, kind, value)
      VALUES (here, 'rewrite', jsonb_build_array(pg_event_trigger_table_rewrite_oid(), pg_event_trigger_table_rewrite_reason()));
  ELSIF event = 'sql_drop' THEN
    DELETE FROM lockstep.keyless WHERE relation IN (SELECT objid FROM pg_event_trigger_dropped_objects() WHERE classid = 'pg_class'::regclass AND objsubid = 0);
    INSERT INTO lockstep.scratch (scope, kind, value)
      SELECT here, 'drop', jsonb_agg(jsonb_build_object('kind', object_type, 'name', object_identity, 'original', original,
                                                        'temporary', is_temporary OR object_identity ~ '\mpg_temp(_\d+)?\.'))
        FROM pg_event_trigger_dropped_objects();
  ELSIF event = 'ddl_command_end' THEN
    WITH taken AS (DELETE FROM lockstep.scratch WHERE xid = pg_current_xact_id() AND scope = here RETURNING jsonb_build_object(kind, value) item)
      SELECT coalesce(jsonb_agg(item), '[]') INTO told FROM taken;
    objects := lockstep.touched();
    source := lockstep.source(frames, tag);
    IF source ~* '\mreplica\s+identity\M' THEN
      DELETE FROM lockstep.keyless WHERE relation IN (SELECT objid FROM pg_event_trigger_ddl_commands());
    END IF;
    -- What a statement takes away, or an extension brings, is not among its commands.
    PERFORM lockstep.fit_identities(CASE
      WHEN tag LIKE '% EXTENSION' OR tag <> 'ALTER TABLE' AND told @? '$[*].drop[*] ? (@.kind == "table column")'
           OR tag NOT IN ('ALTER TABLE', 'DROP TABLE') AND told @? '$[*].drop[*] ? (@.kind == "index")'
        THEN ARRAY(SELECT oid FROM pg_class WHERE relkind IN ('r', 'm') AND (relreplident = 'i' OR tag <> 'DROP INDEX'))
      ELSE objects END);
    PERFORM lockstep.check_repeatable(objects, source, role);
    IF applying THEN
      RETURN;
    ELSIF EXISTS (SELECT FROM pg_event_trigger_ddl_commands() WHERE schema_name = 'lockstep' OR object_identity = 'lockstep' AND object_type IN ('schema', 'publication')) THEN
      CALL lockstep.refuse('a change to its own schema or publication', 'Run "lockstep uninstall" to remove them.');
    ELSIF tag ~ '^(CREATE|ALTER) (FUNCTION|ROUTINE|AGGREGATE|OPERATOR|CAST|DOMAIN)$' THEN
      PERFORM lockstep.check_new_code(objects, role);
    ELSIF tag IN ('CREATE TABLE', 'ALTER TABLE', 'CREATE INDEX', 'CREATE STATISTICS', 'CREATE TYPE', 'CREATE SCHEMA') THEN
      PERFORM lockstep.check_new_uses(objects, role);
    END IF;
    PERFORM lockstep.check_generators(lines) FROM jsonb_path_query(told, '$[*].generators') lines;
    PERFORM lockstep.record_statement(jsonb_build_object('tag', tag, 'source', source, 'role', role, 'session_user', session_user, 'settings', (
      SELECT jsonb_object_agg(name, current_setting(name, true)) FILTER (WHERE current_setting(name, true) IS NOT NULL)
             || jsonb_build_object('search_path', search_path, 'standard_conforming_strings', conforming)
        FROM unnest('{DateStyle, IntervalStyle, TimeZone, timezone_abbreviations, extra_float_digits, bytea_output, lc_monetary, lc_numeric,
               lc_time, array_nulls, xmloption, transform_null_equals, backslash_quote, default_tablespace, default_table_access_method,
               default_text_search_config, allow_system_table_mods}'::text[]
             || CASE WHEN tag IN ('ALTER TABLE', 'ALTER DOMAIN') AND strpos(source, '(') > 0 THEN lockstep.settings_read_by(source) END) name)), objects, told);
    -- A follower repeats whatever else the statement did, but the marks must move too.
    objects := lockstep.newly_written();
    IF NOT objects <@ '{pg_class, pg_shdepend}'::regclass[]::oid[] THEN
      PERFORM lockstep.record_states(ARRAY(SELECT kind FROM lockstep.kinds WHERE catalog = ANY (objects)), false);
    END IF;
  END IF;
END $$;

-- The full name of the table, view or sequence that a role's search path finds.
CREATE FUNCTION lockstep.resolve(name text, search_path text, role name) RETURNS text LANGUAGE sql BEGIN ATOMIC
  SELECT coalesce((
    SELECT format('%I.%I', nspname, relname)
      FROM unnest(lockstep.schemas(search_path, role)) WITH ORDINALITY path (schema, n) JOIN pg_namespace s ON nspname = path.schema JOIN pg_class ON relnamespace = s.oid
     WHERE relname = CASE WHEN name LIKE '"%' THEN replace(btrim(name, '"'), '""', '"') ELSE lower(name) END::name ORDER BY n LIMIT 1), name);
END;

-- Runs as the role that ran the statement, to learn who that is.
CREATE FUNCTION lockstep.on_ddl() RETURNS event_trigger LANGUAGE plpgsql AS $$
BEGIN
  PERFORM lockstep.record_ddl(tg_event, tg_tag, current_user, pg_catalog.current_setting('search_path'),
    pg_catalog.current_setting('standard_conforming_strings')) AS done;
END $$;
