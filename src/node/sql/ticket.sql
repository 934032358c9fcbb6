-- What runs just before a commit, and the values that it adds to the stream.

-- Whether this transaction wrote a row that it can see or, given a horizon, any since then did.
CREATE FUNCTION lockstep.written(writer xid, horizon xid8) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
  base bigint := coalesce(horizon, pg_current_xact_id())::text;
  ahead bigint := (writer::text::bigint - base) & 4294967295;
BEGIN
  IF ahead = 0 OR ahead > 2147483647 OR horizon IS NOT NULL THEN
    RETURN ahead <= 2147483647;
  END IF;
  BEGIN
    RETURN pg_xact_status((base + ahead)::text::xid8) = 'in progress';
  EXCEPTION WHEN invalid_parameter_value THEN
    RETURN false;  -- A frozen row, whose id only looks like one of the future.
  END;
END $$;

-- A sequence that has not been called can be read only by name. The first call locks it, and the
-- advisory lock keeps its schema's name, so that nobody can put code of their own behind that name.
CREATE FUNCTION lockstep.sequence_state(sequence regclass, OUT value bigint, OUT called boolean) LANGUAGE plpgsql AS $$
BEGIN
  value := pg_sequence_last_value(sequence);
  called := value IS NOT NULL;
  IF NOT called THEN
    PERFORM pg_advisory_xact_lock_shared(1819239275, 1);
    EXECUTE format('SELECT last_value, is_called FROM %s', sequence) INTO value, called;
  END IF;
END $$;

-- Says false if the transaction may not write. The stamp is read before the values, so of two
-- readings the one with the later stamp covers both.
CREATE FUNCTION lockstep.record_sequences(sequences oid[]) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
  stamp pg_lsn := pg_current_wal_insert_lsn();
  sequence regclass;
  value bigint;
  called boolean;
BEGIN
  IF current_setting('transaction_read_only') = 'on' THEN
    RETURN false;
  END IF;
  FOREACH sequence IN ARRAY sequences LOOP
    CONTINUE WHEN pg_relation_filenode(sequence) IS NULL;
    value := pg_sequence_last_value(sequence);
    called := value IS NOT NULL;
    IF NOT called THEN
      SELECT * FROM lockstep.sequence_state(sequence) INTO value, called;
    END IF;
    INSERT INTO lockstep.readings VALUES (stamp, sequence, sequence, value, called, (pg_sequence_parameters(sequence)).increment > 0);
  END LOOP;
  RETURN true;
END $$;

-- Tickets wait behind this, so it gives up soon.
CREATE FUNCTION lockstep.forget_readings() RETURNS void LANGUAGE plpgsql SET lock_timeout = '20ms' AS $$
BEGIN
  TRUNCATE lockstep.readings;
END $$;

CREATE FUNCTION lockstep.record_large_objects(horizon xid8, with_pages boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  created bigint := pg_stat_get_xact_tuples_inserted('pg_largeobject_metadata'::regclass);
  pages bigint := pg_stat_get_xact_tuples_inserted('pg_largeobject'::regclass);
  counted boolean := horizon IS NULL AND current_setting('track_counts')::boolean;
  own oid[];
  changed tid[];
  step text;
BEGIN
  -- New objects are nearly always the newest. The counts say when that shortcut found everything.
  own := ARRAY(SELECT oid FROM (SELECT oid, xmin FROM pg_largeobject_metadata ORDER BY oid DESC LIMIT created + 64) newest
                WHERE counted AND lockstep.written(xmin, NULL));
  IF NOT counted OR cardinality(own) <> created OR pg_stat_get_xact_tuples_updated('pg_largeobject_metadata'::regclass) > 0 THEN
    own := ARRAY(SELECT oid FROM pg_largeobject_metadata EXCEPT SELECT oid FROM lockstep.large_objects);
  END IF;
  FOR step IN
    WITH new AS (INSERT INTO lockstep.large_objects SELECT unnest(own) ON CONFLICT DO NOTHING RETURNING oid)
    SELECT format('SELECT lockstep.create_large_object(%s, %L)', oid, pg_get_userbyid(lomowner))
      FROM new JOIN pg_largeobject_metadata USING (oid)
  LOOP
    PERFORM lockstep.note('script', to_json(step));
  END LOOP;

  IF NOT counted OR pg_stat_get_xact_tuples_deleted('pg_largeobject_metadata'::regclass) > 0 THEN
    FOR step IN
      DELETE FROM lockstep.large_objects known WHERE NOT EXISTS (SELECT FROM pg_largeobject_metadata WHERE oid = known.oid)
      RETURNING format('SELECT lo_unlink(oid) FROM pg_largeobject_metadata WHERE oid = %s', oid)
    LOOP
      PERFORM lockstep.note('script', to_json(step));
    END LOOP;
  END IF;
  IF NOT with_pages THEN
    RETURN;
  END IF;

  changed := ARRAY(SELECT ctid FROM pg_largeobject WHERE counted AND loid = ANY (own) AND lockstep.written(xmin, NULL));
  IF NOT counted OR cardinality(changed) <> pages OR pg_stat_get_xact_tuples_updated('pg_largeobject'::regclass) > 0 THEN
    -- Other transactions' pages must not change between this reading and this commit.
    IF horizon IS NOT NULL AND EXISTS (SELECT FROM pg_largeobject WHERE lockstep.written(xmin, horizon)) THEN
      LOCK pg_largeobject IN SHARE MODE;
    END IF;
    changed := ARRAY(SELECT ctid FROM pg_largeobject WHERE lockstep.written(xmin, horizon));
  END IF;
  FOR start IN 1 .. cardinality(changed) BY 256 LOOP
    FOR step IN
      SELECT format('SELECT lockstep.write_large_object(%s, %s, %L, %L)', loid,
                    (SELECT max(pageno) FROM pg_largeobject WHERE loid = page.loid), array_agg(pageno), array_agg(data))
        FROM pg_largeobject page WHERE ctid = ANY (changed[start : start + 255]) GROUP BY loid
    LOOP
      PERFORM lockstep.note('script', to_json(step));
    END LOOP;
  END LOOP;
END $$;

-- A composite value that was made before its type changed can be stored, but never read, and would
-- stop the stream. Tables that could have been given one are read once, unless that costs too much.
CREATE FUNCTION lockstep.check_readable(relations oid[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE relation regclass;
BEGIN
  FOR relation IN
    SELECT oid FROM pg_class WHERE oid = ANY (relations) AND relkind = 'r' AND relpersistence = 'p' AND lockstep.writes(oid) > 0
       AND (SELECT bool_or((SELECT typtype FROM pg_type WHERE oid = part) = 'c') FROM unnest(lockstep.type_parts(pg_class.oid)) part)
       AND (pg_stat_get_xact_tuples_updated('pg_attribute'::regclass) > 0 OR pg_relation_size(oid) <= 32768)
  LOOP
    BEGIN
      EXECUTE format('COPY %s TO %L', relation, '/dev/null');
    EXCEPTION WHEN data_exception THEN
      CALL lockstep.refuse(format('a row of %s that cannot be read: %s', relation, SQLERRM), 'Make the value anew after its type has changed.');
    END;
  END LOOP;
END $$;

-- A row whose text is over 1 GB would stop the stream too. However it is compressed, it takes a while
-- to write, and many chunks. Tables that got that many are searched, if they are not much larger themselves.
CREATE FUNCTION lockstep.check_lengths() RETURNS void LANGUAGE plpgsql SET constraint_exclusion = off AS $$
DECLARE
  t record;
  is_too_long boolean;
BEGIN
  FOR t IN
    SELECT oid::regclass name, (
             SELECT string_agg(format('%s * coalesce(octet_length(%I), 0)::bigint', CASE atttypid WHEN 'bytea'::regtype THEN 2 ELSE 1 END, attname), ' + ')
               FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = '' AND atttypid = ANY ('{bytea, text, varchar}'::regtype[])) length
      FROM pg_class c, pg_stat_get_xact_tuples_inserted(reltoastrelid) chunks
     WHERE oid = ANY (ARRAY(SELECT relation FROM pg_lock_status() WHERE pid = pg_backend_pid() AND mode = 'RowExclusiveLock'))
       AND relkind = 'r' AND relpersistence = 'p' AND CASE WHEN chunks > 900 THEN pg_relation_size(oid) < chunks * 8192 END
  LOOP
    -- Planning must run no code of the owner's. Only a fresh snapshot, under this lock, shows that it will not.
    BEGIN
      EXECUTE format('LOCK ONLY %s IN SHARE UPDATE EXCLUSIVE MODE NOWAIT', t.name);
    EXCEPTION WHEN lock_not_available THEN
      CONTINUE;
    END;
    CONTINUE WHEN current_setting('transaction_isolation') <> 'read committed' OR lockstep.plans_users_code(t.name);
    EXECUTE format('SELECT EXISTS (SELECT FROM ONLY %s WHERE %s >= 2 ^ 30 - 1024 AND lockstep.written(xmin, NULL))', t.name, coalesce(t.length, '0')) INTO is_too_long;
    IF is_too_long THEN
      CALL lockstep.refuse(format('a row of %s whose text is over 1 GB', t.name), 'That allows 500 MB of bytea. Use a large object.');
    END IF;
  END LOOP;
END $$;

-- Writes what this transaction did without a trace into the stream. Returns whether something is
-- left that only a sweep after the commit can record.
CREATE FUNCTION lockstep.record_transaction(may_defer boolean) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
  locked oid[] := ARRAY(SELECT relation FROM pg_lock_status() WHERE pid = pg_backend_pid() AND mode <> 'AccessShareLock' AND relation >= 16384);
  sequences oid[] := ARRAY(SELECT oid FROM pg_class WHERE oid = ANY (locked) AND relkind = 'S' AND relpersistence <> 't');
BEGIN
  IF current_setting('transaction_read_only')::boolean THEN
    RETURN sequences <> '{}' OR pg_current_xact_id_if_assigned() IS NOT NULL;
  END IF;
  IF pg_current_xact_id_if_assigned() IS NOT NULL THEN
    IF current_setting('event_triggers', true) = 'off' THEN
      CALL lockstep.refuse('what may be DDL while event_triggers is off', 'Disable your own with ALTER EVENT TRIGGER.');
    END IF;
    PERFORM lockstep.check_readable(locked), lockstep.record_untraced(true);
  END IF;
  PERFORM lockstep.record_sequences(sequences);
  -- A cursor WITH HOLD runs to its end during the commit, and so do deferred triggers.
  RETURN EXISTS (SELECT FROM pg_cursor() WHERE is_holdable AND creation_time >= transaction_timestamp())
    OR may_defer AND EXISTS (SELECT FROM pg_trigger WHERE tgrelid = ANY (locked) AND tgdeferrable AND NOT tgisinternal AND lockstep.writes(tgrelid) > 0);
END $$;

-- Marks a transaction that has written, so that the proxy knows its commit in the stream.
-- The scope is 'p' for plain work, 'o' for opaque, and 'd' if deferred triggers may be opaque too.
-- Returns twice the transaction id (0 without one), plus 1 if the commit needs a sweep.
CREATE FUNCTION lockstep.ticket(token text, scope "char", sequences oid[], refusal text[]) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  unsettled boolean := false;
  transaction xid8;
BEGIN
  IF scope <> 'p' THEN
    unsettled := lockstep.record_transaction(scope = 'd');
  ELSIF sequences IS NOT NULL THEN
    unsettled := NOT lockstep.record_sequences(sequences);
  END IF;
  transaction := pg_current_xact_id_if_assigned();
  IF transaction IS NULL THEN
    RETURN unsettled::int;
  ELSIF refusal IS NOT NULL THEN
    CALL lockstep.fail(refusal[1], refusal[2], refusal[3]);
  ELSIF clock_timestamp() > now() + interval '200 ms' THEN
    PERFORM lockstep.check_lengths();
  END IF;
  -- Only flushed log is streamed, so an asynchronous commit would keep its client waiting longer.
  IF current_setting('synchronous_commit') = 'off' THEN
    PERFORM set_config('synchronous_commit', 'local', true);
  END IF;
  token := pg_logical_emit_message(true, 'lockstep', token || repeat('+', unsettled::int));
  RETURN transaction::text::bigint * 2 + unsettled::int;
END $$;

-- Records what committed without a ticket, since the transaction id `horizon`.
CREATE FUNCTION lockstep.sweep(horizon xid8) RETURNS void LANGUAGE plpgsql SET lock_timeout = '500ms' AS $$
BEGIN
  PERFORM lockstep.record_states(ARRAY(SELECT kind FROM lockstep.kinds), false);
  PERFORM lockstep.record_large_objects(horizon, true);
  -- A sequence that another transaction is redefining is in that transaction's ticket.
  PERFORM lockstep.record_sequences(ARRAY(
    SELECT oid FROM pg_class WHERE relkind = 'S' AND relpersistence <> 't'
    EXCEPT SELECT relation FROM pg_lock_status() WHERE mode IN ('ShareRowExclusiveLock', 'AccessExclusiveLock')));
END $$;
