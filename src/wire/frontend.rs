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
    out.put_u16(0);
}

/// Whether what follows the names in a Bind asks for any result in binary.
pub fn wants_binary(mut bind: Fields) -> Result<bool, Malformed> {
    let formats = bind.u16()?;
    bind.bytes(2 * usize::from(formats))?;
    for _ in 0..bind.u16()? {
        bind.value()?;
    }
    bind.u16()?;
    Ok(bind.0.iter().any(|&byte| byte != 0))
}
