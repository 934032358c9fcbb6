//! A client's statement, with what it takes to prepare it on another backend.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::{BufMut, Bytes, BytesMut};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::script;
use crate::sql::lexer::{Dialect, Lexer};
use crate::sql::statement::{Kind, Statement};
use crate::wire::{self, Fields, HEADER_LENGTH, Malformed, backend, frontend};

pub struct Prepared {
    pub statement: Statement,
    /// The frame that makes it, where that may be needed again.
    pub source: Bytes,
    /// The same with the types that the server chose for its parameters, once the client has been told them.
    typed: OnceLock<Bytes>,
    /// A digest of the columns that the client was told of, or 0.
    shape: AtomicU64,
    /// The version of the catalog in which it last had that shape.
    fits_in: AtomicU64,
}

impl Prepared {
    pub fn new(statement: Statement, source: Bytes) -> Arc<Prepared> {
        Arc::new(Prepared {
            statement,
            source,
            typed: OnceLock::new(),
            shape: AtomicU64::new(0),
            fits_in: AtomicU64::new(0),
        })
    }

    pub fn from_query(text: &[u8], dialect: Dialect) -> Arc<Prepared> {
        let statement = Statement::new(text, dialect);
        let is_needed_again =
            matches!(statement.kind, Kind::Set(_) | Kind::SetLocal(_) | Kind::Begin(_) | Kind::Prepare(_));
        Prepared::new(statement, if is_needed_again { query_frame(text) } else { Bytes::new() })
    }

    pub fn from_parse(frame: &[u8], dialect: Dialect) -> Result<Arc<Prepared>, Malformed> {
        let source = script::disarmed(frame, Fields(&frame[HEADER_LENGTH..]))?;
        let mut fields = Fields(&source[HEADER_LENGTH..]);
        fields.text()?;
        Ok(Prepared::new(Statement::new(fields.text()?, dialect), source))
    }

    /// Whether a Parse made it, and not SQL.
    pub fn is_parsed(&self) -> bool {
        self.source.first() == Some(&b'P')
    }

    /// The name in its Parse, its text, and what follows that.
    pub fn parts(&self) -> (&[u8], &[u8], &[u8]) {
        let mut fields = Fields(self.source.get(HEADER_LENGTH..).unwrap_or_default());
        let name = if self.is_parsed() { fields.text().unwrap_or_default() } else { b"" };
        (name, fields.text().unwrap_or_default(), fields.0)
    }

    /// The frame that makes it again.
    pub fn frame(&self) -> &Bytes {
        self.typed.get().unwrap_or(&self.source)
    }

    /// Whether a backend got this frame from this very statement.
    pub fn has_made(&self, frame: &Bytes) -> bool {
        [&self.source, self.frame()].iter().any(|own| own.as_ptr() == frame.as_ptr())
    }

    /// Takes the body of a ParameterDescription. The types stay, whatever becomes of the tables.
    pub fn fix_parameters(&self, types: &[u8]) {
        let (name, text, given) = self.parts();
        if self.is_parsed() && types != given {
            let mut frame = BytesMut::new();
            wire::frame(&mut frame, b'P', |out| {
                [name, text].iter().for_each(|text| wire::put_text(out, text));
                out.put_slice(types);
            });
            let _ = self.typed.set(frame.freeze());
        }
    }

    pub fn as_query(&self) -> Bytes {
        if self.is_parsed() { query_frame(self.parts().1) } else { self.source.clone() }
    }

    /// The words that a SET gives as the value, or `None` if it goes back to the default.
    pub fn value(&self) -> Option<Vec<u8>> {
        let tokens: Vec<_> = Lexer::new(self.parts().1, Dialect::default()).filter(|token| !token.is(";")).collect();
        if tokens.first()?.is("select") {
            return tokens.iter().rfind(|token| token.is_string()).map(|token| token.value().into_owned());
        }
        let start = tokens.iter().position(|token| token.is_any(&["to", "="])).map_or(1, |at| at + 1);
        let resets = tokens.first()?.is("reset") || tokens.last()?.is("default");
        (!resets).then(|| tokens[start..].iter().flat_map(|token| token.value().into_owned()).collect())
    }

    pub fn has_shape(&self) -> bool {
        self.shape.load(Ordering::Relaxed) != 0
    }

    /// Compares the body of a RowDescription, which is empty for NoData, with the first that it had.
    pub fn keeps_shape(&self, description: &[u8]) -> bool {
        let shape = backend::row_description(description).fold(1, |digest, column| {
            xxh3_64_with_seed(&column.shape[..6], xxh3_64_with_seed(column.name, digest ^ u64::from(column.type_oid)))
        });
        self.shape
            .compare_exchange(0, shape, Ordering::Relaxed, Ordering::Relaxed)
            .err()
            .is_none_or(|first| first == shape)
    }

    pub fn fits(&self, version: u64) -> bool {
        version != 0 && self.fits_in.load(Ordering::Relaxed) == version
    }

    pub fn set_fit(&self, version: u64) {
        self.fits_in.store(version, Ordering::Relaxed);
    }
}

fn query_frame(text: &[u8]) -> Bytes {
    let mut frame = BytesMut::new();
    frontend::query(&mut frame, text);
    frame.freeze()
}
