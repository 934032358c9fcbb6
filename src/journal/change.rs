//! The changes in a record's body. Each is a frame, and rows keep the layout that pgoutput gave them.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use serde::{Deserialize, Serialize};

use crate::wire::{self, Fields, HEADER_LENGTH, Header, Malformed};

/// The tables of the `lockstep` schema whose rows are replicated as users' are.
pub const OWN_REPLICATED_TABLES: &[&str] = &["id_segments"];
const DAMAGED: Malformed = Malformed("a change that cannot be read");

/// The table that later rows with this id belong to. Each record describes the tables that it uses.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub id: u32,
    pub schema: String,
    pub name: String,
    pub columns: Vec<String>,
    /// For each column, the OID of its built-in type under any domains, or else 0.
    pub types: Vec<u32>,
    /// For each column, whether an old tuple has it. It may be empty where there are only inserts.
    pub identity: Vec<bool>,
}

/// One column of a row, as text.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    Null,
    /// A large value that an update left alone.
    Unchanged,
    Text(Bytes),
}

pub type Tuple = Vec<Value>;

#[derive(Clone, Debug, PartialEq)]
pub enum RowChange {
    Insert(Tuple),
    /// The old tuple is there if the key changed or the table has none. With a key, only its
    /// columns are filled in.
    Update(Option<Tuple>, Tuple),
    Delete(Tuple),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// An encoded [`Table`]. Equal bytes mean an equal table, so they serve as a cache's key.
    Table(Bytes),
    Row(u32, RowChange),
    /// An operation has emptied this table, and all its rows follow.
    Reload(u32),
    /// The record's operation with this number.
    Operation(usize),
    /// Lockstep's own SQL, which carries data that is not rows.
    Script(Bytes),
}

impl Value {
    pub fn text(&self) -> Option<&Bytes> {
        if let Value::Text(text) = self { Some(text) } else { None }
    }
}

impl Table {
    pub fn encode(&self) -> Bytes {
        postcard::to_vec(self).expect("strings and numbers always encode").into()
    }

    /// Reads the id alone, which comes first.
    pub fn id_of(bytes: &[u8]) -> Result<u32, Malformed> {
        postcard::from_bytes(bytes).map_err(|_| DAMAGED)
    }

    pub fn decode(bytes: &[u8]) -> Result<Table, Malformed> {
        postcard::from_bytes(bytes).map_err(|_| DAMAGED)
    }
}

pub mod tag {
    pub const TABLE: u8 = b'R';
    pub const INSERT: u8 = b'I';
    pub const UPDATE: u8 = b'U';
    pub const DELETE: u8 = b'D';
    pub const OPERATION: u8 = b'O';
    pub const RELOAD: u8 = b'L';
    pub const SCRIPT: u8 = b'S';
}

/// The payload of an insert that did not come from pgoutput.
pub fn insert_payload(out: &mut BytesMut, table: u32, values: &[Option<Vec<u8>>]) {
    out.put_u32(table);
    out.put_u8(b'N');
    out.put_u16(values.len() as u16);
    for value in values {
        match value {
            None => out.put_u8(b'n'),
            Some(text) => {
                out.put_u8(b't');
                out.put_u32(text.len() as u32);
                out.put_slice(text);
            }
        }
    }
}

impl Change {
    pub fn put(out: &mut BytesMut, tag: u8, payload: &[u8]) {
        wire::frame(out, tag, |out| out.put_slice(payload));
    }

    /// Takes the next change off the front of a block.
    pub fn take(block: &mut Bytes) -> Result<Change, Malformed> {
        let header = Header::peek(block)?.filter(|header| header.length <= block.len()).ok_or(DAMAGED)?;
        let mut payload = block.split_to(header.length);
        payload.advance(HEADER_LENGTH);
        Change::parse(header.tag, payload)
    }

    pub fn parse(tag: u8, payload: Bytes) -> Result<Change, Malformed> {
        let mut fields = Fields(&payload);
        match tag {
            tag::TABLE => return Ok(Change::Table(payload)),
            tag::SCRIPT => return Ok(Change::Script(payload)),
            tag::RELOAD => return Ok(Change::Reload(fields.u32()?)),
            tag::OPERATION => return Ok(Change::Operation(fields.u32()? as usize)),
            _ => {}
        }
        let table = fields.u32()?;
        let first = tuple(&mut fields, &payload)?;
        let change = match tag {
            tag::INSERT => RowChange::Insert(first),
            tag::DELETE => RowChange::Delete(first),
            tag::UPDATE if fields.0.is_empty() => RowChange::Update(None, first),
            tag::UPDATE => RowChange::Update(Some(first), tuple(&mut fields, &payload)?),
            _ => return Err(DAMAGED),
        };
        Ok(Change::Row(table, change))
    }
}

fn tuple(fields: &mut Fields, payload: &Bytes) -> Result<Tuple, Malformed> {
    fields.u8()?;
    let count = fields.u16()?;
    let mut tuple = Tuple::with_capacity(usize::from(count).min(fields.0.len()));
    for _ in 0..count {
        tuple.push(match fields.u8()? {
            b'n' => Value::Null,
            b'u' => Value::Unchanged,
            b't' => Value::Text(payload.slice_ref(fields.value()?.ok_or(DAMAGED)?)),
            _ => return Err(DAMAGED),
        });
    }
    Ok(tuple)
}
