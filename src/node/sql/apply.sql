-- What the proxy calls on a follower. All of it runs with the caller's rights.

-- The boundary around users' code. It is SECURITY DEFINER, and some role's, only during a call
-- from lockstep.run_as, so no other transaction ever sees it that way.
CREATE FUNCTION lockstep.run(statement text, data json) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE affected bigint;
BEGIN
  EXECUTE statement USING data;
  GET DIAGNOSTICS affected = ROW_COUNT;
  RETURN affected;
END $$;

-- Runs a statement with one role's rights, and clears away whatever it left in the session.
-- The caller must also DEALLOCATE ALL: the statement could have replaced a prepared one.
CREATE FUNCTION lockstep.run_as(role name, settings jsonb, statement text, data json) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
  wrapper CONSTANT oid := 'lockstep.run(text, json)'::regprocedure;
  keeper oid := (SELECT proowner FROM pg_proc WHERE oid = wrapper);
  armed tid;
  affected bigint;
BEGIN
  UPDATE pg_proc SET prosecdef = true, proowner = quote_ident(role)::regrole WHERE oid = wrapper RETURNING ctid INTO armed;
  -- Some are slow to set, even to the value that they have.
  PERFORM set_config(key, value, true) FROM jsonb_each_text(settings) WHERE value IS DISTINCT FROM current_setting(key, true);
  affected := lockstep.run(statement, data);
  RESET ALL;
  EXECUTE 'CLOSE ALL';
  DISCARD TEMP;
  UPDATE pg_proc SET prosecdef = false, proowner = keeper WHERE oid = wrapper AND ctid = armed;
  IF NOT FOUND THEN
    RAISE insufficient_privilege USING MESSAGE = format('code of role %I changed lockstep.run', role);
  END IF;
  RETURN affected;
END $$;

-- What users' event triggers did on the lead arrives by itself. Those that fire on replicas too
-- wait for an event that does not exist, until the end of the batch.
CREATE FUNCTION lockstep.mute_event_triggers(muted boolean) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  UPDATE pg_event_trigger SET evtevent = CASE WHEN muted THEN '-' || evtevent ELSE substr(evtevent, 2) END
   WHERE starts_with(evtevent, '-') <> muted AND (NOT muted OR evtenabled IN ('A', 'R') AND evtfoid <> 'lockstep.on_ddl'::regproc);
END $$;

-- Where a table's own code is likely to look for the names that it does not qualify.
CREATE FUNCTION lockstep.search_path(relations regclass[]) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT concat_ws(', ', 'pg_catalog', string_agg(DISTINCT relnamespace::regnamespace::text, ', '),
                           string_agg(DISTINCT nullif(option_value, '""'), ', '), '"$user", public, pg_temp')
            FROM pg_class LEFT JOIN (pg_db_role_setting CROSS JOIN pg_options_to_table(setconfig))
              ON setrole IN (0, relowner) AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database())) AND option_name = 'search_path'
           WHERE oid = ANY (relations::oid[]));
END $$;

-- The same as lockstep.run_as for what is the lead's alone: a failure, or a write to any table, is undone and let pass.
CREATE FUNCTION lockstep.try_as(role name, settings jsonb, statement text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  count_writes CONSTANT text := $q$SELECT sum(lockstep.writes(oid)) FROM pg_class
    WHERE relkind = 'r' AND relpersistence = 'p' AND oid >= 16384 AND relnamespace <> 'lockstep'::regnamespace$q$;
  before numeric;
  after numeric;
BEGIN
  EXECUTE count_writes INTO before;
  PERFORM lockstep.run_as(role, settings, statement, NULL);
  EXECUTE count_writes INTO after;
  IF after <> before THEN
    RAISE 'it writes to tables';
  END IF;
EXCEPTION WHEN OTHERS THEN
  PERFORM set_config('lockstep.left_out', 'on', true);
  RAISE WARNING 'Lockstep left a statement out on this node: %', SQLERRM;
END $$;

-- These are in SQL, which can take a cstring but cannot be declared to. Printing XML takes a leading newline away.
CREATE FUNCTION lockstep.any_xml(cstring, oid, int) RETURNS text LANGUAGE internal IMMUTABLE STRICT SET search_path = pg_catalog, pg_temp AS 'textin';
CREATE FUNCTION lockstep.any_circle(cstring, oid, int) RETURNS circle LANGUAGE internal IMMUTABLE STRICT SET search_path = pg_catalog, pg_temp AS 'circle_in';
UPDATE pg_proc SET prolang = (SELECT oid FROM pg_language WHERE lanname = 'sql'), prosrc = body
  FROM (VALUES ('lockstep.any_xml'::regproc, $$SELECT CASE WHEN starts_with(x, chr(10)) THEN chr(10) || x ELSE x END FROM textin($1) x$$),
               ('lockstep.any_circle', $$SELECT circle(m[1]::point, m[2]::float8) FROM regexp_match(textin($1), '^<(.*),(.*)>$') m$$)) bodies (function, body)
 WHERE oid = function;

-- Input functions that refuse values which SQL can make: XML with control characters, or a circle with a negative radius.
CREATE VIEW lockstep.inputs (type, own, lenient) AS
  VALUES ('xml'::regtype::oid, 'xml_in'::regproc, 'lockstep.any_xml'::regproc), ('circle'::regtype, 'circle_in', 'lockstep.any_circle');

-- Those of them that a table's values go through, given its lockstep.type_parts.
CREATE FUNCTION lockstep.picky_types(relation oid, parts oid[]) RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(SELECT type FROM lockstep.inputs, pg_type t WHERE t.oid = type AND ARRAY[type, typarray] && (
    ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = ANY (relation || ARRAY(SELECT typrelid FROM pg_type WHERE oid = ANY (parts))))
    || ARRAY(SELECT typbasetype FROM pg_type WHERE oid = ANY (parts))));
END $$;

-- Changes a table's rows as its owner. The lead has run its triggers, rules, checks and policies,
-- and they could say something else here, so they are switched off for the call.
CREATE FUNCTION lockstep.change_rows(relation regclass, statement text, data json) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
  was pg_class := (SELECT c FROM pg_class c WHERE oid = relation);
  loud boolean := was.relchecks > 0 OR was.relhasrules OR was.relforcerowsecurity OR was.relacl IS NOT NULL
    OR EXISTS (SELECT FROM pg_trigger WHERE tgrelid = relation AND tgenabled IN ('A', 'R'));
  -- An owner need not have the use of the schema that holds the table.
  schema_acl aclitem[] := (SELECT nspacl FROM pg_namespace WHERE oid = was.relnamespace);
  shut_out boolean := NOT has_schema_privilege(was.relowner, was.relnamespace, 'USAGE');
  types oid[] := lockstep.type_parts(relation);
  domain_checks oid[] := ARRAY(SELECT oid FROM pg_constraint WHERE contypid = ANY (types) AND contype = 'c');
  -- An outer join, or a gap in an array, can put a null into one of these.
  not_null_domains oid[] := ARRAY(SELECT oid FROM pg_type WHERE oid = ANY (types) AND typnotnull);
  picky oid[] := lockstep.picky_types(relation, types);
  affected bigint;
BEGIN
  IF was.oid < 16384 THEN
    RAISE 'the rows of % are not replicated', relation;
  END IF;
  UPDATE pg_constraint SET contype = 't' WHERE oid = ANY (domain_checks);
  -- The domains on top of those are written too, which makes the session look at them again.
  UPDATE pg_type SET typnotnull = false WHERE not_null_domains <> '{}' AND oid = ANY (types);
  UPDATE pg_type SET typinput = lenient FROM lockstep.inputs WHERE oid = ANY (picky) AND oid = type;
  UPDATE pg_class SET relchecks = 0, relhasrules = false, relhastriggers = false, relforcerowsecurity = false, relacl = NULL
   WHERE loud AND oid = relation;
  UPDATE pg_namespace SET nspacl = coalesce(nspacl, acldefault('n', nspowner)) || makeaclitem(was.relowner, nspowner, 'USAGE', false)
   WHERE shut_out AND oid = was.relnamespace;
  affected := lockstep.run_as(pg_get_userbyid(was.relowner),
    jsonb_build_object('search_path', lockstep.search_path(ARRAY[relation])), statement, data);
  UPDATE pg_constraint SET contype = 'c' WHERE oid = ANY (domain_checks);
  UPDATE pg_type SET typnotnull = oid = ANY (not_null_domains) WHERE not_null_domains <> '{}' AND oid = ANY (types);
  UPDATE pg_type SET typinput = own FROM lockstep.inputs WHERE oid = ANY (picky) AND oid = type;
  UPDATE pg_namespace SET nspacl = schema_acl WHERE shut_out AND oid = was.relnamespace;
  UPDATE pg_class SET relchecks = was.relchecks, relhasrules = was.relhasrules, relhastriggers = was.relhastriggers,
                      relforcerowsecurity = was.relforcerowsecurity, relacl = was.relacl
   WHERE loud AND oid = relation;
  RETURN affected;
END $$;

-- These take bytes for a value without checking them.
CREATE FUNCTION lockstep.raw_tree(bytea) RETURNS pg_node_tree LANGUAGE internal IMMUTABLE STRICT AS 'byteasend';
CREATE FUNCTION lockstep.raw_text(bytea) RETURNS text LANGUAGE internal IMMUTABLE STRICT AS 'byteasend';

CREATE FUNCTION lockstep.empty(relation regclass) RETURNS bigint LANGUAGE sql
  RETURN lockstep.change_rows(relation, format('DELETE FROM ONLY %s', relation), NULL);

-- CASCADE can reach only unlogged tables: the lead listed every other one.
CREATE FUNCTION lockstep.truncate(relations regclass[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  loud oid[] := ARRAY(SELECT tgrelid FROM pg_trigger WHERE tgenabled IN ('A', 'R') AND tgtype & 32 <> 0);
  statement text := format('TRUNCATE ONLY %s CASCADE', array_to_string(relations, ', ONLY '));
BEGIN
  UPDATE pg_class SET relhastriggers = false WHERE oid = ANY (loud);
  -- PostgreSQL rebuilds the indexes as their owners, which can run their code.
  PERFORM set_config('search_path', lockstep.search_path(relations), true);
  EXECUTE statement;
  RESET ALL;
  UPDATE pg_class SET relhastriggers = true WHERE oid = ANY (loud);
END $$;

-- Makes a follower of a former lead. Its unlogged tables were its alone, and others have gone on.
CREATE FUNCTION lockstep.retire() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  UPDATE lockstep.progress SET tenure = '';
  PERFORM lockstep.truncate(array_agg(oid)) FROM pg_class WHERE relkind = 'r' AND relpersistence = 'u' HAVING count(*) > 0;
END $$;

CREATE FUNCTION lockstep.as_owner(relation regclass, statement text) RETURNS bigint LANGUAGE sql
  RETURN lockstep.run_as((SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = relation), jsonb_build_object('search_path', lockstep.search_path(ARRAY[relation])), statement, NULL);

-- Sets the value that rows older than a column show in it, unless reading it would run users' code.
CREATE FUNCTION lockstep.put_missing_value(relation regclass, attribute name, value text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  IF lockstep.runs_users_code(lockstep.type_parts(relation, attribute), '') THEN
    RETURN;
  END IF;
  UPDATE pg_attribute SET atthasmissing = true, attmissingval = array_in(value::cstring, atttypid, atttypmod)
   WHERE attrelid = relation AND attname = attribute;
END $$;

CREATE FUNCTION lockstep.add_constraint(relation regclass, name name, definition text) RETURNS bigint LANGUAGE sql BEGIN ATOMIC
  SELECT lockstep.as_owner(relation, format('ALTER TABLE %s ADD CONSTRAINT %I %s', relation, name, definition))
   WHERE NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = relation AND conname = name);
END;

-- Has a check of a table or of a domain count as validated, if it is there.
CREATE FUNCTION lockstep.mark_valid(relation text, domain text, name name) RETURNS void LANGUAGE sql BEGIN ATOMIC
  UPDATE pg_constraint SET convalidated = true
   WHERE (conrelid, contypid, conname) = (coalesce(to_regclass(relation)::oid, 0), coalesce(to_regtype(domain)::oid, 0), name) AND contype = 'c';
  UPDATE pg_class SET relchecks = relchecks WHERE oid = to_regclass(relation);  -- Makes sessions look again.
END;

-- An index that failed to build on the lead is stood in for by an empty, invalid one.
CREATE FUNCTION lockstep.drop_placeholder(index text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  IF EXISTS (SELECT FROM pg_index WHERE indexrelid = to_regclass(index) AND NOT indisvalid) THEN
    EXECUTE format('DROP INDEX %s', index::regclass);
  END IF;
END $$;

CREATE FUNCTION lockstep.rebuild_index(index text, definition text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE relation oid := (SELECT indrelid FROM pg_index WHERE indexrelid = to_regclass(index) AND NOT indisvalid);
BEGIN
  IF relation IS NOT NULL THEN
    PERFORM lockstep.drop_placeholder(index), lockstep.as_owner(relation, definition);
  END IF;
END $$;

CREATE FUNCTION lockstep.create_large_object(id oid, owner name) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  IF NOT EXISTS (SELECT FROM pg_largeobject_metadata WHERE oid = id) THEN
    PERFORM lo_create(id);
    IF owner <> current_user THEN
      EXECUTE format('ALTER LARGE OBJECT %s OWNER TO %I', id, owner);
    END IF;
  END IF;
END $$;

CREATE FUNCTION lockstep.write_large_object(id oid, last_page int, pages int[], contents bytea[]) RETURNS void LANGUAGE sql BEGIN ATOMIC
  DELETE FROM pg_largeobject WHERE loid = id AND pageno = ANY (pages);
  DELETE FROM pg_largeobject WHERE loid = id AND pageno > last_page;
  INSERT INTO pg_largeobject SELECT id, * FROM unnest(pages, contents);
END;

-- Infers REASSIGN OWNED from objects whose owner differs here. A role gives before it receives.
CREATE FUNCTION lockstep.reassign(objects jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  object record;
  owner regrole;
  moves jsonb := '{}';
BEGIN
  FOR object IN SELECT * FROM jsonb_to_recordset(objects) o (type text, object_names text[], object_args text[], owner text) LOOP
    BEGIN
      SELECT classid, objid, owned.owner AS owner_column, to_regrole(object.owner) wanted INTO object
        FROM pg_get_object_address(object.type, object.object_names, object.object_args) JOIN lockstep.owned ON catalog = classid;
    EXCEPTION WHEN undefined_object OR undefined_function OR undefined_table THEN
      CONTINUE;  -- It is the lead's alone, or is a large object that has yet to come.
    END;
    EXECUTE format('SELECT %I FROM %s WHERE oid = $1', object.owner_column, object.classid::regclass) INTO owner USING object.objid;
    IF owner <> object.wanted THEN
      moves := moves || jsonb_build_object(owner, object.wanted);
    END IF;
  END LOOP;
  FOR object IN SELECT * FROM jsonb_each_text(moves) ORDER BY moves ? value LOOP
    EXECUTE format('REASSIGN OWNED BY %s TO %s', object.key, object.value);
  END LOOP;
END $$;

CREATE FUNCTION lockstep.revoke_role(role text, member text, grantor text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE granted record;
BEGIN
  -- Before version 16 a membership has one grantor, and the nodes need not agree on who.
  SELECT m.grantor INTO granted FROM pg_auth_members m WHERE m.roleid = to_regrole(role) AND m.member = to_regrole(revoke_role.member)
   ORDER BY m.grantor = to_regrole(revoke_role.grantor) DESC;
  IF FOUND THEN
    EXECUTE format('REVOKE %s FROM %s %s CASCADE', role, member,
      CASE WHEN current_setting('server_version_num')::int >= 160000 THEN 'GRANTED BY ' || granted.grantor::regrole END);
  END IF;
END $$;

-- Sets a shared object's privileges, and the dependencies that keep their holders from being dropped.
CREATE FUNCTION lockstep.put_acl(catalog regclass, id oid, acl_column name, acl aclitem[], owner oid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE format('UPDATE %s SET %I = $1 WHERE oid = $2', catalog, acl_column) USING acl, id;
  DELETE FROM pg_shdepend WHERE (dbid, classid, objid, deptype) = (0, catalog, id, 'a');
  INSERT INTO pg_shdepend SELECT DISTINCT 0, catalog, id, 0, 'pg_authid'::regclass, holder, 'a'::"char"
    FROM aclexplode(nullif(acl, '{}')), unnest(ARRAY[grantor, grantee]) holder WHERE holder >= 16384 AND holder <> owner;
END $$;

-- Makes one of lockstep.states true here, whatever was true before.
CREATE FUNCTION lockstep.put(kind text, name text, state jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  id oid;
  acl aclitem[] := state->>'acl';
  owner regrole := state->>'owner';
BEGIN
  CASE kind
  WHEN 'role' THEN
    IF to_regrole(quote_ident(name)) IS NULL THEN
      EXECUTE format('CREATE ROLE %I', name);
    END IF;
    UPDATE pg_authid
       SET (rolsuper, rolinherit, rolcreaterole, rolcreatedb, rolcanlogin, rolreplication, rolbypassrls, rolconnlimit, rolpassword, rolvaliduntil) =
           (SELECT rolsuper, rolinherit, rolcreaterole, rolcreatedb, rolcanlogin, rolreplication, rolbypassrls, rolconnlimit, rolpassword, rolvaliduntil
              FROM jsonb_populate_record(NULL::pg_authid, state))
     WHERE rolname = name;
  WHEN 'membership' THEN
    IF current_setting('server_version_num')::int < 160000 THEN
      PERFORM lockstep.revoke_role(state->>'roleid', state->>'member', state->>'grantor');
      EXECUTE format('GRANT %s TO %s %s GRANTED BY %s', state->>'roleid', state->>'member',
                     CASE WHEN (state->'admin_option')::boolean THEN 'WITH ADMIN OPTION' END, coalesce(to_regrole(state->>'grantor'), 10::regrole));
    ELSE
      EXECUTE format('GRANT %s TO %s WITH ADMIN %s %s %s GRANTED BY %s', state->>'roleid', state->>'member', state->>'admin_option',
                     ', INHERIT ' || (state->>'inherit_option'), ', SET ' || (state->>'set_option'), coalesce((
                       SELECT member FROM pg_auth_members
                        WHERE roleid = (state->>'roleid')::regrole AND member = to_regrole(state->>'grantor') AND admin_option LIMIT 1), 10)::regrole);
    END IF;
  WHEN 'database' THEN
    EXECUTE format('ALTER DATABASE %I OWNER TO %s', name, owner);
    UPDATE pg_database SET datistemplate = (state->'template')::boolean, datconnlimit = (state->'limit')::int WHERE datname = name RETURNING oid INTO id;
    PERFORM lockstep.put_acl('pg_database', id, 'datacl', acl, owner);
  WHEN 'tablespace' THEN
    UPDATE pg_tablespace SET spcoptions = (state->>'options')::text[] WHERE spcname = name RETURNING oid INTO id;
    IF FOUND THEN
      EXECUTE format('ALTER TABLESPACE %I OWNER TO %s', name, owner);
      PERFORM lockstep.put_acl('pg_tablespace', id, 'spcacl', acl, owner);
    END IF;
  WHEN 'parameter' THEN
    EXECUTE format('GRANT SET ON PARAMETER %I TO PUBLIC', name);
    PERFORM lockstep.put_acl('pg_parameter_acl', oid, 'paracl', acl, 10) FROM pg_parameter_acl WHERE parname = name;
    DELETE FROM pg_parameter_acl WHERE parname = name AND paracl IS NULL;
  WHEN 'setting' THEN
    id := CASE WHEN state->>'database' IS NULL THEN 0 ELSE (SELECT oid FROM pg_database WHERE datname = state->>'database') END;
    owner := CASE WHEN state->>'role' IS NULL THEN 0 ELSE to_regrole(state->>'role') END;
    DELETE FROM pg_db_role_setting WHERE setdatabase = id AND setrole = owner;
    INSERT INTO pg_db_role_setting SELECT id, owner, (state->>'values')::text[] WHERE num_nulls(id, owner, state->>'values') = 0;
  WHEN 'comment' THEN
    EXECUTE format('COMMENT ON %s IS %L', name, state->>'text');
  WHEN 'event trigger' THEN
    IF NOT EXISTS (SELECT FROM pg_event_trigger WHERE evtname = name AND ltrim(evtevent, '-') = state->>'event' AND evtfoid = (state->>'function')::regprocedure) THEN
      EXECUTE format('DROP EVENT TRIGGER IF EXISTS %1$I; CREATE EVENT TRIGGER %1$I ON %I EXECUTE FUNCTION %s', name, state->>'event', state->>'function');
    END IF;
    EXECUTE format('ALTER EVENT TRIGGER %I OWNER TO %s', name, owner);
    UPDATE pg_event_trigger SET evtenabled = (state->>'enabled')::"char", evttags = (state->>'tags')::text[] WHERE evtname = name;
  WHEN 'invalid index' THEN
    IF to_regclass(name) IS NULL THEN
      PERFORM lockstep.as_owner((state->>'table')::regclass,
        state->>'definition' || CASE WHEN (state->'partial')::boolean THEN ' AND false' ELSE ' WHERE false' END);
    END IF;
    UPDATE pg_index SET indisvalid = false, indisready = false, indpred = CASE WHEN (state->'partial')::boolean THEN indpred END
     WHERE indexrelid = name::regclass;
    UPDATE pg_class SET relhasindex = true WHERE oid = (state->>'table')::regclass;  -- Makes sessions look again.
  WHEN 'pending detach' THEN
    UPDATE pg_inherits SET inhdetachpending = true WHERE inhrelid = name::regclass;
    UPDATE pg_class SET relhassubclass = true WHERE oid = (state->>'table')::regclass;
  END CASE;
END $$;

-- Adds an entry to the name log, once. Ids follow from the log alone, so every node finds the same.
CREATE FUNCTION lockstep.log_name(at_epoch bigint, at_lsn pg_lsn, at_ordinal int, entry jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  e lockstep.names := jsonb_populate_record(NULL::lockstep.names, entry);
  previous lockstep.names;
  known uuid;
  replaces boolean;
BEGIN
  IF e.operation = 'truncate' THEN
    e.name := (SELECT string_agg(quote_ident(part), '.') FROM unnest(parse_ident(e.name)) part);
  END IF;
  SELECT * INTO previous FROM (
    SELECT * FROM lockstep.names WHERE hashtextextended(name, 0) = hashtextextended(coalesce(e.old_name, e.name), 0)
     ORDER BY epoch DESC, lsn DESC, ordinal DESC OFFSET 0) newest_first
   WHERE name = coalesce(e.old_name, e.name) AND kind = e.kind LIMIT 1;
  known := coalesce(previous.id, md5(concat(e.kind, ' ', coalesce(e.old_name, e.name)))::uuid);
  replaces := e.definition ~* '^create\s+or\s+replace' AND previous.operation <> 'remove';
  INSERT INTO lockstep.names VALUES (at_epoch, at_lsn, at_ordinal, e.operation, e.kind, e.name,
    CASE WHEN e.operation IN ('create', 'truncate') AND replaces IS NOT TRUE THEN md5(concat_ws(' ', at_epoch, at_lsn, at_ordinal))::uuid ELSE known END,
    e.old_name, CASE e.operation WHEN 'truncate' THEN known END, e.definition, e.role, e.settings)
  ON CONFLICT DO NOTHING;
END $$;

-- Whether reading values of these types, or evaluating these expression trees, can run anything
-- but immutable functions written in C, or meet a check that existing values may fail.
CREATE FUNCTION lockstep.runs_users_code(types oid[], trees text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
  IF types <> '{}' THEN
    trees := concat(trees, (SELECT string_agg(CASE WHEN convalidated THEN conbin::text ELSE '{COERCETODOMAIN ' END, '') FROM pg_constraint WHERE contypid = ANY (types)),
                    (SELECT string_agg(':funcid ' || castfunc, ' ') FROM pg_cast WHERE castsource = ANY (types)),
                    (SELECT string_agg(':funcid ' || rngsubdiff::oid, ' ') FROM pg_range WHERE rngtypid = ANY (types)));
  END IF;
  RETURN coalesce(trees, '') ~ '\{(COERCETODOMAIN|COERCEVIAIO|SQLVALUEFUNCTION|ROWCOMPAREEXPR) ' OR EXISTS (
    SELECT FROM pg_proc WHERE oid = ANY (ARRAY(SELECT m[1]::oid FROM regexp_matches(trees, ':(?:op)?funcid (\d+)', 'g') m))
       AND (provolatile <> 'i' OR oid >= 16384 AND prolang NOT IN (SELECT oid FROM pg_language WHERE lanname IN ('c', 'internal'))));
END $$;

-- What the proxy must know of a table to write statements for it.
CREATE FUNCTION lockstep.describe(relation regclass) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
  key pg_index := (SELECT i FROM pg_index i WHERE indrelid = relation AND indisvalid AND indimmediate AND (indisprimary OR indisreplident)
                    ORDER BY indisreplident DESC LIMIT 1);
  parts oid[] := lockstep.type_parts(relation);
BEGIN
  RETURN json_build_object(
    'oid', relation::oid::bigint,
    'guarded', EXISTS (SELECT FROM pg_trigger WHERE tgrelid = relation AND tgenabled IN ('A', 'R'))
      OR EXISTS (SELECT FROM pg_rewrite WHERE ev_class = relation AND ev_enabled IN ('A', 'R'))
      OR EXISTS (SELECT FROM pg_constraint WHERE conrelid = relation AND contype = 'c' AND NOT convalidated)
      OR lockstep.picky_types(relation, parts) <> '{}'
      OR lockstep.runs_users_code(parts, (
           SELECT string_agg(tree, '') FROM (
             SELECT conbin::text FROM pg_constraint WHERE conrelid = relation
             UNION ALL SELECT concat(indexprs, indpred) FROM pg_index WHERE indrelid = relation
             UNION ALL SELECT stxexprs::text FROM pg_statistic_ext WHERE stxrelid = relation
             UNION ALL SELECT partexprs::text FROM pg_partitioned_table WHERE partrelid IN (SELECT pg_partition_ancestors(relation))
             UNION ALL SELECT adbin::text FROM pg_attrdef JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
                        WHERE adrelid = relation AND attgenerated <> '') trees (tree))),
    'other_unique', EXISTS (SELECT FROM pg_index WHERE indrelid = relation AND (indisunique OR indisexclusion) AND indexrelid IS DISTINCT FROM key.indexrelid),
    'columns', ARRAY(
      SELECT json_build_object(
               'name', attname, 'type', format_type(atttypid, atttypmod), 'generated', attgenerated <> '', 'always', attidentity = 'a',
               'json', CASE typoutput WHEN 'json_out'::regproc THEN 'json' WHEN 'jsonb_out'::regproc THEN 'jsonb' END,
               'forbids_null', CASE WHEN atttypid >= 16384 THEN (SELECT bool_or(typnotnull) FROM pg_type WHERE oid = ANY (lockstep.type_parts(relation, attname))) END IS TRUE,
               'is_nested', t.typcategory IN ('A', 'C'),
               'key', attnum = ANY (key.indkey[0 : key.indnkeyatts - 1]) IS TRUE,
               'equals', (SELECT format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname)
                            FROM pg_index i, generate_series(0, indnkeyatts - 1) n, pg_opclass class, pg_am am, pg_amop, pg_operator op
                           WHERE indrelid = relation AND indisvalid AND indpred IS NULL AND indkey[n] = attnum AND (n = 0 OR indexrelid = key.indexrelid)
                             AND class.oid = indclass[n] AND am.oid = opcmethod AND amname = 'btree' AND op.oid = amopopr
                             AND (amopfamily, amoplefttype, amoprighttype, amopstrategy) = (opcfamily, opcintype, opcintype, 3)
                           ORDER BY indexrelid IS DISTINCT FROM key.indexrelid LIMIT 1),
               'base', (WITH RECURSIVE up (oid, next) AS (
                          SELECT t.oid, t.typbasetype UNION ALL SELECT b.oid, b.typbasetype FROM up JOIN pg_type b ON b.oid = next)
                        SELECT format_type(oid, -1) FROM up WHERE next = 0))
        FROM pg_attribute JOIN pg_type t ON t.oid = atttypid WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped ORDER BY attnum));
END $$;
