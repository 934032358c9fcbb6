-- What using each name can lead to: (use, name, trait, sequence, text that then runs).
-- A relation in the text counts as written if the text says "update", and as inserted into if "insert".

WITH relations AS (
  -- Names in generated text are always quoted, so that none reads as a keyword.
    SELECT oid, relname, '"' || replace(relname, '"', '""') || '"' quoted, relkind, relpersistence FROM pg_class WHERE oid >= 16384 AND relpersistence <> 't' AND relnamespace <> 'lockstep'::regnamespace
), functions AS (
  SELECT p.oid, proname, prosrc, prosqlbody, provolatile, proargdefaults, prokind, lanname
    FROM pg_proc p JOIN pg_language l ON l.oid = prolang WHERE p.oid >= 16384 AND pronamespace <> 'lockstep'::regnamespace
), calls (class, object, names) AS (
  SELECT classid, objid, string_agg('"' || replace(proname, '"', '""') || '"', ' ')
    FROM pg_depend JOIN functions f ON f.oid = refobjid WHERE refclassid = 'pg_proc'::regclass GROUP BY 1, 2
), impure AS (
    -- Built-in functions that do more than read, or whose answer depends on the node.
    SELECT oid, proname FROM pg_proc WHERE oid < 16384 AND (
        provolatile = 'v' AND proname !~ '^(random(_normal)?|clock_timestamp|timeofday|gen_random_uuid|uuidv[47]|array_s(ample|huffle))$'
        OR proname ~ ('^(pg_|has_.*_privilege$|inet_(client|server)_|txid_|to_reg|acl|makeaclitem$|mxid_age$|version$|(icu_)?unicode_version$'
            || '|format_type$|oidvectortypes$|row_security_active$|(obj|col|shobj)_description$|(table|schema|database)_to_xml)'))
), stored_code (class, object, relation, tree, use, verb) AS (
    SELECT pg_rewrite.tableoid, oid, ev_class, concat(ev_qual, ev_action), use, verb FROM pg_rewrite
    JOIN (VALUES (true, 'mention', ''), (true, 'write', 'update'), (true, 'insert', 'insert'), (false, 'write', 'insert')) uses (view, use, verb)
        ON view = (ev_type = '1') WHERE oid >= 16384
    UNION ALL SELECT tableoid, oid, polrelid, concat(polqual, polwithcheck), 'mention', '' FROM pg_policy
)
SELECT 'draw', relname, '', oid, '' FROM relations WHERE relkind = 'S'
UNION ALL
SELECT 'insert', relname, '', 0, pg_get_expr(adbin, 0) FROM pg_attrdef JOIN relations r ON r.oid = adrelid
  JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum) WHERE attgenerated = '' AND adbin::text ~ 'FUNCEXPR'
UNION ALL
-- From version 17 on, a partition draws from its parent's identity.
SELECT 'insert', relname, '', objid, '' FROM (
  WITH RECURSIVE drawing (relation, objid) AS (
    SELECT refobjid, objid FROM pg_depend JOIN pg_sequence ON seqrelid = objid WHERE classid = 'pg_class'::regclass AND deptype = 'i'
    UNION SELECT inhrelid, objid FROM drawing JOIN pg_inherits ON inhparent = relation)
  TABLE drawing) drawing JOIN relations r ON r.oid = relation
UNION ALL
SELECT 'insert', relname, '', 0, typdefault FROM pg_type t JOIN pg_attribute ON atttypid = t.oid JOIN relations r ON r.oid = attrelid
 WHERE typdefault IS NOT NULL
UNION ALL
SELECT 'write', relname, CASE WHEN tgdeferrable THEN 'deferred' ELSE '' END, 0, names
  FROM pg_trigger t JOIN relations r ON r.oid = tgrelid JOIN calls ON (class, object) = (t.tableoid, t.oid)
UNION ALL
SELECT 'write', relname, '', 0, names FROM pg_constraint k JOIN relations r ON r.oid = conrelid JOIN calls ON (class, object) = (k.tableoid, k.oid)
UNION ALL
SELECT 'write', relname, '', 0, names FROM pg_index JOIN relations r ON r.oid = indrelid JOIN calls ON (class, object) = ('pg_class'::regclass, indexrelid)
UNION ALL
SELECT 'write', relname, '', 0, names FROM pg_attrdef d JOIN relations r ON r.oid = adrelid JOIN calls ON (class, object) = (d.tableoid, d.oid)
  JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum) WHERE attgenerated <> ''
UNION ALL
SELECT 'write', parent.relname, '', 0, format(CASE WHEN 'd' IN (confdeltype, confupdtype) THEN 'insert %s' ELSE 'update %s' END, child.quoted)
  FROM pg_constraint JOIN relations parent ON parent.oid = confrelid JOIN relations child ON child.oid = conrelid
 WHERE confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd')
UNION ALL
SELECT use, parent.relname, '', 0, format(form, child.quoted)
  FROM pg_inherits JOIN relations parent ON parent.oid = inhparent JOIN relations child ON child.oid = inhrelid,
       (VALUES ('write', 'update %s'), ('insert', 'insert %s'), ('mention', '%s')) uses (use, form)
UNION ALL
-- Deparsing a view, a rule or a policy would wait for locks, so these go by their dependencies.
SELECT use, relname, CASE WHEN tree ~ ':funcid (1574|1576|1765|2078|715|957|964|3457|3460|2880|2882) ' THEN 'unknown'
                          WHEN tree ~ ':hasForUpdate true' THEN 'writes' ELSE '' END, 0,
       concat_ws(' ', verb, (SELECT names FROM calls WHERE (calls.class, calls.object) = (code.class, code.object)),
                 (SELECT string_agg(DISTINCT c.quoted, ' ') FROM pg_depend JOIN relations c ON c.oid = refobjid
                   WHERE (classid, objid) = (code.class, code.object) AND refclassid = 'pg_class'::regclass AND c.oid <> code.relation))
  FROM stored_code code JOIN relations r ON r.oid = code.relation WHERE relkind <> 'm'
UNION ALL
-- System columns, samples, catalogs, the types that show OIDs, and impure functions.
SELECT 'mention', relname, 'local', 0, '' FROM stored_code JOIN relations r ON r.oid = relation
WHERE use = 'mention' AND (tree ~ ':varattno -|\{TABLESAMPLECLAUSE |:(const|result|funcresult)type (24|220[2-6]|4089|4096|4191) ' OR EXISTS (
    SELECT FROM regexp_matches(tree, ':(rel|func)id (\d+)', 'g') m
    WHERE CASE m[1] WHEN 'rel' THEN m[2]::oid BETWEEN 1 AND 16383 ELSE m[2]::oid IN (SELECT oid FROM impure) END))
UNION ALL
SELECT 'mention', relname, 'local', 0, '' FROM relations WHERE relkind IN ('m', 'f', 'S') OR relkind = 'r' AND relpersistence = 'u'
UNION ALL
-- Columns that hold OIDs, and those of xml and tsquery, which can hold more than they print.
SELECT 'mention', relname, 'local', 0, '' FROM pg_attribute JOIN relations r ON r.oid = attrelid
WHERE attrelid >= 16384 AND atttypid IN (24, 2202, 2203, 2204, 2205, 2206, 4089, 4096, 4191, 1008, 2207, 2208, 2209, 2210, 2211, 4090, 4097, 4192, 142, 143, 3615, 3645)
UNION ALL
SELECT 'mention', relname, 'clock', 0, '' FROM stored_code JOIN relations r ON r.oid = relation
WHERE use = 'mention' AND tree ~ ':funcid (1299|2647|1386|2059) |\{SQLVALUEFUNCTION :op [0-8] '
UNION ALL
SELECT 'call', proname, 'impure', 0, '' FROM impure WHERE proname !~ '^pg_'
UNION ALL
SELECT 'write', relname, 'rows', 0, '' FROM pg_rewrite JOIN relations r ON r.oid = ev_class WHERE ev_type <> '1'
UNION ALL
SELECT 'write', relname, 'external', 0, '' FROM relations WHERE relkind = 'f'
UNION ALL
SELECT 'mention', proname, CASE
         WHEN lanname IN ('sql', 'plpgsql') OR prokind = 'a' THEN ''
         WHEN lanname IN ('c', 'internal') AND (provolatile <> 'v' OR proname ~ '^(uuid_generate_v|gen_random_|gen_salt$|pgp_|moddatetime$)') THEN ''
         WHEN prokind = 'p' THEN 'procedure' ELSE 'unknown' END, 0,
       concat_ws(E'\n;', CASE WHEN lanname IN ('sql', 'plpgsql') THEN prosrc END, pg_get_expr(proargdefaults, 0),
                 (SELECT names FROM calls WHERE (class, object) = ('pg_proc'::regclass, f.oid)),
                 CASE WHEN prosqlbody IS NOT NULL THEN pg_get_function_sqlbody(f.oid) END)
  FROM functions f
UNION ALL
-- Operators, casts and domains run functions that no statement names.
SELECT 'mention', '', '', 0, names FROM calls
 WHERE class IN ('pg_operator'::regclass, 'pg_cast'::regclass)
    OR class = 'pg_constraint'::regclass AND object IN (SELECT oid FROM pg_constraint WHERE contypid <> 0)
UNION ALL
SELECT DISTINCT 'mention', proname, CASE
         WHEN proname ~ '^(query_to_xml|cursor_to_xml|ts_stat$|ts_rewrite$)' THEN 'unknown'
         WHEN proname ~ '^(setval$|lo_(creat|from_bytea|import|put|truncate|unlink)|lowrite$)' THEN 'opaque'
         WHEN proname ~ '^(txid_current|pg_current_xact_id|pg_logical_emit_message)$' THEN 'writes'
         WHEN proname ~ '^pg_(try_)?advisory_lock' OR proname = 'setseed' THEN 'state'
         WHEN proname = 'pg_import_system_collations' THEN 'catalog'
         ELSE 'external' END, 0::oid, ''
  FROM pg_proc WHERE oid < 16384 AND proname ~ ('^(query_to_xml|cursor_to_xml|ts_stat$|ts_rewrite$|setval$|setseed$|lowrite$|txid_current$'
    || '|lo_(creat|from_bytea|import|export|put|truncate|unlink)|pg_(current_xact_id$|logical_|import_|(try_)?advisory_lock|terminate_|cancel_'
    || '|reload_|rotate_|promote|backup_|switch_wal|create_|copy_|drop_|replication_|stat_reset))')
UNION ALL
SELECT 'mention', unnest('{pg_type, regtype, to_regtype}'::name[]), 'types', 0, ''
UNION ALL
SELECT 'target', relname, CASE WHEN relname = 'pg_settings' THEN 'state'
         WHEN relname IN ('pg_authid', 'pg_database', 'pg_db_role_setting', 'pg_largeobject') THEN 'opaque' ELSE 'catalog' END, 0, ''
  FROM pg_class WHERE relnamespace = 'pg_catalog'::regnamespace AND (relkind = 'r' OR relname = 'pg_settings')
   AND relname NOT IN ('pg_statistic', 'pg_statistic_ext_data')
