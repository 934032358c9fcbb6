//! A client that sends exactly the frames that a test gives it.

use std::io::{Read, Write};
use std::net::TcpStream;

use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};

use super::{PASSWORD, PATIENCE};

pub struct Raw {
    pub stream: TcpStream,
    /// The body of BackendKeyData.
    pub key: Vec<u8>,
    /// The body of NegotiateProtocolVersion.
    pub negotiated: Option<Vec<u8>>,
}

pub fn frame(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    [&[tag], &*packet(parts)].concat()
}

pub fn packet(parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [&(body.len() as u32 + 4).to_be_bytes(), &*body].concat()
}

pub fn query(sql: impl AsRef<[u8]>) -> Vec<u8> {
    frame(b'Q', &[sql.as_ref(), b"\0"])
}

pub fn parse(name: &str, sql: &str) -> Vec<u8> {
    frame(b'P', &[name.as_bytes(), b"\0", sql.as_bytes(), b"\0\0\0"])
}

pub fn bind(statement: &str) -> Vec<u8> {
    frame(b'B', &[b"\0", statement.as_bytes(), &[0; 7]])
}

pub fn execute(rows: u32) -> Vec<u8> {
    frame(b'E', &[b"\0", &rows.to_be_bytes()])
}

/// Parse, Bind and Execute.
pub fn run(sql: &str) -> Vec<u8> {
    [parse("", sql), bind(""), execute(0)].concat()
}

pub fn sync() -> Vec<u8> {
    frame(b'S', &[])
}

pub fn flush() -> Vec<u8> {
    frame(b'H', &[])
}

impl Raw {
    pub fn open(port: u16) -> Raw {
        let stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Raw { stream, key: Vec::new(), negotiated: None }
    }

    pub fn log_in(port: u16) -> Raw {
        Raw::log_in_with(port, 3 << 16, b"")
    }

    pub fn log_in_with(port: u16, version: u32, parameters: &[u8]) -> Raw {
        let mut raw = Raw::open(port);
        raw.send(&[packet(&[&version.to_be_bytes(), b"user\0postgres\0", parameters, b"\0"])]);
        let mut scram = ScramSha256::new(PASSWORD.as_bytes(), ChannelBinding::unsupported());
        loop {
            match raw.read().unwrap() {
                (b'R', body) if body[3] == 10 => raw.send(&[frame(
                    b'p',
                    &[SCRAM_SHA_256.as_bytes(), b"\0", &(scram.message().len() as u32).to_be_bytes(), scram.message()],
                )]),
                (b'R', body) if body[3] == 11 => {
                    scram.update(&body[4..]).unwrap();
                    raw.send(&[frame(b'p', &[scram.message()])]);
                }
                (b'R', body) if body[3] == 12 => scram.finish(&body[4..]).unwrap(),
                (b'K', body) => raw.key = body,
                (b'v', body) => raw.negotiated = Some(body),
                (b'Z', _) => return raw,
                (tag, body) => assert_ne!(tag, b'E', "{}", String::from_utf8_lossy(&body)),
            }
        }
    }

    pub fn send(&mut self, frames: &[Vec<u8>]) {
        self.stream.write_all(&frames.concat()).unwrap();
    }

    /// The next frame, or `None` once the connection has ended.
    pub fn read(&mut self) -> Option<(u8, Vec<u8>)> {
        let mut header = [0; 5];
        self.stream
            .read_exact(&mut header)
            .inspect_err(|error| assert_ne!(error.kind(), std::io::ErrorKind::WouldBlock, "no reply came"))
            .ok()?;
        let mut body = vec![0; u32::from_be_bytes(header[1..].try_into().unwrap()) as usize - 4];
        self.stream.read_exact(&mut body).ok()?;
        Some((header[0], body))
    }

    /// Reads until `count` frames with this tag have come, and shows each frame as text, with the
    /// OIDs of tables and the lines in the server's source left out.
    pub fn read_until(&mut self, last: u8, mut count: usize) -> Vec<String> {
        let mut shown = Vec::new();
        while count > 0
            && let Some((tag, body)) = self.read()
        {
            let body = if tag == b'T' { body[2..].split(|&byte| byte == 0).next().unwrap_or_default() } else { &body };
            let fields = body.split(|&byte| byte == 0).filter(|field| tag != b'E' || !field.starts_with(b"L"));
            let text = fields.map(|field| field.escape_ascii().to_string()).collect::<Vec<_>>().join("|");
            shown.push(format!("{} {text}", tag as char).trim_end_matches(['|', ' ']).to_owned());
            count -= usize::from(tag == last);
        }
        shown
    }

    /// Sends frames, and reads up to the next ReadyForQuery.
    pub fn exchange(&mut self, frames: &[Vec<u8>]) -> Vec<String> {
        self.send(frames);
        self.read_until(b'Z', 1)
    }

    /// Sends a cancel request with this key, and waits until it has been dealt with.
    pub fn cancel(port: u16, key: &[u8]) {
        let mut raw = Raw::open(port);
        raw.send(&[packet(&[&80_877_102u32.to_be_bytes(), key])]);
        assert!(raw.read().is_none());
    }
}
