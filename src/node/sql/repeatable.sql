-- Whether a follower, in its own session and at its own time, gets what the lead got from a statement.

-- A function's code in lower case, without comments, and with its strings emptied but for those that name a time.
CREATE FUNCTION lockstep.code(function oid) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT string_agg(CASE WHEN token[1] ~ $r$^'(?!\s*(now|today|tomorrow|yesterday)\s*')$r$ THEN ' '''' '
                                 WHEN token[1] ~ '^(--|/\*)' THEN ' ' ELSE token[1] END, '')
            FROM pg_proc, regexp_matches(lower(coalesce(pg_get_function_sqlbody(oid), prosrc)),
                   $r$\me'(?:[^'\\]|\\.|'')*'|'(?:[^']|'')*'|"[^"]*"|--[^\n]*|/\*(?:[^*]|\*+[^*/])*\*+/|\w+|\s+|.$r$, 'g') token
           WHERE oid = function AND (SELECT lanname FROM pg_language WHERE oid = prolang) IN ('sql', 'plpgsql'));
END $$;

-- The functions, in any schema, that have the name of one which a text calls.
CREATE FUNCTION lockstep.named_in(source text) RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
DECLARE names name[] := ARRAY(SELECT unnest(ARRAY[m[1], lower(m[1])]) FROM regexp_matches(source, '(\w+)"?\s*\(', 'g') m);
BEGIN
  RETURN ARRAY(SELECT oid FROM pg_proc WHERE proname = ANY (names));
END $$;

-- The users' functions among these, and those that they name, directly or through others.
CREATE FUNCTION lockstep.reach(functions oid[]) RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
DECLARE reached oid[] := '{}';
BEGIN
  LOOP
    functions := ARRAY(SELECT function FROM unnest(functions) function WHERE function >= 16384 EXCEPT SELECT unnest(reached));
    EXIT WHEN functions = '{}';
    reached := reached || functions;
    functions := ARRAY(SELECT unnest(lockstep.named_in(concat_ws(' ', prosrc, pg_get_function_sqlbody(oid), pg_get_expr(proargdefaults, 0))))
                         FROM pg_proc WHERE oid = ANY (functions));
  END LOOP;
  RETURN reached;
END $$;

-- The application's own settings that a statement reads, itself or in functions that it names.
CREATE FUNCTION lockstep.settings_read_by(source text) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
  source := concat(source, (SELECT string_agg(concat(' ', prosrc, pg_get_function_sqlbody(oid)), '')
                              FROM pg_proc WHERE oid = ANY ((SELECT lockstep.reach(lockstep.named_in(source)))::oid[])));
  RETURN ARRAY(SELECT m[1] FROM regexp_matches(source, $r$current_setting\s*\(\s*'(\w+\.[\w.]+)'$r$, 'gi') m
                WHERE NOT EXISTS (SELECT FROM pg_settings WHERE name = lower(m[1])));
END $$;

-- What in a function's own code can give another result on a follower, whose search path is given.
CREATE FUNCTION lockstep.variation(function oid, search_path text) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
  code text := lockstep.code(function);
  schemas text[] := regexp_split_to_array(search_path, '\s*,\s*');
BEGIN
  RETURN coalesce(
    (SELECT 'calls ' || proname FROM pg_proc p
      WHERE oid = ANY (lockstep.named_in(code)) AND (SELECT lanname FROM pg_language WHERE oid = prolang) IN ('internal', 'c')
        AND (provolatile = 'v' OR provolatile = 's' AND proname ~ '^(pg_(?!typeof)|inet_|txid_|to_reg|has_|current_s|now$|version$|.*_timestamp$)' AND proname <> 'to_timestamp') LIMIT 1),
    'uses ' || substring(code FROM $r$(?<![\w".$])(execute|show|explain|diagnostics|current_(?:date|time|timestamp|user|role|schema)|localtime(?:stamp)?|(?:session_|system_)?user|reg(?:class|type|proc\w*|role|namespace|oper\w*))(?![\w"$])$r$),
    'uses ' || substring(code FROM $r$'\s*(now|today|tomorrow|yesterday)\s*'$r$),
    (SELECT 'reads ' || relname FROM regexp_matches(code, '\m(?:from|join|table)[\s(]+(?:only\s+)?(?:"?\w+"?\s*\.\s*)?"?(\w+)\M(?!"?\s*\()', 'g') m
       JOIN pg_class ON lower(relname) = m[1] AND relkind NOT IN ('i', 'I', 'c') LIMIT 1),
    (SELECT format('finds %s only through a session''s search_path', m[1]) FROM regexp_matches(code, '(?<![\w."])(\w+)\s*\(', 'g') m
      WHERE (SELECT prosqlbody IS NULL AND coalesce(proconfig::text, '') !~ 'search_path=' FROM pg_proc WHERE oid = function)
        AND (SELECT bool_and(pronamespace::regnamespace::text <> ALL (schemas)) FROM pg_proc WHERE proname = m[1]::name) LIMIT 1));
END $$;

-- The functions that a follower must run for a table's rows: those of its generated columns, and
-- else those of its indexes, its partition key and its statistics. Any index on a range can run its difference.
CREATE VIEW lockstep.evaluated (relation, object, writer, is_generated, function) AS
  SELECT relation, object, writer, is_generated, coalesce((SELECT oprcode::oid FROM pg_operator WHERE oid = refobjid AND refclassid = tableoid), refobjid)
    FROM (SELECT coalesce((SELECT indrelid FROM pg_index WHERE indexrelid = objid), objid), objid, xmin, false, refclassid, refobjid
            FROM pg_depend WHERE classid = 'pg_class'::regclass AND objsubid = 0
          UNION ALL
          SELECT stxrelid, objid, d.xmin, false, refclassid, refobjid FROM pg_statistic_ext s JOIN pg_depend d ON (classid, objid) = (s.tableoid, s.oid)
          UNION ALL
          SELECT adrelid, adrelid, d.xmin, true, refclassid, refobjid
            FROM pg_attrdef a JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum) JOIN pg_depend d ON (classid, objid) = (a.tableoid, a.oid)
           WHERE attgenerated <> '') uses (relation, object, writer, is_generated, refclassid, refobjid)
   WHERE refclassid IN ('pg_proc'::regclass, 'pg_operator'::regclass)
     AND (SELECT relpersistence FROM pg_class WHERE oid = relation) = 'p'
  UNION ALL
  SELECT 0, rngtypid, xmin, false, rngsubdiff FROM pg_range WHERE rngsubdiff::oid >= 16384;

-- Refuses to have followers run these functions for a table, if one is IMMUTABLE in name only. A
-- superuser can vouch for those of an index, where they change no row.
CREATE FUNCTION lockstep.require_immutable(functions oid[], relation regclass, is_generated boolean, role name) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  function regprocedure;
  variation text;
BEGIN
  IF NOT is_generated AND (SELECT rolsuper FROM pg_authid WHERE rolname = role) THEN
    RETURN;
  END IF;
  FOREACH function IN ARRAY lockstep.reach(functions) LOOP
    variation := lockstep.variation(function, lockstep.search_path(ARRAY[relation]));
    IF variation IS NOT NULL THEN
      CALL lockstep.refuse(
        format('%s of %s that runs %s, which %s', CASE WHEN is_generated THEN 'a generated column' ELSE 'an index, a partition key or a statistic' END,
               coalesce(nullif(relation, 0)::regclass::text, 'a range type'), function, variation),
        'Every node runs it, so it must depend on its arguments alone, and qualify its names. Or have a trigger fill a plain column.');
    END IF;
  END LOOP;
END $$;

-- Requires that of what a statement has added to these tables and indexes, or of these functions if they are in such use.
CREATE FUNCTION lockstep.check_immutable(objects oid[], of_functions boolean, role name) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  IF of_functions THEN
    PERFORM lockstep.require_immutable(objects, relation, is_generated, role)
       FROM (SELECT min(relation) relation, is_generated, function FROM lockstep.evaluated GROUP BY 2, 3 OFFSET 0) uses
      WHERE objects && (SELECT lockstep.reach(ARRAY[function]));
  ELSE
    -- An index that was built concurrently has been committed already.
    PERFORM lockstep.require_immutable(ARRAY[function], relation, is_generated, role) FROM lockstep.evaluated
      WHERE object = ANY (objects || ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = ANY (objects)))
        AND (relation <> ALL (objects) OR lockstep.written(writer, NULL));
  END IF;
END $$;

-- Refuses what this statement added to these tables and types, if a follower could not repeat it.
CREATE FUNCTION lockstep.check_repeatable(objects oid[], source text, role name) RETURNS void LANGUAGE plpgsql AS $$
DECLARE definition text;
BEGIN
  IF EXISTS (
       SELECT FROM pg_attribute a JOIN pg_class c ON c.oid = attrelid JOIN pg_type t ON t.oid = atttypid
        WHERE attrelid = ANY (objects) AND attnum > 0 AND relkind IN ('r', 'c') AND relpersistence = 'p'
          AND (ARRAY[t.oid, typelem, typbasetype] && '{pg_ndistinct, pg_dependencies, pg_mcv_list, pg_brin_bloom_summary, pg_brin_minmax_multi_summary, gtsvector}'::regtype[]::oid[]
               -- These can name an overloaded function or operator, or a role that is gone.
               OR ARRAY[t.oid, typelem, typbasetype] && '{regproc, regoper, aclitem, regproc[], regoper[], aclitem[]}'::regtype[]::oid[]
                  AND lockstep.written(a.xmin, NULL) AND NOT (SELECT rolsuper FROM pg_authid WHERE rolname = role)
               OR 'pg_node_tree'::regtype IN (typbasetype, CASE relkind WHEN 'c' THEN t.oid END))) THEN
    CALL lockstep.refuse('a column of an internal type whose text PostgreSQL cannot read back', 'Cast it to text.');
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
