//! Messages that a server sends: those the proxy reads, and those it makes in a server's place.

use std::fmt;

use bytes::{BufMut, Bytes, BytesMut};

use super::{Fields, Malformed, frame, put_text};

/// The SQLSTATE codes that the proxy raises or looks for.
pub mod code {
    pub const CONNECTION_FAILURE: &str = "08006";
    pub const OUTCOME_UNKNOWN: &str = "08007";
    pub const PROTOCOL_VIOLATION: &str = "08P01";
    pub const NOT_SUPPORTED: &str = "0A000";
    pub const OUT_OF_RANGE: &str = "22003";
    pub const SEQUENCE_EXHAUSTED: &str = "2200H";
    pub const INVALID_ARGUMENT: &str = "22023";
    pub const INTEGRITY_CLASS: &str = "23";
    pub const DIVISION_BY_ZERO: &str = "22012";
    pub const UNDEFINED_OBJECT: &str = "42704";
    pub const NOT_NULL_VIOLATION: &str = "23502";
    pub const UNIQUE_VIOLATION: &str = "23505";
    pub const READ_ONLY: &str = "25006";
    pub const INVALID_AUTHORIZATION: &str = "28000";
    pub const INVALID_PASSWORD: &str = "28P01";
    pub const NO_SUCH_DATABASE: &str = "3D000";
    pub const SERIALIZATION_FAILURE: &str = "40001";
    pub const INSUFFICIENT_PRIVILEGE: &str = "42501";
    pub const SYNTAX_ERROR: &str = "42601";
    pub const NO_SUCH_TABLE: &str = "42P01";
    pub const INSUFFICIENT_RESOURCES: &str = "53000";
    pub const DISK_FULL: &str = "53100";
    pub const TOO_MANY_CONNECTIONS: &str = "53300";
    pub const QUERY_CANCELED: &str = "57014";
    pub const LIMIT_EXCEEDED: &str = "53400";
    pub const PROGRAM_LIMIT: &str = "54000";
    pub const WRONG_STATE: &str = "55000";
    pub const OBJECT_IN_USE: &str = "55006";
    pub const LOCK_NOT_AVAILABLE: &str = "55P03";
    pub const ADMIN_SHUTDOWN: &str = "57P01";
    pub const CRASH_SHUTDOWN: &str = "57P02";
    pub const CANNOT_CONNECT_NOW: &str = "57P03";
}

/// The OID of `bigint`.
pub const INT8: u32 = 20;
pub const TEXT: u32 = 25;

/// The kinds of Authentication message.
pub mod authentication {
    pub const OK: u32 = 0;
    pub const SASL: u32 = 10;
    pub const SASL_CONTINUE: u32 = 11;
    pub const SASL_FINAL: u32 = 12;
}

/// The body of an ErrorResponse or a NoticeResponse.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report(Bytes);

impl Report {
    pub fn from_body(body: &[u8]) -> Report {
        Report(Bytes::copy_from_slice(body))
    }

    /// An error that leaves the connection open.
    pub fn error(code: &str, message: impl AsRef<[u8]>) -> Report {
        Report::new("ERROR", code, message.as_ref())
    }

    /// An error that ends the connection.
    pub fn fatal(code: &str, message: impl AsRef<[u8]>) -> Report {
        Report::new("FATAL", code, message.as_ref())
    }

    fn new(severity: &str, code: &str, message: &[u8]) -> Report {
        let severity = severity.as_bytes();
        Report::from_fields([(b'S', severity), (b'V', severity), (b'C', code.as_bytes()), (b'M', message)])
    }

    fn from_fields<'a>(fields: impl IntoIterator<Item = (u8, &'a [u8])>) -> Report {
        let mut body = BytesMut::new();
        for (kind, value) in fields {
            body.put_u8(kind);
            put_text(&mut body, value);
        }
        body.put_u8(0);
        Report(body.freeze())
    }

    fn fields(&self) -> impl Iterator<Item = (u8, &[u8])> {
        let mut fields = Fields(&self.0);
        std::iter::from_fn(move || Some((fields.u8().ok().filter(|&kind| kind != 0)?, fields.text().ok()?)))
    }

    pub fn field(&self, kind: u8) -> Option<&[u8]> {
        self.fields().find(|field| field.0 == kind).map(|field| field.1)
    }

    /// A field as text, which is empty if the report lacks it.
    pub fn text(&self, kind: u8) -> String {
        String::from_utf8_lossy(self.field(kind).unwrap_or_default()).into_owned()
    }

    /// The same report with one field set.
    pub fn with(&self, kind: u8, value: impl AsRef<[u8]>) -> Report {
        let new = (kind, value.as_ref());
        let fields = self.fields().map(|field| if field.0 == kind { new } else { field });
        Report::from_fields(fields.chain(self.field(kind).is_none().then_some(new)))
    }

    pub fn with_severity(&self, severity: &str) -> Report {
        self.with(b'S', severity).with(b'V', severity)
    }

    /// The same report without one field.
    pub fn without(&self, kind: u8) -> Report {
        Report::from_fields(self.fields().filter(|field| field.0 != kind))
    }

    pub fn has_code(&self, code: &str) -> bool {
        self.field(b'C') == Some(code.as_bytes())
    }

    pub fn is_fatal(&self) -> bool {
        matches!(self.field(b'V'), Some(b"FATAL" | b"PANIC"))
    }

    /// Appends it as an ErrorResponse.
    pub fn put(&self, out: &mut BytesMut) {
        self.put_as(b'E', out);
    }

    pub fn put_as(&self, tag: u8, out: &mut BytesMut) {
        frame(out, tag, |out| out.put_slice(&self.0));
    }
}

/// Shows the message and the code. The detail and the context stay out: they can quote rows.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.text(b'M'), self.text(b'C'))
    }
}

impl From<Malformed> for Report {
    fn from(cause: Malformed) -> Report {
        Report::fatal(code::PROTOCOL_VIOLATION, cause.0)
    }
}

pub fn authentication(out: &mut BytesMut, kind: u32, data: &[u8]) {
    frame(out, b'R', |out| {
        out.put_u32(kind);
        out.put_slice(data);
    });
}

pub fn parameter_status(out: &mut BytesMut, name: &[u8], value: &[u8]) {
    super::frame(out, b'S', |out| [name, value].iter().for_each(|text| super::put_text(out, text)));
}

pub fn ready_for_query(out: &mut BytesMut, status: u8) {
    frame(out, b'Z', |out| out.put_u8(status));
}

/// Appends a RowDescription of columns from no table: each one's name, its type, and whether it is binary.
/// Only `bigint` and types of varying length are described rightly.
pub fn describe_columns<'a>(out: &mut BytesMut, columns: impl ExactSizeIterator<Item = (&'a str, u32, bool)>) {
    frame(out, b'T', |out| {
        out.put_u16(columns.len() as u16);
        for (name, type_oid, is_binary) in columns {
            put_text(out, name);
            out.put_bytes(0, 6);
            out.put_u32(type_oid);
            out.put_i16(if type_oid == INT8 { 8 } else { -1 });
            out.put_i32(-1);
            out.put_u16(is_binary.into());
        }
    });
}

/// Appends a DataRow.
pub fn put_row(out: &mut BytesMut, values: impl IntoIterator<Item = Option<Vec<u8>>>) {
    frame(out, b'D', |out| super::put_values(out, values));
}

/// The values of a DataRow.
pub fn data_row(body: &[u8]) -> Result<Vec<Option<&[u8]>>, Malformed> {
    let mut fields = Fields(body);
    (0..fields.u16()?).map(|_| fields.value()).collect()
}

/// One column of a RowDescription, without the table it comes from: that OID differs by node.
pub struct Column<'a> {
    pub name: &'a [u8],
    pub type_oid: u32,
    /// The type's length and modifier, and the format.
    pub shape: &'a [u8],
}

pub fn row_description(body: &[u8]) -> impl Iterator<Item = Column<'_>> {
    let mut fields = Fields(body.get(2..).unwrap_or_default());
    std::iter::from_fn(move || {
        let name = fields.text().ok()?;
        fields.bytes(6).ok()?;
        Some(Column { name, type_oid: fields.u32().ok()?, shape: fields.bytes(8).ok()? })
    })
}

/// The types in a ParameterDescription, or at the end of a Parse.
pub fn type_list(body: &[u8]) -> impl Iterator<Item = u32> {
    let mut fields = Fields(body.get(2..).unwrap_or_default());
    std::iter::from_fn(move || fields.u32().ok())
}
