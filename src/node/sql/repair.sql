-- What the proxy calls to compare nodes and to mend one.

-- Hashes of a value's own bits. A type's usual hash follows its equality, or folds 64 bits into 32.
-- The first is for any type that is passed by value, and the second for any of varying length.
CREATE FUNCTION lockstep.hash_word(salt int, value anyelement) RETURNS bigint LANGUAGE internal IMMUTABLE STRICT AS 'hashint4extended';
CREATE FUNCTION lockstep.hash_bytes(value anyelement, salt bigint) RETURNS bigint LANGUAGE internal IMMUTABLE STRICT AS 'hashvarlenaextended';

-- The length of a value's text, or 1 GB if it cannot be printed.
CREATE FUNCTION lockstep.text_length(value anyelement) RETURNS bigint LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN octet_length(concat(value));
EXCEPTION WHEN internal_error OR program_limit_exceeded OR data_exception OR syntax_error_or_access_rule_violation THEN
  RETURN 2 ^ 30;
END $$;

-- Whether planning a query on a table can run its owner's code, by folding the constants in an index or the like.
CREATE FUNCTION lockstep.plans_users_code(relation oid) RETURNS boolean LANGUAGE sql
  RETURN lockstep.runs_users_code('{}', concat(
    (SELECT string_agg(concat(indexprs, indpred), '') FROM pg_index WHERE indrelid = relation),
    (SELECT string_agg(stxexprs::text, '') FROM pg_statistic_ext WHERE stxrelid = relation)));

CREATE FUNCTION lockstep.sequence_settings() RETURNS SETOF text LANGUAGE sql BEGIN ATOMIC
  SELECT format('SELECT setval(%L, %s, %L)', format('%s.%I', relnamespace::regnamespace, relname), value, called)
  FROM (SELECT oid, relnamespace, relname FROM pg_class WHERE relkind = 'S' AND relpersistence <> 't' OFFSET 0) sequences, lockstep.sequence_state(oid);
END;

CREATE FUNCTION lockstep.as_type_owner(type regtype, statement text) RETURNS bigint LANGUAGE sql
  RETURN lockstep.run_as((SELECT pg_get_userbyid(typowner) FROM pg_type WHERE oid = type), '{}', statement, NULL);

-- For the kinds of object that have no privileges, and on whose owners nothing else depends.
CREATE FUNCTION lockstep.put_owner(type text, names text[], arguments text[], new_owner regrole) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  object record := pg_get_object_address(type, names, arguments);
  here oid := (SELECT oid FROM pg_database WHERE datname = current_database());
BEGIN
  EXECUTE format('UPDATE %s SET %I = $1 WHERE oid = $2', object.classid::regclass, (SELECT owner FROM lockstep.owned WHERE catalog = object.classid))
  USING new_owner, object.objid;
  DELETE FROM pg_shdepend WHERE (dbid, classid, objid, deptype) = (here, object.classid, object.objid, 'o');
  INSERT INTO pg_shdepend SELECT here, object.classid, object.objid, 0, 'pg_authid'::regclass, new_owner, 'o' WHERE new_owner::oid >= 16384;
END $$;

CREATE FUNCTION lockstep.put_privileges(type text, identity text, names text[], arguments text[], owner regrole, acl aclitem[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  object record := pg_get_object_address(type, names, arguments);
  catalog regclass := CASE type WHEN 'large object' THEN 'pg_largeobject_metadata'::regclass ELSE object.classid END;
  prefix text := (SELECT left(attname, 3) FROM pg_attribute WHERE attrelid = catalog AND atttypid = 'aclitem[]'::regtype);
  here oid := (SELECT oid FROM pg_database WHERE datname = current_database());
  was regrole;
BEGIN
  EXECUTE format('SELECT %sowner FROM %s WHERE oid = $1', prefix, catalog) INTO was USING object.objid;
  IF was <> owner THEN
    EXECUTE format('ALTER %s %s OWNER TO %s', type, identity, owner);
  END IF;
  EXECUTE format('UPDATE %s SET %sacl = $1 WHERE oid = $2', catalog, prefix) USING acl, object.objid;
  DELETE FROM pg_shdepend WHERE (dbid, classid, objid, objsubid, deptype) = (here, object.classid, object.objid, 0, 'a');
  INSERT INTO pg_shdepend SELECT DISTINCT here, object.classid, object.objid, 0, 'pg_authid'::regclass, holder, 'a'::"char"
  FROM aclexplode(nullif(acl, '{}')), unnest(ARRAY[grantor, grantee]) holder WHERE holder >= 16384 AND holder <> owner;
END $$;

-- A dump's statements run as a superuser, and can evaluate constants. Meanwhile ordinary roles'
-- functions run as their owners, domains check nothing, and such roles can run no DDL to undo that.
CREATE FUNCTION lockstep.tame() RETURNS void LANGUAGE sql BEGIN ATOMIC
  WITH functions AS (
    UPDATE pg_proc SET prosecdef = true
    WHERE oid >= 16384 AND NOT prosecdef AND prokind = 'f' AND proowner IN (SELECT oid FROM pg_authid WHERE NOT rolsuper) RETURNING oid
  ), checks AS (
    UPDATE pg_constraint SET contype = 't' WHERE contypid >= 16384 AND contype = 'c' RETURNING oid)
  INSERT INTO lockstep.tamed SELECT oid, true FROM functions UNION ALL SELECT oid, false FROM checks;
END;

CREATE FUNCTION lockstep.untame() RETURNS void LANGUAGE sql BEGIN ATOMIC
  UPDATE pg_proc SET prosecdef = false WHERE oid IN (SELECT object FROM lockstep.tamed WHERE is_function);
  UPDATE pg_constraint SET contype = 'c' WHERE oid IN (SELECT object FROM lockstep.tamed WHERE NOT is_function);
  DELETE FROM lockstep.tamed;
END;

-- The statements that give another node what Lockstep keeps about this one's tables.
CREATE FUNCTION lockstep.keyless_settings() RETURNS SETOF text LANGUAGE sql BEGIN ATOMIC
  SELECT format('INSERT INTO lockstep.keyless VALUES (%L::regclass, %L) ON CONFLICT (relation) DO UPDATE SET identity = excluded.identity', c.oid::regclass, identity)
  FROM lockstep.keyless JOIN pg_class c ON c.oid = relation;
END;

-- Computes the materialized views again, older ones first, each as its owner.
CREATE FUNCTION lockstep.refresh_views(views regclass[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM lockstep.try_as(pg_get_userbyid(relowner), jsonb_build_object('search_path', lockstep.search_path(ARRAY[oid]::regclass[])),
    'REFRESH MATERIALIZED VIEW ' || oid::regclass)
  FROM (SELECT oid, relowner FROM pg_class WHERE oid = ANY (views::oid[]) ORDER BY oid) ordered;
END $$;
