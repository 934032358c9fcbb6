-- Reads users' code by the names in it, to find all that it can run.

-- SQL or PL/pgSQL with its plain words in lower case, without comments, and with its strings emptied but for those
-- that name a time. Where it has an EXECUTE, the strings can be code too, and follow.
CREATE FUNCTION lockstep.code(source text) RETURNS text LANGUAGE plpgsql STABLE AS $body$
DECLARE
  strings CONSTANT text := $r$\m[eE]'(?:[^'\\]|\\.|'')*'|'(?:[^']|'')*'|\$\$(?:[^$]|\$[^$])*\$\$|\$[a-zA-Z_]\w*\$(?:[^$]|\$[^a-zA-Z_])*\$[a-zA-Z_]\w*\$$r$;
  code text := (
    SELECT string_agg(CASE WHEN token[1] ~* $r$^(e?'|\$\w*\$)$r$
                           THEN format(' %L ', concat(substring(lower(token[1]) FROM $r$^(?:e?'|\$\w*\$)\s*(now|today|tomorrow|yesterday)\s*['$]$r$)))
                           WHEN token[1] ~ '^(--|/\*)' THEN ' ' WHEN token[1] ~ '^"' THEN token[1] ELSE lower(token[1]) END, '')
      FROM regexp_matches(source, strings || $r$|"[^"]*"|--[^\n]*|/\*(?:[^*]|\*+[^*/])*\*+/|\w[\w$]*|\s+|.$r$, 'g') token);
BEGIN
  RETURN CASE WHEN code ~ '\mexecute\M' THEN concat_ws(' ', code, lower(source)) ELSE code END;
END $body$;

-- The names in code that stand between two patterns, but for keywords. Those without a schema have a null.
CREATE FUNCTION lockstep.names_in(code text, before text, after text, OUT schema name, OUT name name) RETURNS SETOF record LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY SELECT DISTINCT btrim(m[1], '"')::name, btrim(m[2], '"')::name
    FROM regexp_matches(code, before || '(?:("[^"]+"|\m\w+)\s*\.\s*)?("[^"]+"|\m\w+\M)' || after, 'g') m
   WHERE m[1] IS NOT NULL OR m[2] NOT IN (SELECT word FROM pg_get_keywords() WHERE catcode IN ('R', 'C'));
END $$;

-- The functions that code can call, given the schemas that are searched. With none given, all are.
CREATE FUNCTION lockstep.called_in(code text, path name[]) RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(SELECT p.oid FROM lockstep.names_in(code, '', '(?=\s*\()') JOIN pg_proc p ON proname = name JOIN pg_namespace n ON n.oid = pronamespace
                WHERE coalesce(nspname = schema, nspname = ANY (path), true));
END $$;

-- The schemas in a search path.
CREATE FUNCTION lockstep.schemas(search_path text, role name) RETURNS name[] LANGUAGE sql STRICT
  RETURN array_replace(regexp_split_to_array(translate('pg_catalog, ' || search_path, '"', ''), '\s*,\s*')::name[], '$user', role);

-- Whether a function is immutable, and written in C.
CREATE FUNCTION lockstep.is_fixed(function oid) RETURNS boolean LANGUAGE sql STABLE
  RETURN EXISTS (SELECT FROM pg_proc p JOIN pg_language l ON l.oid = prolang WHERE p.oid = function AND provolatile = 'i' AND lanname IN ('c', 'internal'));

-- The users' types that code names, and their operators that it names or that a keyword such as IN or LIKE stands for.
CREATE FUNCTION lockstep.implied_in(code text) RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(SELECT t.oid FROM lockstep.names_in(code, '', '') JOIN pg_type t ON typname = name JOIN pg_namespace n ON n.oid = typnamespace
                WHERE t.oid >= 16384 AND coalesce(nspname = schema, true)
               UNION ALL
               SELECT oid FROM pg_operator WHERE oid >= 16384 AND (strpos(code, oprname) > 0 OR oprname ~ '^(=|<>|[<>]=?|!?~~?\*?)$')
                  AND NOT lockstep.is_fixed(oprcode));
END $$;

-- What a function, an aggregate, an operator, a cast or a type runs itself, as SQL, and the objects that it leads to unnamed.
CREATE FUNCTION lockstep.parts(object oid, OUT source text, OUT others oid[]) LANGUAGE plpgsql STABLE AS $$
BEGIN
  SELECT concat_ws(' ', CASE WHEN lanname IN ('sql', 'plpgsql') THEN prosrc END, pg_get_function_sqlbody(p.oid), pg_get_expr(proargdefaults, 0),
                   (SELECT format('%s() %s() %s()', aggtransfn, aggfinalfn, aggmtransfn) FROM pg_aggregate WHERE aggfnoid = p.oid)),
         CASE WHEN lanname NOT IN ('c', 'internal') THEN coalesce(proallargtypes, proargtypes::oid[]) END || prorettype
    INTO source, others FROM pg_proc p JOIN pg_language l ON l.oid = prolang WHERE p.oid = object;
  IF NOT FOUND THEN
    SELECT format('%s()', oprcode), ARRAY[oprleft, oprright, oprcom, oprnegate] INTO source, others FROM pg_operator WHERE oid = object;
  END IF;
  IF NOT FOUND THEN
    SELECT format('%s()', castfunc::regproc), '{}' INTO source, others FROM pg_cast WHERE oid = object;
  END IF;
  IF NOT FOUND THEN
    SELECT (SELECT string_agg(pg_get_expr(conbin, 0), ' ') FROM pg_constraint WHERE contypid = t.oid),
           ARRAY[typbasetype, typelem] || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid)
           || ARRAY(SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid))
           || ARRAY(SELECT oid FROM pg_cast WHERE t.oid IN (castsource, casttarget) AND castfunc <> 0 AND NOT lockstep.is_fixed(castfunc))
      INTO source, others FROM pg_type t WHERE t.oid = object;
  END IF;
END $$;

-- The users' own among these objects, and all that those can run, directly or through others. Each comes
-- with its code, if that can be read, and with the schemas in which it looks for names.
CREATE FUNCTION lockstep.reach(objects oid[], outer_path name[], OUT object oid, OUT code text, OUT path name[])
RETURNS SETOF record LANGUAGE plpgsql STABLE AS $$
DECLARE
  at int := 0;
  unnamed oid[];
BEGIN
  WHILE at < cardinality(objects) LOOP
    at := at + 1;
    object := objects[at];
    CONTINUE WHEN object < 16384;
    SELECT lockstep.code(source), others INTO code, unnamed FROM lockstep.parts(object);
    path := coalesce((SELECT lockstep.schemas(option_value, pg_get_userbyid(proowner)) FROM pg_proc, pg_options_to_table(proconfig)
                       WHERE oid = object AND option_name = 'search_path'), outer_path);
    objects := objects || ARRAY(SELECT DISTINCT next FROM unnest(unnamed || CASE WHEN code <> '' THEN lockstep.called_in(code, path) || lockstep.implied_in(code) END) next
                                 WHERE next >= 16384 AND next <> ALL (objects));
    RETURN NEXT;
  END LOOP;
END $$;

-- The application's own settings that a statement reads, itself or in functions that it calls.
CREATE FUNCTION lockstep.settings_read_by(source text) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
  source := concat_ws(' ', source, (SELECT string_agg(part.source, ' ')
                              FROM lockstep.reach(lockstep.called_in(lockstep.code(source), NULL), NULL), lockstep.parts(object) part));
  RETURN ARRAY(SELECT m[1] FROM regexp_matches(source, $r$current_setting\s*\(\s*'+(\w+\.[\w.]+)'$r$, 'gi') m
                WHERE NOT EXISTS (SELECT FROM pg_settings WHERE name = lower(m[1])));
END $$;
