-- Roles, databases and the other things whose changes fire no trigger and stream no row.
--
-- Each is compared with a mark of the version that the followers were last told of. The marks must
-- be shared by all databases and follow transactions, as roles do, so they are rows of the shared
-- catalog pg_shseclabel under providers that start with "lockstep". They hold no secret.

-- The kinds, in the order in which a follower can put them, and the catalog that each lives in.
-- Those without a catalog are only looked at by a sweep.
CREATE VIEW lockstep.kinds (rank, kind, catalog, local) AS VALUES
  (1, 'role', 'pg_authid'::regclass::oid, false),
  (2, 'membership', 'pg_auth_members'::regclass, false),
  (3, 'database', 'pg_database'::regclass, false),
  (4, 'tablespace', 'pg_tablespace'::regclass, false),
  (5, 'parameter', 'pg_parameter_acl'::regclass, false),
  (6, 'setting', 'pg_db_role_setting'::regclass, false),
  (7, 'comment', 'pg_shdescription'::regclass, false),
  (8, 'event trigger', 'pg_event_trigger'::regclass, true),
  (9, 'invalid index', NULL, true),
  (10, 'pending detach', NULL, true);

CREATE VIEW lockstep.marks AS
  SELECT label::json->>'kind' kind, label::json->>'key' key, label::json->>'name' name, label::json->>'version' version, provider, objoid
    FROM pg_shseclabel
   WHERE classoid = 'pg_shseclabel'::regclass AND objoid IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()));

-- `state` is what lockstep.put needs, and may be public. `secret` is the rest of it.
CREATE VIEW lockstep.states (kind, key, name, version, state, secret) AS
  SELECT 'role', oid::text, rolname::text, concat(xmin, ctid),
         to_jsonb(r) - '{oid,rolname,rolpassword}'::text[], jsonb_build_object('rolpassword', rolpassword)
    FROM pg_authid r
  UNION ALL
  SELECT 'membership', concat_ws(' ', roleid, member, grantor), format('%s to %s', roleid::regrole, member::regrole), concat(xmin, ctid),
         to_jsonb(m) - 'oid' || jsonb_build_object('roleid', roleid::regrole, 'member', member::regrole, 'grantor', grantor::regrole), '{}'
    FROM pg_auth_members m
  UNION ALL
  SELECT 'database', oid::text, datname, md5(concat(datdba, datistemplate, datallowconn, datconnlimit, datacl)),
         jsonb_build_object('owner', datdba::regrole, 'acl', datacl::text, 'template', datistemplate,
                            'connections', datallowconn, 'limit', datconnlimit), '{}'
    FROM pg_database WHERE datconnlimit <> -2
  UNION ALL
  SELECT 'tablespace', oid::text, spcname, md5(concat(spcowner, spcacl, spcoptions)),
         jsonb_build_object('owner', spcowner::regrole, 'acl', spcacl::text, 'options', spcoptions::text), '{}'
    FROM pg_tablespace
  UNION ALL
  SELECT 'parameter', parname, parname, md5(paracl::text), jsonb_build_object('acl', paracl::text), '{}' FROM pg_parameter_acl
  UNION ALL
  SELECT 'setting', concat_ws(' ', setdatabase, setrole), concat_ws(' in ', nullif(setrole, 0)::regrole, quote_ident(datname)), concat(s.xmin, s.ctid),
         jsonb_build_object('database', datname, 'role', nullif(setrole, 0)::regrole), jsonb_build_object('values', setconfig::text)
    FROM pg_db_role_setting s LEFT JOIN pg_database d ON d.oid = setdatabase
  UNION ALL
  SELECT 'comment', concat_ws(' ', classoid, objoid), concat_ws(' ', type, identity), md5(description), jsonb_build_object('text', description), '{}'
    FROM pg_shdescription, pg_identify_object(classoid, objoid, 0)
  UNION ALL
  SELECT 'event trigger', oid::text, evtname, concat(xmin, ctid),
         jsonb_build_object('event', evtevent, 'function', evtfoid::regprocedure, 'owner', evtowner::regrole, 'enabled', evtenabled, 'tags', evttags::text), '{}'
    FROM pg_event_trigger
  UNION ALL
  SELECT 'invalid index', indexrelid::text, indexrelid::regclass::text, '',
         jsonb_build_object('table', indrelid::regclass, 'definition', pg_get_indexdef(indexrelid), 'partial', indpred IS NOT NULL), '{}'
    FROM pg_index JOIN pg_class c ON c.oid = indexrelid
   WHERE NOT indisvalid AND relkind = 'i' AND relpersistence <> 't' AND relnamespace <> 'pg_toast'::regnamespace
  UNION ALL
  SELECT 'pending detach', inhrelid::text, inhrelid::regclass::text, '', jsonb_build_object('table', inhparent::regclass), '{}'
    FROM pg_inherits WHERE inhdetachpending;

-- Moves a mark, and says whether it did. Another transaction that saw the same change does not.
CREATE FUNCTION lockstep.mark(kind text, key text, name text, version text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
  place oid := coalesce((SELECT d.oid FROM pg_database d, lockstep.kinds k WHERE k.kind = mark.kind AND k.local AND datname = current_database()), 0);
  title text := concat_ws(' ', 'lockstep', kind, key);
  content text := json_build_object('kind', kind, 'key', key, 'name', name, 'version', version);
BEGIN
  IF version IS NULL THEN
    DELETE FROM pg_shseclabel WHERE (objoid, classoid, provider) = (place, 'pg_shseclabel'::regclass, title);
    RETURN FOUND;
  END IF;
  UPDATE pg_shseclabel SET label = content WHERE (objoid, classoid, provider) = (place, 'pg_shseclabel'::regclass, title) AND label <> content;
  IF NOT FOUND THEN
    INSERT INTO pg_shseclabel VALUES (place, 'pg_shseclabel'::regclass, title, content);
  END IF;
  RETURN true;
EXCEPTION WHEN unique_violation THEN
  RETURN false;
END $$;

-- Takes the present for what the followers have. A node does so when it begins to lead.
CREATE FUNCTION lockstep.baseline(with_shared boolean) RETURNS void LANGUAGE sql BEGIN ATOMIC
  DELETE FROM pg_shseclabel WHERE classoid = 'pg_shseclabel'::regclass
     AND (with_shared AND objoid = 0 OR objoid = (SELECT oid FROM pg_database WHERE datname = current_database()));
  INSERT INTO pg_shseclabel
    SELECT CASE WHEN local THEN (SELECT oid FROM pg_database WHERE datname = current_database()) ELSE 0 END, 'pg_shseclabel'::regclass,
           concat_ws(' ', 'lockstep', kind, key), json_build_object('kind', kind, 'key', key, 'name', name, 'version', version)
      FROM lockstep.states JOIN lockstep.kinds USING (kind) WHERE local OR with_shared;
  DELETE FROM lockstep.large_objects known WHERE NOT EXISTS (SELECT FROM pg_largeobject_metadata WHERE oid = known.oid);
  INSERT INTO lockstep.large_objects SELECT oid FROM pg_largeobject_metadata ON CONFLICT DO NOTHING;
END;

-- The statement that undoes, on a follower, a state which the lead no longer has.
CREATE FUNCTION lockstep.removal(kind text, key text, name text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  parts oid[] := CASE WHEN kind <> 'parameter' THEN string_to_array(key, ' ') END;
  -- Removals go first, so a role has the name that its mark gives it.
  roles text[] := ARRAY(SELECT quote_ident(m.name) FROM unnest(parts) WITH ORDINALITY p (oid, n)
                          LEFT JOIN lockstep.marks m ON m.kind = 'role' AND m.key = p.oid::text ORDER BY n);
BEGIN
  RETURN CASE kind
    WHEN 'role' THEN format('DROP ROLE IF EXISTS %I', name)
    WHEN 'event trigger' THEN format('DROP EVENT TRIGGER IF EXISTS %I', name)
    WHEN 'membership' THEN format('SELECT lockstep.revoke_role(%L, %L, %L)', VARIADIC roles)
    WHEN 'parameter' THEN format('SELECT lockstep.put(%L, %L, %L)', kind, name, '{}')
    WHEN 'setting' THEN (
      SELECT format('SELECT lockstep.put(%L, NULL, %L)', kind, json_build_object('database', datname, 'role', roles[2]))
        FROM (SELECT) one LEFT JOIN pg_database ON oid = parts[1]
       WHERE (parts[1] = 0 OR datname IS NOT NULL) AND (parts[2] = 0 OR roles[2] IS NOT NULL))
    WHEN 'comment' THEN (
      SELECT format('COMMENT ON %s %s IS NULL', type, coalesce(roles[2], identity))
        FROM pg_identify_object(parts[1], parts[2], 0) WHERE identity IS NOT NULL)
    WHEN 'invalid index' THEN (
      SELECT format('SELECT lockstep.rebuild_index(%L, %L)', indexrelid::regclass, pg_get_indexdef(indexrelid))
        FROM pg_index WHERE indexrelid = parts[1])
  END;
END $$;

CREATE FUNCTION lockstep.database_definition(database oid, template text) RETURNS text LANGUAGE sql BEGIN ATOMIC
  SELECT format('CREATE DATABASE %I TEMPLATE %I ENCODING %L LC_COLLATE %L LC_CTYPE %L TABLESPACE %I',
                datname, template, pg_encoding_to_char(encoding), datcollate, datctype, spcname)
         || CASE datlocprovider
              WHEN 'i' THEN format(' LOCALE_PROVIDER icu ICU_LOCALE %L', coalesce(to_jsonb(d)->>'datlocale', to_jsonb(d)->>'daticulocale'))
                            || coalesce(' ICU_RULES ' || quote_literal(to_jsonb(d)->>'daticurules'), '')
              WHEN 'b' THEN format(' LOCALE_PROVIDER builtin BUILTIN_LOCALE %L', to_jsonb(d)->>'datlocale')
              ELSE ' LOCALE_PROVIDER libc' END
    FROM pg_database d JOIN pg_tablespace t ON t.oid = dattablespace WHERE d.oid = database;
END;

-- Notes every difference between the states of these kinds and their marks, as one operation each.
-- Databases come and go only `with_databases`, which the proxy asks for once it is ready for that.
CREATE FUNCTION lockstep.record_states(wanted text[], with_databases boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  change record;
  catalog text;
  steps text[];
  database json;
  definition text;
BEGIN
  FOR change IN
    WITH changes AS MATERIALIZED (
      SELECT kind, key, now.name, was.name old_name, now.version, now.state, now.secret
        FROM (SELECT * FROM lockstep.states WHERE kind = ANY (wanted)) now
        FULL JOIN (SELECT * FROM lockstep.marks WHERE kind = ANY (wanted)) was USING (kind, key)
       WHERE now.version IS DISTINCT FROM was.version OR now.name <> was.name AND kind IN ('database', 'tablespace'))
    -- Renamed things step aside first, since two of them may have swapped names.
    SELECT *, phase = 2 AS aside
      FROM changes JOIN lockstep.kinds USING (kind), unnest(
             CASE WHEN version IS NULL THEN ARRAY[1]
                  WHEN name <> old_name AND kind IN ('role', 'tablespace', 'event trigger') THEN ARRAY[2, 3]
                  ELSE ARRAY[3] END) phase
     ORDER BY phase, CASE phase WHEN 1 THEN -rank ELSE rank END, (state->>'admin_option')::boolean DESC, key
  LOOP
    steps := '{}';
    database := NULL;
    definition := coalesce(change.state::text, '');
    IF change.kind = 'event trigger' AND btrim(coalesce(change.old_name, ''), '!~') LIKE 'lockstep\_%' THEN
      CALL lockstep.refuse('a change to its own event triggers', 'Run "lockstep uninstall" to remove them.');
    ELSIF change.aside THEN
      PERFORM lockstep.note('state', json_build_object('definition', '', 'steps',
        ARRAY[format('ALTER %s %I RENAME TO %I', change.kind, change.old_name, 'lockstep_' || change.key)]));
      CONTINUE;
    ELSIF change.kind = 'database' AND change.version IS NULL THEN
      CONTINUE WHEN NOT with_databases;
      database := json_build_object('remove', json_build_object('name', change.old_name));
      DELETE FROM pg_shseclabel WHERE classoid = 'pg_shseclabel'::regclass AND objoid = change.key::oid;
    ELSIF change.kind = 'database' AND change.old_name IS NULL THEN
      SELECT lockstep.database_definition(change.key::oid, name) INTO definition
        FROM lockstep.marks WHERE with_databases AND kind = 'intent' AND key = change.name;
      CONTINUE WHEN NOT FOUND;
      database := json_build_object('create', json_build_object('name', change.name, 'statement', definition));
    ELSIF change.kind = 'database' AND change.name <> change.old_name THEN
      IF NOT with_databases AND (SELECT lockstep.written(xmin, NULL) FROM pg_database WHERE oid = change.key::oid) THEN
        CALL lockstep.refuse('renaming a database inside a function or a transaction', 'Send ALTER DATABASE by itself.');
      END IF;
      CONTINUE WHEN NOT with_databases;
      database := json_build_object('rename', json_build_object('from', change.old_name, 'to', change.name));
    ELSIF change.kind = 'database' AND NOT (change.state->'connections')::boolean AND change.name <> 'template0' THEN
      CALL lockstep.refuse('a database that allows no connections', 'Use CONNECTION LIMIT 0, or DROP DATABASE WITH (FORCE).');
    ELSIF change.kind IN ('invalid index', 'pending detach') AND change.version IS NOT NULL THEN
      -- Whoever is still at work on it holds this lock, and will say how that ended.
      BEGIN
        EXECUTE format('LOCK ONLY %s IN SHARE UPDATE EXCLUSIVE MODE NOWAIT', change.state->>'table');
      EXCEPTION WHEN lock_not_available OR undefined_table OR wrong_object_type THEN
        CONTINUE;
      END;
      CONTINUE WHEN NOT EXISTS (SELECT FROM lockstep.states WHERE kind = change.kind AND key = change.key);
    ELSIF change.name <> change.old_name AND change.kind IN ('role', 'tablespace', 'event trigger') THEN
      steps := ARRAY[format('ALTER %s %I RENAME TO %I', change.kind, 'lockstep_' || change.key, change.name)];
    END IF;

    steps := array_remove(steps || CASE WHEN change.version IS NULL THEN lockstep.removal(change.kind, change.key, change.old_name)
      ELSE format('SELECT lockstep.put(%L, %L, %L)', change.kind, change.name, change.state || change.secret) END, NULL);
    CONTINUE WHEN NOT lockstep.mark(change.kind, change.key, change.name, change.version) OR steps = '{}' AND database IS NULL;
    PERFORM lockstep.note('state', json_build_object('steps', steps, 'database', database, 'definition', definition, 'entry', json_build_object(
      'operation', CASE WHEN change.version IS NULL THEN 'remove' WHEN change.old_name IS NULL THEN 'create'
                        WHEN change.name <> change.old_name THEN 'rename' ELSE 'update_config' END,
      'kind', change.kind, 'name', coalesce(change.name, change.old_name), 'old_name', CASE WHEN change.name <> change.old_name THEN change.old_name END)));
  END LOOP;
END $$;

-- The catalogs of things that have an owner, and the column that holds the owner.
CREATE VIEW lockstep.owned (catalog, owner) AS
  SELECT attrelid, attname FROM pg_attribute
   WHERE attrelid = ANY ('{pg_namespace, pg_class, pg_type, pg_proc, pg_operator, pg_opclass, pg_opfamily, pg_collation,
           pg_conversion, pg_ts_config, pg_ts_dict, pg_statistic_ext, pg_foreign_server, pg_foreign_data_wrapper, pg_language,
           pg_publication, pg_extension, pg_largeobject_metadata}'::regclass[]::oid[]) AND attname LIKE '%owner';

-- REASSIGN OWNED shows only as catalog rows that this transaction wrote outside any DDL statement.
CREATE FUNCTION lockstep.record_owners() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  owned record;
  found_here jsonb;
  objects jsonb := '[]';
BEGIN
  FOR owned IN SELECT * FROM lockstep.owned WHERE pg_stat_get_xact_tuples_updated(catalog) > 0 LOOP
    EXECUTE format($q$
      SELECT coalesce(jsonb_agg(to_jsonb(address) || jsonb_build_object('owner', %I::regrole)), '[]')
        FROM (SELECT * FROM %s WHERE lockstep.written(xmin, NULL) OFFSET 0) own, pg_identify_object_as_address($1, oid, 0) address
       WHERE object_names[1] !~ '^pg_(temp|toast)' AND type <> 'composite type'$q$, owned.owner, owned.catalog::regclass) INTO found_here USING owned.catalog;
    objects := objects || found_here;
  END LOOP;
  IF objects <> '[]' THEN
    PERFORM lockstep.note('state', json_build_object('steps', ARRAY[format('SELECT lockstep.reassign(%L)', objects)], 'definition', 'REASSIGN OWNED',
      'entry', json_build_object('operation', 'update_config', 'kind', 'ownership', 'name', objects->0->>'owner')));
  END IF;
END $$;

CREATE FUNCTION lockstep.writes(catalog oid) RETURNS bigint LANGUAGE sql
  RETURN pg_stat_get_xact_tuples_inserted(catalog) + pg_stat_get_xact_tuples_updated(catalog) + pg_stat_get_xact_tuples_deleted(catalog);

-- The catalogs that this session wrote since the transaction last asked. The counts can include
-- earlier transactions, which costs a needless look and no more.
CREATE FUNCTION lockstep.newly_written() RETURNS regclass[] LANGUAGE plpgsql AS $$
DECLARE
  before text := coalesce(current_setting('lockstep.counts', true), '');
  key text := (SELECT concat(secret, pg_current_xact_id()) FROM lockstep.installation);
  uncounted boolean := NOT current_setting('track_counts')::boolean;
  signatures text := '';
  signature text;
  catalog regclass;
  changed regclass[] := '{}';
BEGIN
  FOREACH catalog IN ARRAY '{pg_authid, pg_auth_members, pg_database, pg_tablespace, pg_parameter_acl, pg_db_role_setting,
      pg_shdescription, pg_event_trigger, pg_shdepend, pg_class, pg_largeobject_metadata}'::regclass[] LOOP
    CONTINUE WHEN lockstep.writes(catalog) = 0 AND NOT uncounted;
    signature := md5(concat_ws(' ', key, catalog::oid, lockstep.writes(catalog)));
    signatures := signatures || signature;
    IF uncounted OR strpos(before, signature) = 0 THEN
      changed := changed || catalog;
    END IF;
  END LOOP;
  IF signatures <> '' THEN
    PERFORM set_config('lockstep.counts', signatures, true), pg_stat_force_next_flush();
  END IF;
  RETURN changed;
END $$;

-- Notes what this transaction has changed without a trace. It runs before each DDL statement, which
-- may depend on that, and `at_commit`.
CREATE FUNCTION lockstep.record_untraced(at_commit boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  changed regclass[] := lockstep.newly_written();
  wanted text[] := CASE WHEN changed <> '{}' THEN ARRAY(SELECT kind FROM lockstep.kinds WHERE catalog = ANY (changed::oid[])) END;
BEGIN
  -- New roles must exist before things are given to them, and old ones until things are taken away.
  IF 'pg_shdepend'::regclass = ANY (changed) AND 'role' = ANY (wanted) THEN
    PERFORM lockstep.note('script', to_json(format('SELECT lockstep.put(%L, %L, %L)', kind, name, state || secret)))
       FROM lockstep.states now WHERE kind = 'role' AND NOT EXISTS (SELECT FROM lockstep.marks WHERE kind = 'role' AND (key = now.key OR name = now.name));
  END IF;
  IF 'pg_class'::regclass = ANY (changed) THEN
    PERFORM lockstep.record_silent_tables();
  END IF;
  IF 'pg_shdepend'::regclass = ANY (changed) THEN
    PERFORM lockstep.record_owners();
  END IF;
  IF wanted <> '{}' THEN
    PERFORM lockstep.record_states(wanted, false);
  END IF;
  IF 'pg_largeobject_metadata'::regclass = ANY (changed) OR at_commit AND lockstep.writes('pg_largeobject'::regclass) > 0 THEN
    PERFORM lockstep.record_large_objects(NULL, at_commit), pg_stat_force_next_flush();
  END IF;
END $$;
