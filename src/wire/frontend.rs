//! Messages that the proxy sends to a node.

use bytes::{BufMut, BytesMut};

use super::{Fields, Malformed, frame, put_text};

pub fn query(out: &mut BytesMut, sql: impl AsRef<[u8]>) {
    frame(out, b'Q', |out| put_text(out, sql));
}

/// Parse, with every parameter's type left to the server.
pub fn parse(out: &mut BytesMut, name: impl AsRef<[u8]>, sql: impl AsRef<[u8]>) {
    frame(out, b'P', |out| {
        put_text(out, name);
        put_text(out, sql);
        out.put_u16(0);
    });
}

/// Bind and Execute, with parameters and results as text.
pub fn run<V: AsRef<[u8]>>(
    out: &mut BytesMut,
    portal: &str,
    statement: &str,
    parameters: impl IntoIterator<Item = Option<V>>,
) {
    bind(out, portal, statement, parameters);
    execute(out, portal);
}

pub fn bind<V: AsRef<[u8]>>(
    out: &mut BytesMut,
    portal: &str,
    statement: &str,
    parameters: impl IntoIterator<Item = Option<V>>,
) {
    frame(out, b'B', |out| {
        put_text(out, portal);
        put_text(out, statement);
        text_values(out, parameters);
    });
}

/// Describes a statement (`b'S'`) or a portal (`b'P'`).
pub fn describe(out: &mut BytesMut, what: u8, name: impl AsRef<[u8]>) {
    frame(out, b'D', |out| {
        out.put_u8(what);
        put_text(out, name);
    });
}

pub fn execute(out: &mut BytesMut, portal: &str) {
    frame(out, b'E', |out| {
        put_text(out, portal);
        out.put_u32(0);
    });
}

/// Closes a statement (`b'S'`) or a portal (`b'P'`).
pub fn close(out: &mut BytesMut, what: u8, name: impl AsRef<[u8]>) {
    frame(out, b'C', |out| {
        out.put_u8(what);
        put_text(out, name);
    });
}

pub fn flush(out: &mut BytesMut) {
    frame(out, b'H', |_| {});
}

pub fn sync(out: &mut BytesMut) {
    frame(out, b'S', |_| {});
}

pub fn terminate(out: &mut BytesMut) {
    frame(out, b'X', |_| {});
}

/// FunctionCall, with arguments and the result as text.
pub fn function_call<V: AsRef<[u8]>>(
    out: &mut BytesMut,
    function: u32,
    arguments: impl IntoIterator<Item = Option<V>>,
) {
    frame(out, b'F', |out| {
        out.put_u32(function);
        text_values(out, arguments);
    });
}

/// What Bind and FunctionCall both end with: no formats, the values, and text for the result.
fn text_values<V: AsRef<[u8]>>(out: &mut BytesMut, values: impl IntoIterator<Item = Option<V>>) {
    out.put_u16(0);
    super::put_values(out, values);
    out.put_u16(0);
}

/// What follows the names in a Bind.
pub struct Bind<'a> {
    formats: &'a [u8],
    values: Fields<'a>,
    count: usize,
    result_formats: &'a [u8],
}

impl<'a> Bind<'a> {
    pub fn parse(mut fields: Fields<'a>) -> Result<Bind<'a>, Malformed> {
        let list = |fields: &mut Fields<'a>| fields.u16().and_then(|count| fields.bytes(2 * usize::from(count)));
        let (formats, count, values) = (list(&mut fields)?, fields.u16()?.into(), fields.clone());
        (0..count).try_for_each(|_| fields.value().map(drop))?;
        Ok(Bind { formats, values, count, result_formats: list(&mut fields)? })
    }

    /// A parameter that is there and is not NULL, and whether it is binary.
    pub fn parameter(&self, number: usize) -> Option<(&'a [u8], bool)> {
        let mut values = self.values.clone();
        Some((
            (0..self.count).map(|_| values.value()).collect::<Vec<_>>().get(number)?.ok()??,
            is_binary(self.formats, number),
        ))
    }

    pub fn is_result_binary(&self, column: usize) -> bool {
        is_binary(self.result_formats, column)
    }

    pub fn wants_binary(&self) -> bool {
        self.result_formats.iter().any(|&byte| byte != 0)
    }
}

/// One format alone stands for all.
fn is_binary(formats: &[u8], number: usize) -> bool {
    formats.get(if formats.len() == 2 { 1 } else { 2 * number + 1 }) == Some(&1)
}
