//! PostgreSQL's wire protocol: frames, the messages that the proxy makes itself, and SCRAM.
//!
//! Nothing here touches a socket, and no input makes it panic.

pub mod backend;
pub mod copy_text;
pub mod frontend;
pub mod scram;
pub mod startup;
pub mod types;

use bytes::{BufMut, BytesMut};

/// A frame starts with a tag and a four-byte length.
pub const HEADER_LENGTH: usize = 5;
/// PostgreSQL's own limit on one message.
pub const FRAME_LENGTH_MAX: usize = (1 << 30) + HEADER_LENGTH;

/// Bytes that break the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

/// The start of a frame.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub tag: u8,
    /// The length of the whole frame, header included.
    pub length: usize,
}

impl Header {
    /// The header at the start of `bytes`, once all of it has arrived.
    pub fn peek(bytes: &[u8]) -> Result<Option<Header>, Malformed> {
        let Some(&[tag, length @ ..]) = bytes.first_chunk::<HEADER_LENGTH>() else { return Ok(None) };
        let length = u32::from_be_bytes(length) as usize + 1;
        if !(HEADER_LENGTH..=FRAME_LENGTH_MAX).contains(&length) {
            return Err(Malformed("invalid message length"));
        }
        Ok(Some(Header { tag, length }))
    }
}

/// The whole frames at the start of `bytes`.
pub fn frames(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || bytes.split_off(..Header::peek(bytes).ok()??.length))
}

/// Appends one frame, whose body `fill` writes.
pub fn frame(out: &mut BytesMut, tag: u8, fill: impl FnOnce(&mut BytesMut)) {
    out.put_u8(tag);
    counted(out, fill);
}

/// Appends what `fill` writes, behind a length that counts itself.
fn counted(out: &mut BytesMut, fill: impl FnOnce(&mut BytesMut)) {
    let start = out.len();
    out.put_u32(0);
    fill(out);
    let length = (out.len() - start) as u32;
    out[start..start + 4].copy_from_slice(&length.to_be_bytes());
}

/// Appends text and its terminating zero.
pub fn put_text(out: &mut BytesMut, text: impl AsRef<[u8]>) {
    out.put_slice(text.as_ref());
    out.put_u8(0);
}

/// Appends values, each behind its length, and all behind their count.
fn put_values<V: AsRef<[u8]>>(out: &mut BytesMut, values: impl IntoIterator<Item = Option<V>>) {
    let count_at = out.len();
    out.put_u16(0);
    let mut count = 0u16;
    for value in values {
        count += 1;
        match value {
            Some(value) => {
                out.put_u32(value.as_ref().len() as u32);
                out.put_slice(value.as_ref());
            }
            None => out.put_i32(-1),
        }
    }
    out[count_at..count_at + 2].copy_from_slice(&count.to_be_bytes());
}

/// Reads the fields of a message body in turn.
#[derive(Clone, Debug)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..count).ok_or(Malformed("insufficient data left in message"))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        Ok(self.bytes(N)?.try_into().expect("exactly N bytes were taken"))
    }

    pub fn u8(&mut self) -> Result<u8, Malformed> {
        self.array().map(u8::from_be_bytes)
    }

    pub fn u16(&mut self) -> Result<u16, Malformed> {
        self.array().map(u16::from_be_bytes)
    }

    pub fn u32(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, Malformed> {
        self.array().map(u64::from_be_bytes)
    }

    /// A zero-terminated string in any encoding.
    pub fn text(&mut self) -> Result<&'a [u8], Malformed> {
        let end = memchr::memchr(0, self.0).ok_or(Malformed("invalid string in message"))?;
        Ok(&self.bytes(end + 1)?[..end])
    }

    /// A zero-terminated UTF-8 string.
    pub fn str(&mut self) -> Result<&'a str, Malformed> {
        utf8(self.text()?)
    }

    /// A value behind its length, where -1 is NULL.
    pub fn value(&mut self) -> Result<Option<&'a [u8]>, Malformed> {
        match self.u32()? {
            u32::MAX => Ok(None),
            length => self.bytes(length as usize).map(Some),
        }
    }
}

pub fn utf8(bytes: &[u8]) -> Result<&str, Malformed> {
    str::from_utf8(bytes).map_err(|_| Malformed("invalid UTF-8 in message"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_length_that_cannot_be_is_malformed() {
        assert!(Header::peek(b"Q\0\0\0").unwrap().is_none());
        assert_eq!(Header::peek(b"S\0\0\0\x04").unwrap().unwrap().length, 5);
        assert!(Header::peek(b"Q\0\0\0\x03").is_err());
        assert!(Header::peek(b"Q\x7f\0\0\0").is_err());
    }

    #[test]
    fn fields_past_the_end_are_errors() {
        assert!(Fields(b"abc").text().is_err());
        assert!(Fields(b"\0\0\0\x09abc").value().is_err());
        assert_eq!(Fields(b"\xff\xff\xff\xff").value(), Ok(None));
    }
}
