//! Tables and types have other OIDs on each node, and a client must only ever see the lead's.

use futures_util::future::try_join;
use rustc_hash::FxHashMap;

use super::{Node, Result};
use crate::wire::{Fields, HEADER_LENGTH};

/// OIDs from here on are given out by each node for itself.
pub const FIRST_USER_OID: u32 = 16384;
/// `record`, its array, `regconfig` and `regdictionary`: their binary values can hold a user's OID.
const BUILT_IN_HOLDERS: [u32; 4] = [2249, 2287, 3734, 3769];

/// Every type and column by name. A type is plain if its binary values hold no OID.
const NAMES: &str = "
    SELECT oid::regtype::text, oid, 0, typtype = 'e' OR typtype = 'b' AND typcategory <> 'A' FROM pg_type WHERE oid >= 16384
    UNION ALL SELECT format('%s %I', attrelid::regclass, attname), attrelid, attnum, NULL
    FROM pg_attribute JOIN pg_class c ON c.oid = attrelid WHERE attrelid >= 16384 AND attnum > 0 AND relkind IN ('r', 'p', 'v')";

/// How one follower's OIDs match the lead's, in one database, until the next DDL.
#[derive(Default)]
pub struct Oids {
    /// The lead's OID for each of the follower's types, and whether the type is plain.
    lead_types: FxHashMap<u32, (u32, bool)>,
    follower_types: FxHashMap<u32, u32>,
    /// A table's OID and a column's number, as a RowDescription has them.
    lead_columns: FxHashMap<[u8; 6], [u8; 6]>,
}

impl Oids {
    pub async fn load(lead: &Node, follower: &Node, database: &str) -> Result<Oids> {
        let read = async |node: &Node| node.connect(database).await?.script(NAMES).await;
        let (theirs, ours) = try_join(read(lead), read(follower)).await?;
        let on_lead: FxHashMap<_, _> = theirs.iter().map(|row| ((row.text(0), row.text(2) == "0"), row)).collect();
        let mut oids = Oids::default();
        for row in &ours {
            let Some(other) = on_lead.get(&(row.text(0), row.text(2) == "0")) else { continue };
            match (row.parse(1)?, row.parse(2)?) {
                (oid, 0) => {
                    oids.lead_types.insert(oid, (other.parse(1)?, row.is_true(3)));
                    oids.follower_types.insert(other.parse(1)?, oid);
                }
                (oid, number) => {
                    _ = oids.lead_columns.insert(column(oid, number), column(other.parse(1)?, other.parse(2)?))
                }
            }
        }
        Ok(oids)
    }

    /// Rewrites the body of a follower's RowDescription. Gives `None` if it has an OID without a
    /// match, or announces binary values that hold OIDs.
    pub fn translate_columns(&self, body: &mut [u8]) -> Option<()> {
        let mut rest = body.get_mut(2..)?;
        while !rest.is_empty() {
            let name_length = memchr::memchr(0, rest)? + 1;
            let (source, tail) = rest.split_off_mut(..name_length + 18)?[name_length..].split_first_chunk_mut::<6>()?;
            if source[4..] != [0, 0] {
                *source = *self.lead_columns.get(source)?;
            } else if source[..4] != [0; 4] {
                return None;
            }
            let (oid, shape) = tail.split_first_chunk_mut::<4>()?;
            let (lead_oid, is_plain) = self.lead_type(u32::from_be_bytes(*oid))?;
            *oid = (is_plain || shape[7] == 0).then_some(lead_oid)?.to_be_bytes();
        }
        Some(())
    }

    /// Rewrites the body of a follower's ParameterDescription.
    pub fn translate_parameters(&self, body: &mut [u8]) -> Option<()> {
        translate_list(body, |oid| Some(self.lead_type(oid)?.0))
    }

    /// Rewrites a client's Parse frame for the follower.
    pub fn translate_parse(&self, frame: &mut [u8]) -> Option<()> {
        let mut fields = Fields(&frame[HEADER_LENGTH..]);
        fields.text().and(fields.text()).ok()?;
        let start = frame.len() - fields.0.len();
        translate_list(&mut frame[start..], |oid| {
            self.follower_types.get(&oid).copied().or((oid < FIRST_USER_OID).then_some(oid))
        })
    }

    fn lead_type(&self, oid: u32) -> Option<(u32, bool)> {
        if oid < FIRST_USER_OID {
            Some((oid, !BUILT_IN_HOLDERS.contains(&oid)))
        } else {
            self.lead_types.get(&oid).copied()
        }
    }
}

fn column(table: u32, number: u16) -> [u8; 6] {
    let [_, _, bytes @ ..] = (u64::from(table) << 16 | u64::from(number)).to_be_bytes();
    bytes
}

fn translate_list(list: &mut [u8], translate: impl Fn(u32) -> Option<u32>) -> Option<()> {
    for oid in list.get_mut(2..)?.as_chunks_mut::<4>().0 {
        *oid = translate(u32::from_be_bytes(*oid))?.to_be_bytes();
    }
    Some(())
}
