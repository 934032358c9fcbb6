//! The untagged packets that open a connection.

use bytes::{BufMut, Bytes, BytesMut};

use super::{Fields, Malformed, counted, put_text};

/// PostgreSQL's own limit on a start-up packet.
pub const PACKET_LENGTH_MAX: usize = 10_000;
pub const VERSION_3_0: u32 = 3 << 16;
pub const VERSION_3_2: u32 = VERSION_3_0 | 2;
const CANCEL: u32 = 80_877_102;
const TLS: u32 = 80_877_103;
const GSS: u32 = 80_877_104;

/// Start-up parameters, in the client's own encoding and order.
pub type Parameters = Vec<(Bytes, Bytes)>;

#[derive(Debug, PartialEq, Eq)]
pub enum Packet {
    Tls,
    Gss,
    /// The process id and the secret, as BackendKeyData gave them.
    Cancel(Bytes),
    Start {
        version: u32,
        parameters: Parameters,
    },
}

impl Packet {
    /// Reads what follows a packet's length.
    pub fn parse(body: &Bytes) -> Result<Packet, Malformed> {
        let mut fields = Fields(body);
        Ok(match fields.u32()? {
            TLS => Packet::Tls,
            GSS => Packet::Gss,
            CANCEL => Packet::Cancel(body.slice(4..)),
            version if version >> 16 != 3 => Packet::Start { version, parameters: Vec::new() },
            version => {
                let mut parameters = Vec::new();
                while let name @ [_, ..] = fields.text()? {
                    parameters.push((body.slice_ref(name), body.slice_ref(fields.text()?)));
                }
                Packet::Start { version, parameters }
            }
        })
    }

    pub fn put(&self, out: &mut BytesMut) {
        counted(out, |out| match self {
            Packet::Tls => out.put_u32(TLS),
            Packet::Gss => out.put_u32(GSS),
            Packet::Cancel(key) => {
                out.put_u32(CANCEL);
                out.put_slice(key);
            }
            Packet::Start { version, parameters } => {
                out.put_u32(*version);
                for (name, value) in parameters {
                    put_text(out, name);
                    put_text(out, value);
                }
                out.put_u8(0);
            }
        });
    }
}
