-- One line for each thing in a database but its rows:
-- (what, how it is defined, the statement that removes it, one that makes it so on another node).
--
-- It needs nothing installed. The same schema gives the same lines on any major version, unless $1
-- asks for deparsed queries too. Roles, and the databases in $2, have their lines in "postgres".

WITH relations AS (
  SELECT c.tableoid, c.* FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
  WHERE c.oid >= 16384 AND relpersistence <> 't' AND nspname NOT IN ('lockstep', 'pg_toast')
), owned (class, object, owner, acl, kind) AS (
  SELECT tableoid, oid, relowner, relacl, CASE relkind WHEN 'S' THEN 's' ELSE 'r' END FROM relations WHERE relkind NOT IN ('i', 'I', 'c')
  UNION ALL SELECT tableoid, oid, nspowner, nspacl, 'n' FROM pg_namespace WHERE nspname !~ '^(pg_|information_schema$|lockstep$)'
  UNION ALL SELECT tableoid, oid, proowner, proacl, 'f' FROM pg_proc WHERE oid >= 16384
  UNION ALL SELECT tableoid, oid, typowner, typacl, 'T' FROM pg_type WHERE oid >= 16384 AND (typtype IN ('d', 'e', 'r') OR typrelid IN (SELECT oid FROM relations WHERE relkind = 'c'))
  UNION ALL SELECT 'pg_largeobject'::regclass, oid, lomowner, lomacl, 'L' FROM pg_largeobject_metadata
), others (class, object, owner, detail) AS (
  SELECT * FROM (
    SELECT tableoid, oid, extowner, '' FROM pg_extension UNION ALL SELECT tableoid, oid, collowner, '' FROM pg_collation
    UNION ALL SELECT tableoid, oid, conowner, '' FROM pg_conversion UNION ALL SELECT tableoid, oid, oprowner, '' FROM pg_operator
    UNION ALL SELECT tableoid, oid, opcowner, '' FROM pg_opclass UNION ALL SELECT tableoid, oid, NULL, '' FROM pg_cast
    UNION ALL SELECT tableoid, oid, stxowner, '' FROM pg_statistic_ext
    UNION ALL SELECT tableoid, oid, cfgowner, (SELECT string_agg(concat(maptokentype, mapdict::regdictionary), ' ' ORDER BY maptokentype, mapseqno)
      FROM pg_ts_config_map WHERE mapcfg = c.oid) FROM pg_ts_config c
    UNION ALL SELECT tableoid, oid, dictowner, dictinitoption FROM pg_ts_dict
    UNION ALL SELECT tableoid, oid, srvowner, (SELECT string_agg(option, ' ' ORDER BY option) FROM unnest(srvoptions) option) FROM pg_foreign_server
    UNION ALL SELECT tableoid, oid, NULL, (SELECT md5(string_agg(option, ' ' ORDER BY option)) FROM unnest(umoptions) option) FROM pg_user_mapping
    UNION ALL SELECT tableoid, oid, pubowner, '' FROM pg_publication WHERE pubname <> 'lockstep') every WHERE oid >= 16384
), details (class, object, part, detail) AS (
  SELECT class, object, 0, '' FROM owned
  UNION ALL SELECT class, object, 0, coalesce(detail, '') FROM others
  UNION ALL SELECT tableoid, oid, 1, concat_ws(' ', relkind, relpersistence, relrowsecurity, relforcerowsecurity, pg_get_partkeydef(oid),
    pg_get_expr(relpartbound, oid), (SELECT CASE WHEN indisvalid OR relkind = 'I' THEN concat(pg_get_indexdef(oid, 0, true), indisreplident) ELSE 'invalid' END FROM pg_index WHERE indexrelid = oid),
    CASE WHEN relkind IN ('v', 'm') AND $1 THEN pg_get_viewdef(oid, true) END,
    (SELECT string_agg(option, ' ' ORDER BY option) FROM unnest(reloptions) option WHERE relkind = 'v'),
    (SELECT string_agg(inhparent::regclass::text, ' ' ORDER BY inhseqno) FROM pg_inherits WHERE inhrelid = r.oid AND relkind <> 'i'),
    (SELECT string_agg(concat_ws(' ', attname, format_type(atttypid, atttypmod), attnotnull, CASE WHEN NOT relispartition THEN nullif(attidentity, '') END, attgenerated,
      attcollation::regcollation, pg_get_expr(adbin, adrelid, true), (SELECT string_agg(item::text, ' ' ORDER BY item::text) FROM unnest(attacl) item)), ', ' ORDER BY attnum)
     FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
     WHERE attrelid = r.oid AND attnum > 0 AND NOT attisdropped AND relkind NOT IN ('i', 'I'))) FROM relations r
  UNION ALL SELECT 'pg_class'::regclass, seqrelid, 2, concat_ws(' ', seqstart, seqincrement, seqmin, seqmax, seqcycle,
      (SELECT refobjid::regclass FROM pg_depend WHERE (classid, objid, refclassid) = (r.tableoid, r.oid, r.tableoid) LIMIT 1))
    FROM pg_sequence JOIN relations r ON r.oid = seqrelid
  UNION ALL SELECT tableoid, oid, 0, pg_get_constraintdef(oid, true) FROM pg_constraint
    WHERE oid >= 16384 AND (conrelid = 0 OR conrelid IN (SELECT oid FROM relations)) AND contype <> 'n' AND conparentid = 0
  UNION ALL SELECT tableoid, oid, 0, concat(tgenabled, pg_get_triggerdef(oid, true)) FROM pg_trigger WHERE NOT tgisinternal AND tgrelid IN (SELECT oid FROM relations)
  UNION ALL SELECT tableoid, oid, 0, concat(polcmd, polpermissive, polroles::regrole[], pg_get_expr(polqual, polrelid, true), pg_get_expr(polwithcheck, polrelid, true)) FROM pg_policy
  UNION ALL SELECT tableoid, oid, 0, concat(ev_enabled, CASE WHEN $1 THEN pg_get_ruledef(oid, true) END) FROM pg_rewrite WHERE oid >= 16384 AND ev_type <> '1'
  UNION ALL SELECT tableoid, oid, 1, md5(concat(prosrc, prosecdef, provolatile, proisstrict, proconfig, pg_get_function_arguments(oid), pg_get_function_result(oid))) FROM pg_proc WHERE oid >= 16384
  UNION ALL SELECT tableoid, oid, 2, pg_get_function_sqlbody(oid) FROM pg_proc WHERE oid >= 16384 AND prosqlbody IS NOT NULL AND $1
  UNION ALL SELECT tableoid, oid, 1, concat(format_type(typbasetype, typtypmod), typnotnull, pg_get_expr(typdefaultbin, 0, true)) FROM pg_type WHERE oid >= 16384 AND typtype = 'd'
  UNION ALL SELECT 'pg_type'::regclass, enumtypid, 1, string_agg(enumlabel, ' ' ORDER BY enumsortorder) FROM pg_enum GROUP BY enumtypid
  UNION ALL SELECT tableoid, oid, 0, concat(evtevent, evtenabled, evttags) FROM pg_event_trigger WHERE evtname !~ '^.lockstep_'
  UNION ALL SELECT 'pg_largeobject'::regclass, loid, 1, md5(string_agg(pageno || md5(data), '' ORDER BY pageno)) FROM pg_largeobject GROUP BY loid
), objects AS (
  SELECT class, object, type, identity, concat_ws(' ', type, identity) what, detail
  FROM (SELECT class, object, string_agg(detail, ' ' ORDER BY part, detail) detail FROM details GROUP BY 1, 2) whole, pg_identify_object(class, object, 0)
  WHERE coalesce(schema, '') !~ '^(lockstep$|pg_temp)' AND identity !~ '\m(lockstep|pg_temp(_\d+)?)\.'
    AND (class, object) NOT IN (SELECT classid, objid FROM pg_depend WHERE deptype = 'e')
)
-- A dump and its restore can move casts to text, so those are left out.
SELECT what, btrim(regexp_replace(detail, '::(character varying|text|bpchar)(\[\])?', '', 'g')),
  CASE WHEN type = 'large object' THEN format('SELECT lo_unlink(%s)', object)
    WHEN type = 'user mapping' THEN 'DROP USER MAPPING FOR ' || replace(identity, ' on server ', ' SERVER ')
    -- A partition's index goes only with its parent.
    WHEN type = 'index' THEN (SELECT coalesce(
        (SELECT format('ALTER TABLE %s DROP CONSTRAINT %I CASCADE', conrelid::regclass, conname) FROM pg_constraint WHERE conindid = root AND root <> object AND contype <> 'f'),
        format('DROP INDEX %s CASCADE', root)) FROM coalesce(pg_partition_root(object), object::regclass) root)
    WHEN k.oid IS NOT NULL THEN format('ALTER %s DROP CONSTRAINT %I CASCADE', CASE conrelid WHEN 0 THEN 'DOMAIN ' || contypid::regtype ELSE 'TABLE ' || conrelid::regclass END, conname)
    ELSE format('DROP %s %s CASCADE', CASE type WHEN 'composite type' THEN 'type' WHEN 'statistics object' THEN 'statistics' ELSE type END, identity) END,
  CASE WHEN contype = 'c' AND conrelid <> 0 THEN format('SELECT lockstep.add_constraint(%L, %L, %L)', conrelid::regclass, conname, detail)
    WHEN contype = 'c' THEN format('SELECT lockstep.as_type_owner(%L, %L)', contypid::regtype, format('ALTER DOMAIN %s ADD CONSTRAINT %I %s', contypid::regtype, conname, detail)) END
FROM objects LEFT JOIN pg_constraint k ON (k.tableoid, k.oid) = (class, object)
UNION ALL
SELECT 'the privileges on ' || what, concat_ws(' ', owner::regrole, (
    SELECT string_agg(concat(grantee::regrole, privilege_type, is_grantable), ' ' ORDER BY grantee::regrole::text, privilege_type, is_grantable)
    FROM aclexplode(nullif(coalesce(acl, acldefault(kind::"char", owner)), '{}')) WHERE privilege_type <> 'MAINTAIN')),
  NULL, format('SELECT lockstep.put_privileges(%L, %L, %L, %L, %L, %L)', objects.type, identity, object_names, object_args, owner::regrole, acl)
FROM owned JOIN objects USING (class, object), pg_identify_object_as_address(class, object, 0)
UNION ALL
SELECT 'the owner of ' || what, owner::regrole::text, NULL, format('SELECT lockstep.put_owner(%L, %L, %L, %L)', objects.type, object_names, object_args, owner::regrole)
FROM others JOIN objects USING (class, object), pg_identify_object_as_address(class, object, 0) WHERE owner IS NOT NULL
UNION ALL
SELECT concat_ws(' ', 'the comment on', what, (SELECT attname FROM pg_attribute WHERE (attrelid, attnum) = (object, objsubid) AND objsubid > 0)), md5(description),
  format('DELETE FROM pg_description WHERE (classoid, objoid, objsubid) = (%s, %s, %s)', class, object, objsubid), NULL
FROM pg_description JOIN objects ON (class, object) = (classoid, objoid) WHERE object >= 16384 AND type <> 'large object' AND what <> 'schema public'
UNION ALL
SELECT 'the ' || identity, (SELECT string_agg(item::text, ' ' ORDER BY item::text) FROM unnest(defaclacl) item),
  format('WITH a AS (DELETE FROM pg_depend WHERE (classid, objid) = (%1$s, %2$s)), b AS (DELETE FROM pg_shdepend WHERE (classid, objid, dbid) = (%1$s, %2$s, %3$s))
      DELETE FROM pg_default_acl WHERE oid = %2$s', d.tableoid, d.oid, (SELECT oid FROM pg_database WHERE datname = current_database())), NULL
FROM pg_default_acl d, concat('default privileges ', (pg_identify_object(d.tableoid, d.oid, 0)).identity) identity
UNION ALL
SELECT 'the value of sequence ' || oid::regclass, pg_sequence_last_value(oid)::text, NULL, NULL FROM relations WHERE relkind = 'S' AND $3
UNION ALL
SELECT 'the password of role ' || quote_ident(rolname), md5(rolpassword), NULL, NULL FROM pg_authid WHERE current_database() = 'postgres' AND NOT $3 AND rolname !~ '^pg_'
UNION ALL
SELECT 'role ' || quote_ident(rolname), concat_ws(' ', rolsuper, rolinherit, rolcreaterole, rolcreatedb, rolcanlogin, rolreplication, rolbypassrls,
    rolconnlimit, rolvaliduntil, (SELECT string_agg(DISTINCT concat(roleid::regrole, admin_option), ' ') FROM pg_auth_members WHERE member = r.oid),
    (SELECT setconfig FROM pg_db_role_setting WHERE setrole = r.oid AND setdatabase = 0)), NULL, NULL
FROM pg_authid r WHERE rolname !~ '^pg_' AND current_database() = 'postgres'
UNION ALL
SELECT 'database ' || quote_ident(datname), concat_ws(' ', datdba::regrole, encoding, datcollate, datctype, datconnlimit, datacl,
    (SELECT string_agg(concat(setrole::regrole, setconfig), ' ' ORDER BY setrole::regrole::text) FROM pg_db_role_setting WHERE setdatabase = d.oid)), NULL, NULL
FROM pg_database d WHERE datname = ANY ($2::name[]) AND current_database() = 'postgres'
