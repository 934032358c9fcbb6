-- Whether a follower, in its own session and at its own time, gets what the lead got from a statement.

-- The settings on which stable built-ins depend. Code does so if it has both kinds of word, and none that settle the matter.
CREATE VIEW lockstep.sensitivities (setting, on_followers, subject, use, settled) AS VALUES
  ('TimeZone', '^(etc/)?(utc|gmt)$', '\m(timestamptz|to_timestamp)\M',
   '\m(date|date_trunc|date_part|to_char|extract|text|varchar|character|timestamp|time|\w*interval|age|jsonb?|concat|format)\M|\|\|',
   '\mat\s+time\s+zone\M|timezone|epoch|date_trunc\s*\([^(),]*,[^(),]*,'),
  ('TimeZone', '^(etc/)?(utc|gmt)$', '\mtakes date\M', '(?<!timestamp)(?<!timestamp\))(?<![\s)])[\s)]*\mat\s+time\s+zone\M|\mepoch\M.*\mdate_trunc\M', NULL),
  ('DateStyle', '^iso', '\m(date|timestamp|timestamptz)\M',
   '\m(text|varchar|character|concat|format)\M|\|\|', '\m(to_char|to_date|to_timestamp|extract|date_part|date_trunc|time\s+zone|timezone|make_\w+)\M'),
  ('IntervalStyle', '^postgres$', '\mtakes interval\M', '\m(text|varchar|character|jsonb?|concat|format)\M|\|\|', '\m(to_char|extract|date_part)\M'),
  ('default_text_search_config', '', '\m(to_tsvector|\w*to_tsquery)\s*\(([^(),]|\(([^()]|\([^()]*\))*\))*\)', '', NULL);

-- What in an object's own code can give another result on a follower, when it is run for a table.
CREATE FUNCTION lockstep.variation(object oid, code text, path name[], relation oid, purpose text) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
  query CONSTANT text := '\s*as\s*(?:(?:not\s+)?materialized\s*)?\(';
  function pg_proc := (SELECT p FROM pg_proc p WHERE oid = object);
  typed_code text := regexp_replace(regexp_replace(concat_ws(' ', code, 'gives ' || function.prorettype::regtype,
    (SELECT string_agg('takes ' || type::regtype, ' ') FROM unnest(function.proargtypes) type),
    -- A function for any type is given those of the columns that the table's generated ones read.
    (SELECT string_agg('takes ' || a.atttypid::regtype, ' ') FROM pg_attrdef d JOIN pg_depend ON (classid, objid) = (d.tableoid, d.oid)
       JOIN pg_attribute a ON (a.attrelid, a.attnum) = (refobjid, refobjsubid)
      WHERE adrelid = relation AND deptype = 'n' AND function.proargtypes::oid[] && ARRAY(SELECT oid FROM pg_type WHERE typname >= 'any' AND typname < 'anz'))),
    '\s+with\s+time\s+zone', 'tz', 'g'), '\s+without\s+time\s+zone', '', 'g');
  without_false_froms text := regexp_replace(code, '\m(distinct\s+|(extract|substring|trim|overlay)\s*\(([^()]|\([^()]*\))*)\mfrom\M', '', 'g');
BEGIN
  -- The names of a query's or an alias's columns would look like a call's arguments.
  code := regexp_replace(code, '\([\w\s,"]*\)(' || query || '[\s(]*(?:select|values|with)\M)', ' \1', 'g');
  code := regexp_replace(code, '(\mas\s+(?!materialized\M)\w+)\s*\([\w\s,"]*\)', '\1 ', 'g');
  RETURN coalesce(
    (SELECT 'calls ' || proname FROM pg_proc
      WHERE oid = ANY ((SELECT lockstep.called_in(code, path))::oid[]) AND (SELECT lanname FROM pg_language WHERE oid = prolang) IN ('internal', 'c')
        AND (provolatile = 'v' OR provolatile = 's'
             AND proname ~ '^(pg_(?!typeof|input_)|inet_|txid_|to_reg|has_|current_s|now$|version$|(statement|transaction)_timestamp$)') LIMIT 1),
    'uses ' || substring(code FROM '(?<![\w".$])(execute|pg_(?:exception_)?context|pg_routine_oid|current_(?:date|time|timestamp|user|role|schema)|localtime(?:stamp)?'
                                   '|(?:session_|system_)?user|reg(?:class|type|proc|procedure|role|namespace|oper|operator))(?![\w"$])'),
    'uses ' || substring(code FROM '(?:^|;|\m(?:begin|then|else|loop|in|query)\s)\s*(show|explain)\s+(?!(?:else|end|when|and|or|is|bool\w*)\M)[\w"(]'),
    CASE WHEN typed_code ~ '\m(date|time|timetz|timestamp|timestamptz|\w+range)\M' THEN 'uses ' || substring(code FROM $r$'(?:now|today|tomorrow|yesterday)'$r$) END,
    (SELECT 'reads ' || relname FROM lockstep.names_in(without_false_froms, '\m(?:from|join|table)\M[\s(]*(?:only\s+)?', '(?!\s*[(.])')
       JOIN pg_class ON relname = name JOIN pg_namespace n ON n.oid = relnamespace
      WHERE relkind NOT IN ('i', 'I', 'c') AND coalesce(nspname = schema, nspname = ANY (path) OR n.oid = pg_my_temp_schema())
        AND (schema IS NOT NULL OR name NOT IN (SELECT own.name FROM lockstep.names_in(code, '', '(?=' || query || ')') own)) LIMIT 1),
    (SELECT format('finds %s only through a session''s search_path', name) FROM lockstep.names_in(code, '', '(?=\s*\()')
      WHERE schema IS NULL AND name NOT IN (SELECT word FROM pg_get_keywords())
        AND (SELECT bool_and(nspname <> ALL (path)) FROM pg_proc JOIN pg_namespace n ON n.oid = pronamespace WHERE proname = name AND nspname <> 'lockstep') LIMIT 1),
    -- Where a row's value or its place rests on it, it is not enough that this session has the followers' setting.
    (SELECT format('depends on %1$s and has no SET %1$s of its own', setting) FROM lockstep.sensitivities
      WHERE code <> '' AND function.oid IS NOT NULL AND typed_code ~ subject AND typed_code ~ use
        AND (concat(code, CASE WHEN setting = 'TimeZone' THEN function.prosrc END) ~* settled) IS NOT TRUE
        AND setting NOT IN (SELECT option_name FROM pg_options_to_table(function.proconfig))
        AND (purpose <> 'an index or a statistic' OR current_setting(setting) !~* on_followers) LIMIT 1));
END $$;

-- The functions, operators and domains that a follower must run for a table's rows: those of its generated columns,
-- and else those of its indexes, its partition key and its statistics. Any index on a range can run its difference.
CREATE VIEW lockstep.evaluated (relation, user_of, writer, purpose, used) AS
  SELECT relation, object, writer,
         CASE WHEN is_generated THEN 'a generated column'
              WHEN object = relation OR (SELECT indisunique OR indisexclusion FROM pg_index WHERE indexrelid = object) THEN 'a constraint or a partition key'
              ELSE 'an index or a statistic' END, refobjid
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
  SELECT 0, rngtypid, xmin, 'an index or a statistic', rngsubdiff FROM pg_range WHERE rngsubdiff::oid >= 16384;

-- The schemas in which a follower looks for the names in a table's code.
CREATE FUNCTION lockstep.follower_path(relation oid) RETURNS name[] LANGUAGE sql
  RETURN lockstep.schemas(lockstep.search_path(ARRAY[relation]::regclass[]), coalesce((SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = relation), ''));

-- Refuses to have followers run these objects for a table, if one is IMMUTABLE in name only. A
-- superuser can vouch for those of an index, where they change no row.
CREATE FUNCTION lockstep.require_immutable(objects oid[], relation oid, purpose text, role name) RETURNS void LANGUAGE plpgsql AS $$
DECLARE culprit text;
BEGIN
  IF purpose <> 'a generated column' AND (SELECT rolsuper FROM pg_authid WHERE rolname = role) THEN
    RETURN;
  END IF;
  SELECT format('%s, which %s', pg_describe_object(class, object, 0), variation) INTO culprit
    FROM lockstep.reach(objects, lockstep.follower_path(relation)), lockstep.variation(object, code, path, relation, purpose),
         unnest('{pg_proc, pg_operator, pg_cast, pg_type}'::regclass[]) class
   WHERE variation IS NOT NULL AND pg_describe_object(class, object, 0) IS NOT NULL LIMIT 1;
  IF FOUND THEN
    CALL lockstep.refuse(
      format('%s of %s that runs %s', purpose, coalesce(nullif(relation, 0)::regclass::text, 'a range type'), culprit),
      'Every node runs it, so it must depend on its arguments alone, and qualify its names. ALTER FUNCTION ... SET fixes a setting for it. Or have a trigger fill a plain column.');
  END IF;
END $$;

-- Requires that of what a statement has added to these tables and indexes.
CREATE FUNCTION lockstep.check_new_uses(objects oid[], role name) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  -- An index that was built concurrently has been committed already.
  PERFORM lockstep.require_immutable(ARRAY[used], relation, purpose, role) FROM lockstep.evaluated
    WHERE user_of = ANY (objects || ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = ANY (objects)))
      AND (relation <> ALL (objects) OR lockstep.written(writer, NULL));
END $$;

-- Requires it of these functions, operators, casts and domains, if followers run them already.
CREATE FUNCTION lockstep.check_new_code(objects oid[], role name) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM lockstep.require_immutable(objects, relation, purpose, role)
     FROM (SELECT min(relation) relation, purpose, used FROM lockstep.evaluated GROUP BY 2, 3 OFFSET 0) uses
    WHERE (SELECT bool_or(object = ANY (objects)) FROM lockstep.reach(ARRAY[used], lockstep.follower_path(relation)));
END $$;

-- What stored generated columns rest on, beyond their own expressions. Each line has a column's default, an object, and how that is defined.
CREATE FUNCTION lockstep.generators() RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    WITH direct AS (
      SELECT d.oid generator, adrelid, refclassid, refobjid
        FROM pg_attrdef d JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum) JOIN pg_depend ON (classid, objid) = (d.tableoid, d.oid)
       WHERE attgenerated = 's' AND refobjid <> atttypid AND refclassid <> 'pg_class'::regclass AND (SELECT relpersistence FROM pg_class WHERE oid = adrelid) = 'p'
    ), reached AS (
      SELECT generator, object, source FROM direct, lockstep.reach(ARRAY[refobjid], lockstep.follower_path(adrelid)), lockstep.parts(object)
      UNION SELECT generator, refobjid, NULL FROM direct WHERE refclassid = 'pg_ts_config'::regclass)
    SELECT jsonb_agg(jsonb_build_array(generator, name, md5(definition))) FROM reached, LATERAL (
      SELECT oid, concat(source, proisstrict, ARRAY(SELECT setting FROM unnest(proconfig) setting WHERE setting !~ '^search_path=')) FROM pg_proc WHERE oid = object
      UNION ALL SELECT enumtypid, enumlabel FROM pg_enum WHERE enumtypid = object
      UNION ALL SELECT c.oid, (SELECT concat(string_agg(concat(maptokentype, dicttemplate, dictinitoption), ' ' ORDER BY maptokentype, mapseqno))
                                 FROM pg_ts_config_map JOIN pg_ts_dict d ON d.oid = mapdict WHERE mapcfg = c.oid)
                  FROM pg_ts_config c WHERE c.oid = object OR cfgname = ANY (ARRAY(SELECT m[1] FROM regexp_matches(source, '''(?:\w+\.)?(\w+)''', 'g') m)::name[])) lines (name, definition));
END $$;

-- Refuses a statement that has changed one of those lines under a table's rows. The lead would keep the values
-- that it has, and a follower compute new ones whenever it writes the row.
CREATE FUNCTION lockstep.check_generators(before jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE t record;
BEGIN
  FOR t IN
    SELECT adrelid::regclass relation, attname FROM pg_attrdef d JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
     WHERE d.oid IN (SELECT (line->>0)::oid FROM (SELECT jsonb_array_elements(before) EXCEPT SELECT jsonb_array_elements(lockstep.generators())) gone (line))
  LOOP
    EXECUTE format('LOCK ONLY %s IN SHARE MODE', t.relation);
    IF pg_relation_size(t.relation) > 0 THEN
      CALL lockstep.refuse(format('a change to what computes the generated column %I of %s, whose rows would keep their old values', t.attname, t.relation),
                           'Drop the column first and add it again afterwards, which computes its values anew.');
    END IF;
  END LOOP;
END $$;

-- Refuses what this statement added to these tables and types, if a follower could not repeat it.
CREATE FUNCTION lockstep.check_repeatable(objects oid[], source text, role name) RETURNS void LANGUAGE plpgsql SET DateStyle = ISO AS $$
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
  IF source ~* '\mstored\M' THEN
    -- PostgreSQL calls these casts immutable. A value that is set for a whole database or role shows here.
    IF EXISTS (SELECT FROM pg_attrdef d JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
                WHERE adrelid = ANY (objects) AND attgenerated = 's' AND lockstep.written(d.xmin, NULL) AND adbin::text ~ '\{COERCEVIAIO '
                  AND (current_setting('bytea_output') <> 'hex' AND adbin::text ~ 'type 17 '
                       OR current_setting('extra_float_digits')::int < 1 AND adbin::text ~ 'type 70[01] ')) THEN
      CALL lockstep.refuse('a generated column that prints a value under this session''s bytea_output or extra_float_digits',
                           'Reset them for all sessions, or have a trigger fill a plain column.');
    END IF;
  END IF;
  IF source ~* '\mhash\M' THEN
    IF EXISTS (SELECT FROM pg_partitioned_table p WHERE partrelid = ANY (objects) AND partstrat = 'h' AND lockstep.written(p.xmin, NULL) AND (
         EXISTS (SELECT FROM pg_opclass WHERE oid = ANY (partclass) AND opcintype = 'anyenum'::regtype)
         OR EXISTS (SELECT FROM pg_attribute, pg_enum WHERE attrelid = partrelid AND attnum = ANY (partattrs) AND enumtypid = ANY (lockstep.type_parts(attrelid, attname))))) THEN
      CALL lockstep.refuse('hash partitioning on an enum, whose hashes differ from node to node', 'Partition it by list.');
    END IF;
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
    ELSIF source ~* $r$'\s*(now|today|tomorrow|yesterday)\M$r$ AND EXISTS (
            SELECT FROM regexp_matches(definition, $r$'(\d[^']*)'::(date|timestamp|time)\M$r$, 'g') m
             WHERE strpos(source, left(m[1], 5 + 5 * (m[2] <> 'time')::int)) = 0
               AND (m[2] = 'time' OR left(m[1], 10) COLLATE "C" BETWEEN (current_date - 2)::text AND (current_date + 2)::text)) THEN
      CALL lockstep.refuse($m$a constraint or an index that freezes 'now' or 'today'$m$, 'Write the date or time out.');
    END IF;
  END LOOP;
END $$;
