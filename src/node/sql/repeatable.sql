-- Whether a follower, in its own session and at its own time, gets what the lead got from a statement.

-- What in an object's own code can give another result on a follower.
CREATE FUNCTION lockstep.variation(object oid, code text, path name[]) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
  without_false_froms text := regexp_replace(code, '\m(distinct\s+|(extract|substring|trim|overlay)\s*\(([^()]|\([^()]*\))*)\mfrom\M', '', 'g');
BEGIN
  RETURN coalesce(
    (SELECT 'calls ' || proname FROM pg_proc
      WHERE oid = ANY ((SELECT lockstep.called_in(code, path))::oid[]) AND (SELECT lanname FROM pg_language WHERE oid = prolang) IN ('internal', 'c')
        AND (provolatile = 'v' OR provolatile = 's' AND proname ~ '^(pg_(?!typeof)|inet_|txid_|to_reg|has_|current_s|now$|version$|(statement|transaction)_timestamp$)') LIMIT 1),
    'uses ' || substring(code FROM '(?<![\w".$])(execute|show|explain|diagnostics|current_(?:date|time|timestamp|user|role|schema)|localtime(?:stamp)?'
                                   '|(?:session_|system_)?user|reg(?:class|type|proc|procedure|role|namespace|oper|operator))(?![\w"$])'),
    'uses ' || substring(code FROM $r$'\s*(now|today|tomorrow|yesterday)\s*'$r$),
    (SELECT 'reads ' || relname FROM lockstep.names_in(without_false_froms, '\m(?:from|join|table)\M[\s(]*(?:only\s+)?', '(?!\s*[(.])')
       JOIN pg_class ON relname = name JOIN pg_namespace n ON n.oid = relnamespace
      WHERE relkind NOT IN ('i', 'I', 'c') AND coalesce(nspname = schema, nspname = ANY (path) OR n.oid = pg_my_temp_schema())
        AND (schema IS NOT NULL OR name NOT IN (SELECT own.name FROM lockstep.names_in(code, '', '(?=\s+as\s*(?:(?:not\s+)?materialized\s*)?\()') own)) LIMIT 1),
    (SELECT format('finds %s only through a session''s search_path', name) FROM lockstep.names_in(code, '', '(?=\s*\()')
      WHERE schema IS NULL AND name NOT IN (SELECT word FROM pg_get_keywords())
        AND (SELECT bool_and(nspname <> ALL (path)) FROM pg_proc JOIN pg_namespace n ON n.oid = pronamespace WHERE proname = name) LIMIT 1),
    -- Followers run in UTC.
    (SELECT 'takes a timestamp with time zone and names no zone' FROM pg_proc
      WHERE oid = object AND 'timestamptz'::regtype::oid = ANY (proargtypes) AND code ~ '\m(date|date_trunc|date_part|to_char|extract|text|timestamp)\M'
        AND concat(prosrc, pg_get_function_sqlbody(oid), proconfig) !~* 'at\s+time\s+zone|timezone|epoch' AND current_setting('TimeZone') !~* '^(etc/)?(utc|gmt)$'));
END $$;

-- The functions, operators and domains that a follower must run for a table's rows: those of its generated columns,
-- and else those of its indexes, its partition key and its statistics. Any index on a range can run its difference.
CREATE VIEW lockstep.evaluated (relation, user_of, writer, is_generated, used) AS
  SELECT relation, object, writer, is_generated, refobjid
    FROM (SELECT coalesce((SELECT indrelid FROM pg_index WHERE indexrelid = objid), objid), objid, xmin, false, refclassid, refobjid
            FROM pg_depend WHERE classid = 'pg_class'::regclass AND objsubid = 0
          UNION ALL
          SELECT stxrelid, objid, d.xmin, false, refclassid, refobjid FROM pg_statistic_ext s JOIN pg_depend d ON (classid, objid) = (s.tableoid, s.oid)
          UNION ALL
          SELECT adrelid, adrelid, d.xmin, true, refclassid, refobjid
            FROM pg_attrdef a JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum) JOIN pg_depend d ON (classid, objid) = (a.tableoid, a.oid)
           WHERE attgenerated <> '' AND refobjid <> atttypid) uses (relation, object, writer, is_generated, refclassid, refobjid)
   WHERE (refclassid IN ('pg_proc'::regclass, 'pg_operator'::regclass) OR refclassid = 'pg_type'::regclass AND (SELECT typtype FROM pg_type WHERE oid = refobjid) = 'd')
     AND (SELECT relpersistence FROM pg_class WHERE oid = relation) = 'p'
  UNION ALL
  SELECT 0, rngtypid, xmin, false, rngsubdiff FROM pg_range WHERE rngsubdiff::oid >= 16384;

-- The schemas in which a follower looks for the names in a table's code.
CREATE FUNCTION lockstep.follower_path(relation oid) RETURNS name[] LANGUAGE sql
  RETURN lockstep.schemas(lockstep.search_path(ARRAY[relation]::regclass[]), coalesce((SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = relation), ''));

-- Refuses to have followers run these objects for a table, if one is IMMUTABLE in name only. A
-- superuser can vouch for those of an index, where they change no row.
CREATE FUNCTION lockstep.require_immutable(objects oid[], relation oid, is_generated boolean, role name) RETURNS void LANGUAGE plpgsql AS $$
DECLARE culprit text;
BEGIN
  IF NOT is_generated AND (SELECT rolsuper FROM pg_authid WHERE rolname = role) THEN
    RETURN;
  END IF;
  SELECT format('%s, which %s', pg_describe_object(class, object, 0), variation) INTO culprit
    FROM lockstep.reach(objects, lockstep.follower_path(relation)), lockstep.variation(object, code, path),
         unnest('{pg_proc, pg_operator, pg_cast, pg_type}'::regclass[]) class
   WHERE variation IS NOT NULL AND pg_describe_object(class, object, 0) IS NOT NULL LIMIT 1;
  IF FOUND THEN
    CALL lockstep.refuse(
      format('%s of %s that runs %s', CASE WHEN is_generated THEN 'a generated column' ELSE 'an index, a partition key or a statistic' END,
             coalesce(nullif(relation, 0)::regclass::text, 'a range type'), culprit),
      'Every node runs it, so it must depend on its arguments alone, and qualify its names. Or have a trigger fill a plain column.');
  END IF;
END $$;

-- Requires that of what a statement has added to these tables and indexes.
CREATE FUNCTION lockstep.check_new_uses(objects oid[], role name) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  -- An index that was built concurrently has been committed already.
  PERFORM lockstep.require_immutable(ARRAY[used], relation, is_generated, role) FROM lockstep.evaluated
    WHERE user_of = ANY (objects || ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = ANY (objects)))
      AND (relation <> ALL (objects) OR lockstep.written(writer, NULL));
END $$;

-- Requires it of these functions, operators, casts and domains, if followers run them already.
CREATE FUNCTION lockstep.check_new_code(objects oid[], role name) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM lockstep.require_immutable(objects, relation, is_generated, role)
     FROM (SELECT min(relation) relation, is_generated, used FROM lockstep.evaluated GROUP BY 2, 3 OFFSET 0) uses
    WHERE (SELECT bool_or(object = ANY (objects)) FROM lockstep.reach(ARRAY[used], lockstep.follower_path(relation)));
END $$;

-- Refuses what this statement added to these tables and types, if a follower could not repeat it.
CREATE FUNCTION lockstep.check_repeatable(objects oid[], source text, role name) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  naming CONSTANT oid[] := '{pg_node_tree, aclitem, regproc, regprocedure, regoper, regoperator, regclass, regtype, regnamespace, regcollation,
    aclitem[], regproc[], regprocedure[], regoper[], regoperator[], regclass[], regtype[], regnamespace[], regcollation[]}'::regtype[];
  definition text;
BEGIN
  IF EXISTS (
       SELECT FROM pg_attribute a JOIN pg_class c ON c.oid = attrelid JOIN pg_type t ON t.oid = atttypid
        WHERE attrelid = ANY (objects) AND attnum > 0 AND relkind IN ('r', 'c') AND relpersistence = 'p'
          AND (ARRAY[t.oid, typelem, typbasetype] && '{pg_ndistinct, pg_dependencies, pg_mcv_list, pg_brin_bloom_summary, pg_brin_minmax_multi_summary, gtsvector}'::regtype[]::oid[]
               -- Not all values of these can be read back, such as the name of an overloaded function or of a temporary table.
               OR ARRAY[t.oid, typelem, typbasetype] && naming
                  AND lockstep.written(a.xmin, NULL) AND NOT (SELECT rolsuper FROM pg_authid WHERE rolname = role)
               OR 'pg_node_tree'::regtype IN (typbasetype, CASE relkind WHEN 'c' THEN t.oid END))) THEN
    CALL lockstep.refuse('a column of an internal type, such as regclass, whose text another node cannot always read', 'Store it as text, and cast it where it is used.');
  END IF;
  IF source ~* '\m(always|replica)\M' THEN
    IF NOT (SELECT rolsuper FROM pg_authid WHERE rolname = role) AND EXISTS (
         SELECT FROM pg_trigger WHERE tgrelid = ANY (objects) AND tgdeferrable AND tgenabled IN ('A', 'R') AND lockstep.written(xmin, NULL)) THEN
      CALL lockstep.refuse('a deferrable trigger that is enabled for replicas', 'Use plain ENABLE TRIGGER: its effects reach every node.');
    END IF;
  END IF;
  IF source !~* $r$current_setting|'\s*(now|today|tomorrow|yesterday)\M$r$ THEN
    RETURN;
  END IF;
  FOR definition IN
    SELECT pg_get_constraintdef(oid) FROM pg_constraint
     WHERE contype = 'c' AND (conrelid = ANY (objects) OR contypid = ANY (objects)) AND lockstep.written(xmin, NULL)
    UNION ALL
    SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indexrelid = ANY (objects)
  LOOP
    IF definition ~ '\mcurrent_setting\(' THEN
      CALL lockstep.refuse('a CHECK that reads a session setting', 'Use a trigger or a row-level security policy.');
    ELSIF source ~* $r$'\s*(now|today|tomorrow|yesterday)\M$r$ AND definition ~ $r$'\d[^']*'::(date|time)$r$ THEN
      CALL lockstep.refuse($m$a constraint or an index that freezes 'now' or 'today'$m$, 'Write the date or time out.');
    END IF;
  END LOOP;
END $$;
