//! Finds the rows in which one table differs between two snapshots.
//!
//! Each node puts its rows into buckets by a hash of their keys, and sends one hash for each bucket.
//! For the buckets that differ, it then sends each row's key hash, hash and place, and the two lists
//! are merged in key order. That is two plain scans, whatever the key is, or if there is none.
//! A dense integer key is cut into ranges instead, and then its index takes the place of the second scan.
//!
//! Planning a query can run a table's owner's code, with the proxy's rights. Such a table, and any on
//! a node without Lockstep, is read with COPY and hashed here instead.

use std::time::Duration;

use anyhow::Context;
use bytes::{Buf, Bytes};
use futures_util::future::try_join;
use itertools::{EitherOrBoth, Itertools};
use roaring::RoaringTreemap;
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Result;
use super::ranges::Ranges;
use super::snapshot::Snapshot;
use super::table::{Table, UNCHANGED};
use crate::node::{Connection, Reply};
use crate::sql;
use crate::wire::backend::code;
use crate::wire::{copy_text, frontend};

/// With about this many rows in a bucket, the two lists of hashes together are shortest for light damage.
const ROWS_IN_BUCKET: f64 = 24.0;
const BUCKETS_MAX: u64 = 1 << 20;
/// A table that is hashed here is replaced whole once this many of its rows are unmatched at a time.
const UNMATCHED_MAX: usize = 2_000_000;
const BATCH_LENGTH_MAX: usize = 4 * 1024 * 1024;
/// A throttled scan sleeps at about one row in this many.
const ROWS_BETWEEN_SLEEPS: u32 = 4096;
/// A key hash, a row hash, a block and an offset.
const ENTRY_LENGTH: usize = 18;

/// One connection into a snapshot.
pub struct Side<'a> {
    snapshot: &'a Snapshot,
    connection: Connection,
    /// A COPY is under way.
    is_copying: bool,
    pub bytes_read: u64,
    /// The node has refused to read a table for what it holds.
    pub is_unreadable: bool,
}

/// Some of a table's rows on one side.
#[derive(Clone)]
pub enum Selection {
    All,
    /// By their blocks and offsets.
    Places(RoaringTreemap),
    /// So many rows with each of these hashes, under this salt.
    Hashes(FxHashMap<u64, u32>, u64),
    /// None, or none that have yet to be asked for.
    Nothing,
}

/// What it takes to make the target's rows the source's.
pub struct Delta {
    pub missing: Selection,
    pub surplus: Selection,
    /// How many rows are missing, how many are surplus, and how many of each share their keys.
    pub counts: (u64, u64, u64),
    /// About how many rows the table has.
    pub size: u64,
}

/// How a table can be read, once it is locked.
pub struct Access {
    pages: u64,
    may_plan: bool,
}

impl<'a> Side<'a> {
    /// With `is_urgent` it makes autovacuum give way.
    pub async fn open(snapshot: &'a Snapshot, is_urgent: bool) -> Result<Side<'a>> {
        let mut connection = snapshot.connect().await?;
        let timeout = if is_urgent { "50ms" } else { "1s" };
        connection
            .script(&format!("SET deadlock_timeout = '{timeout}'; SET enable_sort = off; SAVEPOINT idle"))
            .await?;
        Ok(Side { snapshot, connection, is_copying: false, bytes_read: 0, is_unreadable: false })
    }

    pub fn database(&self) -> &str {
        &self.snapshot.database
    }

    pub async fn unlock(&mut self) -> Result {
        Ok(self.connection.script("ROLLBACK TO idle").await.map(drop)?)
    }

    /// Locks a table in place of the last one. Gives `None` if DDL has changed it since the snapshot, or is about to.
    pub async fn lock(&mut self, table: &Table) -> Result<Option<Access>> {
        // The stronger lock keeps an index from being added after the check below.
        let modes = ["SHARE UPDATE EXCLUSIVE", "ACCESS SHARE"];
        for (mode, is_last) in
            modes.into_iter().zip([false, true]).skip(usize::from(table.is_superusers || !self.snapshot.is_installed))
        {
            match self.connection.script(&format!("ROLLBACK TO idle; LOCK ONLY {} IN {mode} MODE", table.name)).await {
                Err(error) if error.has_code(code::LOCK_NOT_AVAILABLE) || error.has_code(code::NO_SUCH_TABLE) => {
                    continue;
                }
                outcome => outcome?,
            };
            let oid = table.oid.to_string();
            let state = self.connection.row(UNCHANGED, &[&table.name, &oid, &table.file.to_string()]).await?;
            if !state.is_true(0) {
                break;
            }
            let may_plan = self.snapshot.is_installed
                && (table.is_superusers
                    || !is_last
                        && self
                            .snapshot
                            .present
                            .query("SELECT WHERE lockstep.plans_users_code($1)", &[&oid])
                            .await?
                            .is_empty());
            return Ok(Some(Access { pages: state.parse(1)?, may_plan }));
        }
        Ok(None)
    }

    fn start(&mut self, sql: &str) {
        frontend::query(&mut self.connection.socket.output, sql);
        self.is_copying = true;
    }

    /// The next line of the COPY that is under way.
    async fn line(&mut self) -> Result<Option<Bytes>> {
        while self.is_copying {
            match self.connection.reply().await.inspect_err(|error| self.is_unreadable = error.shows_damage())? {
                Reply::CopyData(line) => {
                    self.bytes_read += line.len() as u64 + 5;
                    return Ok(Some(line));
                }
                Reply::Ready => self.is_copying = false,
                _ => {}
            }
        }
        Ok(None)
    }

    /// The next value of a binary COPY of one column, which is empty for NULL.
    async fn value(&mut self) -> Result<Option<Bytes>> {
        let Some(mut row) = self.line().await? else { return Ok(None) };
        if row.starts_with(b"PGCOPY") {
            row.advance(19);
        }
        if row.len() < 6 {
            return self.line().await;
        }
        Ok(Some(row.split_off(6)))
    }

    /// Takes up to `count` rows out of a selection. It is empty when there are no more.
    pub async fn fetch(&mut self, table: &Table, selection: &mut Selection, count: usize) -> Result<Vec<Bytes>> {
        let (mut lines, mut length) = (Vec::new(), 0);
        while lines.len() < count && length < BATCH_LENGTH_MAX {
            match selection {
                _ if self.is_copying => {}
                Selection::Places(places) if !places.is_empty() => {
                    self.start(&table.copy_where(&take_places(places, count)))
                }
                Selection::Hashes(hashes, _) if !hashes.is_empty() => self.start(&table.copy_all()),
                Selection::All => {
                    self.start(&table.copy_all());
                    *selection = Selection::Nothing;
                }
                _ => break,
            }
            match (self.line().await?, &mut *selection) {
                (None, Selection::Hashes(..)) => *selection = Selection::Nothing,
                (Some(line), Selection::Hashes(hashes, salt)) => {
                    if let Some(left @ 1..) = hashes.get_mut(&xxh3_64_with_seed(&line, *salt)) {
                        (*left, length) = (*left - 1, length + line.len());
                        // A slice would keep all that was read with it.
                        lines.push(Bytes::copy_from_slice(&line));
                    }
                }
                (line, _) => lines.extend(line.inspect(|line| length += line.len())),
            }
        }
        Ok(lines)
    }

    /// The first rows of a selection.
    pub async fn sample(&mut self, table: &Table, mut selection: Selection, count: usize) -> Result<Vec<Bytes>> {
        let lines = self.fetch(table, &mut selection, count).await?;
        while self.line().await?.is_some() {}
        Ok(lines)
    }

    async fn count(&mut self, table: &Table, access: &Access) -> Result<u64> {
        if access.may_plan {
            return Ok(self
                .connection
                .row(&format!("SELECT count(*) FROM ONLY {}", table.name), &[])
                .await?
                .parse(0)?);
        }
        self.start(&table.copy_all());
        let mut count = 0;
        while self.line().await?.is_some() {
            count += 1;
        }
        Ok(count)
    }
}

/// A condition for the first places of a set, which it takes out.
pub fn take_places(places: &mut RoaringTreemap, count: usize) -> String {
    let taken: Vec<u64> = places.iter().take(count).collect();
    places.remove_range(..=taken.last().copied().unwrap_or(0));
    format!(
        "ctid = ANY ('{{{}}}'::tid[])",
        taken.iter().format_with(",", |place, f| f(&format_args!("\"({},{})\"", place >> 11, place & 2047)))
    )
}

/// Compares a table that both sides have locked, and that has the same columns on both.
pub async fn find(
    [source, target]: [&mut Side<'_>; 2],
    table: &Table,
    access: [Access; 2],
    rate: Option<u32>,
) -> Result<Delta> {
    let size = (access[0].pages.max(access[1].pages) as f64 * table.density) as u64;
    if access.iter().any(|access| access.pages == 0) {
        let (missing, surplus) = try_join(source.count(table, &access[0]), target.count(table, &access[1])).await?;
        let all = |count| if count > 0 { Selection::All } else { Selection::Nothing };
        return Ok(Delta { missing: all(missing), surplus: all(surplus), counts: (missing, surplus, 0), size });
    }
    match access.iter().all(|access| access.may_plan) {
        true => in_the_nodes([source, target], table, size, rate).await,
        false => in_the_proxy([source, target], table, rate).await,
    }
}

async fn in_the_nodes(
    [source, target]: [&mut Side<'_>; 2],
    table: &Table,
    size: u64,
    rate: Option<u32>,
) -> Result<Delta> {
    let mask = ((size as f64 / ROWS_IN_BUCKET) as u64).next_power_of_two().clamp(8, BUCKETS_MAX) - 1;
    let (name, salt) = (&table.name, rand::random());
    let ranges = Ranges::of([&mut source.connection, &mut target.connection], table, size, mask + 1).await?;
    let (key, row) = (ranges.as_ref().map_or_else(|| table.key_hash(salt), Ranges::key), table.row_hash(salt));
    let bucket = ranges.as_ref().map_or(format!("{key} & {mask}"), Ranges::bucket);
    let throttle = rate.map_or("true".into(), |rate| {
        let pause = f64::from(ROWS_BETWEEN_SLEEPS) / f64::from(rate);
        format!("CASE WHEN random() * {ROWS_BETWEEN_SLEEPS} < 1 THEN pg_sleep({pause}) IS NOT NULL ELSE true END")
    });
    // Rows that are there twice would cancel in an exclusive or.
    let digest =
        if table.has_key() { format!("bit_xor({row})") } else { format!("hashtextextended(sum({row})::text, 0)") };
    let buckets = format!(
        "COPY (SELECT string_agg(int8send(digest & ~{mask} | bucket), '') FROM (
            SELECT {bucket} bucket, {digest} digest FROM ONLY {name} WHERE {throttle} GROUP BY 1) buckets) TO STDOUT BINARY"
    );
    let read = async |side: &mut Side<'_>| {
        side.start(&buckets);
        let digests = side.value().await?.context("a node sent no hashes")?;
        side.value().await.map(|_| digests)
    };
    let (ours, theirs) = try_join(read(source), read(target)).await?;
    let mut balances = vec![0u64; mask as usize + 1];
    for digest in
        [ours, theirs].iter().flat_map(|digests| digests.as_chunks().0).map(|&bytes| u64::from_be_bytes(bytes))
    {
        balances[(digest & mask) as usize] ^= digest;
    }
    let differing: Vec<_> = balances.iter().positions(|&balance| balance != 0).collect();
    let list = format!("string_agg(int4send(({key} << 32 >> 32)::int) || int8send({row}) || tidsend(ctid), '')");
    let mut found = Found::default();
    if let Some(ranges) = ranges.filter(|_| (1..balances.len() / 4).contains(&differing.len())) {
        let by_index = format!(
            "SET LOCAL enable_seqscan = off; COPY (SELECT list FROM unnest({}::bigint[]) wanted (bucket), LATERAL (
                SELECT {list} FROM ONLY {name} compared WHERE {}) found (list) WHERE list IS NOT NULL) TO STDOUT BINARY;
            RESET enable_seqscan",
            sql::literal(&sql::array(&differing)),
            ranges.condition("wanted.bucket")
        );
        found = compare_buckets([source, target], &by_index, mask).await?;
    }
    // An index that is itself damaged can hide a row that the first scan has seen.
    if found.buckets < differing.len() {
        let bits = |eight: &[u64]| eight.iter().rfold(0, |bits, &balance| bits << 1 | u8::from(balance != 0));
        let wanted: Bytes = balances.chunks(8).map(bits).collect();
        let by_scan = format!(
            "COPY (SELECT {list} FROM ONLY {name} WHERE {throttle} AND get_bit('\\x{wanted:x}'::bytea, {bucket}) = 1
                GROUP BY {bucket} ORDER BY {bucket}) TO STDOUT BINARY"
        );
        found = compare_buckets([source, target], &by_scan, mask).await?;
    }
    let Found { missing, surplus, paired, .. } = found;
    let counts = (missing.len(), surplus.len(), if table.has_key() { paired } else { 0 });
    Ok(Delta { missing: Selection::Places(missing), surplus: Selection::Places(surplus), counts, size })
}

/// The places of the rows that differ, how many pairs of them share a key, and how many buckets they are in.
#[derive(Default)]
struct Found {
    missing: RoaringTreemap,
    surplus: RoaringTreemap,
    paired: u64,
    buckets: usize,
}

/// Runs a statement on both sides that gives a list of entries for each bucket, in order.
async fn compare_buckets([source, target]: [&mut Side<'_>; 2], sql: &str, mask: u64) -> Result<Found> {
    source.start(sql);
    target.start(sql);
    let ((mut ours, mut theirs), mut found) = (try_join(source.value(), target.value()).await?, Found::default());
    let bucket = |entries: &Option<Bytes>| {
        entries.as_ref().map_or(u64::MAX, |entries| u64::from((&entries[..]).get_u32()) & mask)
    };
    while ours.is_some() || theirs.is_some() {
        let next = bucket(&ours).min(bucket(&theirs));
        let mut lists = [Bytes::new(), Bytes::new()];
        for ((head, side), list) in [(&mut ours, &mut *source), (&mut theirs, &mut *target)].into_iter().zip(&mut lists)
        {
            if bucket(head) == next {
                *list = std::mem::replace(head, side.value().await?).unwrap_or_default();
            }
        }
        merge(&lists, &mut found);
    }
    Ok(found)
}

/// Adds the places of one bucket's rows that have no equal on the other side.
fn merge(lists: &[Bytes; 2], found: &mut Found) {
    let places = [&mut found.missing, &mut found.surplus];
    let [ours, theirs] = lists.each_ref().map(|list| list.as_chunks::<ENTRY_LENGTH>().0.iter().sorted_unstable());
    let mut keys = [Vec::new(), Vec::new()];
    for pair in ours.merge_join_by(theirs, |a, b| a[..12].cmp(&b[..12])) {
        let (side, entry) = match pair {
            EitherOrBoth::Both(..) => continue,
            EitherOrBoth::Left(entry) => (0, entry),
            EitherOrBoth::Right(entry) => (1, entry),
        };
        let (mut key, mut place) = (&entry[..4], &entry[12..]);
        keys[side].push(key.get_u32());
        places[side].insert(u64::from(place.get_u32()) << 11 | u64::from(place.get_u16()));
    }
    found.buckets += usize::from(keys.iter().any(|keys| !keys.is_empty()));
    found.paired += pairs(keys);
}

fn pairs([ours, theirs]: [Vec<u32>; 2]) -> u64 {
    let both = ours.into_iter().sorted_unstable().merge_join_by(theirs.into_iter().sorted_unstable(), u32::cmp);
    both.filter(EitherOrBoth::is_both).count() as u64
}

async fn in_the_proxy([source, target]: [&mut Side<'_>; 2], table: &Table, rate: Option<u32>) -> Result<Delta> {
    let (salt, keyed): (u64, Vec<bool>) =
        (rand::random(), table.columns.iter().map(|column| table.identifies(column)).collect());
    // For each row's hash: how many more the source has than the target, and the hash of its key.
    let mut unmatched = Some(FxHashMap::<u64, (i32, u32)>::default());
    let (mut totals, mut sum) = ([0, 0], 0u64);
    source.start(&table.copy_all());
    target.start(&table.copy_all());
    while source.is_copying || target.is_copying {
        for ((side, sign), total) in [(&mut *source, 1), (&mut *target, -1)].into_iter().zip(&mut totals) {
            let Some(line) = side.line().await? else { continue };
            *total += 1;
            if let Some(rate) = rate.filter(|_| sign == 1 && *total % u64::from(ROWS_BETWEEN_SLEEPS) == 0) {
                tokio::time::sleep(Duration::from_secs(ROWS_BETWEEN_SLEEPS.into()) / rate).await;
            }
            let hash = xxh3_64_with_seed(&line, salt);
            sum = sum.wrapping_add(hash.wrapping_mul(i64::from(sign).cast_unsigned()));
            let Some(rows) = &mut unmatched else { continue };
            let key = || {
                copy_text::fields(&line)
                    .zip(&keyed)
                    .filter(|(_, is_key)| **is_key)
                    .fold(salt, |hash, (field, _)| xxh3_64_with_seed(field, hash))
            };
            let balance = &mut rows.entry(hash).or_insert_with(|| (0, key() as u32)).0;
            *balance += sign;
            if *balance == 0 {
                rows.remove(&hash);
            }
            unmatched.take_if(|rows| rows.len() > UNMATCHED_MAX);
        }
    }
    // Rows that only lie in another order still add up.
    let Some(unmatched) = unmatched.or((sum == 0).then(FxHashMap::default)) else {
        return Ok(Delta {
            missing: Selection::All,
            surplus: Selection::All,
            counts: (totals[0], totals[1], 0),
            size: totals[0],
        });
    };
    let of = |sign: i32| unmatched.iter().filter(move |(_, (balance, _))| balance.signum() == sign);
    let [missing, surplus] = [1, -1]
        .map(|sign| of(sign).map(|(&hash, (balance, _))| (hash, balance.unsigned_abs())).collect::<FxHashMap<_, _>>());
    let count = |rows: &FxHashMap<u64, u32>| rows.values().copied().map(u64::from).sum();
    let paired =
        if table.has_key() { pairs([1, -1].map(|sign| of(sign).map(|(_, (_, key))| *key).collect())) } else { 0 };
    let counts = (count(&missing), count(&surplus), paired);
    Ok(Delta {
        missing: Selection::Hashes(missing, salt),
        surplus: Selection::Hashes(surplus, salt),
        counts,
        size: totals[0],
    })
}
