-- One line for each thing in a database but its rows: (what, how it is defined).
-- The same schema gives the same lines on any major version, unless $1 asks for deparsed queries too.

WITH relations AS (
  SELECT c.tableoid, c.* FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
   WHERE c.oid >= 16384 AND relpersistence <> 't' AND nspname NOT IN ('lockstep', 'pg_toast')
), owned (class, object, owner, acl) AS (
  SELECT tableoid, oid, relowner, relacl FROM relations WHERE relkind NOT IN ('i', 'I')
  UNION ALL SELECT tableoid, oid, nspowner, nspacl FROM pg_namespace WHERE nspname !~ '^(pg_|information_schema$|lockstep$)'
  UNION ALL SELECT tableoid, oid, proowner, proacl FROM pg_proc WHERE oid >= 16384
  UNION ALL SELECT tableoid, oid, typowner, typacl FROM pg_type WHERE oid >= 16384 AND typtype IN ('d', 'e', 'r')
  UNION ALL SELECT 'pg_largeobject'::regclass, oid, lomowner, lomacl FROM pg_largeobject_metadata
), details (class, object, part, detail) AS (
  SELECT class, object, 0, concat_ws(' ', owner::regrole, (
           SELECT string_agg(concat(grantee::regrole, privilege_type, is_grantable), ' ' ORDER BY grantee::regrole::text, privilege_type)
             FROM aclexplode(nullif(acl, '{}')) WHERE privilege_type <> 'MAINTAIN')) FROM owned
  UNION ALL SELECT tableoid, oid, 0, concat_ws(' ', relkind, relpersistence, relrowsecurity, relforcerowsecurity, pg_get_partkeydef(oid),
           pg_get_expr(relpartbound, oid), CASE WHEN relkind IN ('i', 'I') THEN pg_get_indexdef(oid) END,
           CASE WHEN relkind IN ('v', 'm') AND $1 THEN pg_get_viewdef(oid) END,
           (SELECT string_agg(inhparent::regclass::text, ' ' ORDER BY inhseqno) FROM pg_inherits WHERE inhrelid = r.oid),
           (SELECT string_agg(concat_ws(' ', attname, format_type(atttypid, atttypmod), attnotnull, attidentity, attgenerated,
                                        attcollation::regcollation, pg_get_expr(adbin, adrelid)), ', ' ORDER BY attnum)
              FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
             WHERE attrelid = r.oid AND attnum > 0 AND NOT attisdropped)) FROM relations r
  UNION ALL SELECT 'pg_class'::regclass, seqrelid, 1, concat_ws(' ', seqstart, seqincrement, seqmin, seqmax, seqcycle, pg_sequence_last_value(seqrelid))
    FROM pg_sequence JOIN relations r ON r.oid = seqrelid
  UNION ALL SELECT tableoid, oid, 0, pg_get_constraintdef(oid) FROM pg_constraint WHERE oid >= 16384 AND contype <> 'n' AND conparentid = 0
  UNION ALL SELECT tableoid, oid, 0, concat(tgenabled, pg_get_triggerdef(oid)) FROM pg_trigger WHERE NOT tgisinternal
  UNION ALL SELECT tableoid, oid, 0, concat(polcmd, polpermissive, polroles::regrole[], pg_get_expr(polqual, polrelid), pg_get_expr(polwithcheck, polrelid)) FROM pg_policy
  UNION ALL SELECT tableoid, oid, 0, CASE WHEN $1 THEN pg_get_ruledef(oid) END FROM pg_rewrite WHERE oid >= 16384 AND ev_type <> '1'
  UNION ALL SELECT tableoid, oid, 1, md5(concat(prosrc, prosecdef, provolatile, proconfig, pg_get_function_result(oid))) FROM pg_proc WHERE oid >= 16384
  UNION ALL SELECT 'pg_type'::regclass, enumtypid, 1, string_agg(enumlabel, ' ' ORDER BY enumsortorder) FROM pg_enum GROUP BY enumtypid
  UNION ALL SELECT tableoid, oid, 0, '' FROM pg_extension
  UNION ALL SELECT tableoid, oid, 0, concat(evtevent, evtenabled, evttags) FROM pg_event_trigger WHERE evtname !~ '^.lockstep_'
  UNION ALL SELECT 'pg_largeobject'::regclass, loid, 1, md5(string_agg(pageno || md5(data), '' ORDER BY pageno)) FROM pg_largeobject GROUP BY loid
)
SELECT concat_ws(' ', type, identity), string_agg(detail, ' ' ORDER BY part, detail)
  FROM details, pg_identify_object(class, object, 0)
 WHERE coalesce(schema, '') !~ '^(lockstep$|pg_temp)' AND identity !~ '\m(lockstep|pg_temp(_\d+)?)\.'
   AND ($1 OR NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (class, object, 'e')))
 GROUP BY 1
UNION ALL
SELECT 'role ' || quote_ident(rolname), concat_ws(' ', rolsuper, rolinherit, rolcreaterole, rolcreatedb, rolcanlogin, rolreplication, rolbypassrls,
         rolconnlimit, rolvaliduntil, (SELECT string_agg(DISTINCT concat(roleid::regrole, admin_option), ' ') FROM pg_auth_members WHERE member = r.oid),
         (SELECT setconfig FROM pg_db_role_setting WHERE setrole = r.oid AND setdatabase = 0))
  FROM pg_authid r WHERE rolname !~ '^pg_' AND current_database() = 'postgres'
UNION ALL
SELECT 'database ' || quote_ident(datname), concat_ws(' ', datdba::regrole, encoding, datcollate, datctype, datconnlimit, datacl,
         (SELECT string_agg(concat(setrole::regrole, setconfig), ' ' ORDER BY setrole::regrole::text) FROM pg_db_role_setting WHERE setdatabase = d.oid))
  FROM pg_database d WHERE datallowconn AND current_database() = 'postgres'
