//! SCRAM-SHA-256 (RFC 5802 and 7677), on both sides.
//!
//! A client's proof hides its ClientKey under a signature that the server can compute. Checking
//! the proof therefore yields the key, and the key is all that a login to a node needs.

use std::num::NonZeroU32;

use aws_lc_rs::{digest, hmac, pbkdf2};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use subtle::ConstantTimeEq;

use super::{Malformed, utf8};

pub const MECHANISM: &str = "SCRAM-SHA-256";
pub const MECHANISM_WITH_BINDING: &str = "SCRAM-SHA-256-PLUS";
const BINDING_HEADER: &str = "p=tls-server-end-point,,";
const DEFAULT_ITERATIONS: u32 = 4096;
const MALFORMED: Malformed = Malformed("malformed SCRAM message");

type Key = [u8; 32];

/// What a server stores in place of a password.
#[derive(Clone)]
pub struct Verifier {
    iterations: u32,
    salt: String,
    stored_key: Key,
    server_key: Key,
}

/// What logs a role in wherever its verifier has the same salt.
#[derive(Clone)]
pub struct Keys {
    client: Key,
    server: Key,
}

/// What the proxy proves to a node.
#[derive(Clone, Copy)]
pub enum Credential<'a> {
    Password(&'a str),
    Keys(&'a Keys),
}

impl Verifier {
    /// Reads `pg_authid.rolpassword`.
    pub fn parse(text: &str) -> Option<Verifier> {
        let (parameters, keys) = text.strip_prefix("SCRAM-SHA-256$")?.split_once('$')?;
        let ((iterations, salt), (stored, server)) = (parameters.split_once(':')?, keys.split_once(':')?);
        Some(Verifier {
            iterations: iterations.parse().ok()?,
            salt: salt.into(),
            stored_key: key(stored)?,
            server_key: key(server)?,
        })
    }

    /// A verifier for a password that the proxy knows.
    pub fn of(password: &str) -> Verifier {
        let salt: [u8; 16] = rand::random();
        let Keys { client, server } = derive(password, &salt, const { NonZeroU32::new(DEFAULT_ITERATIONS).unwrap() });
        Verifier {
            iterations: DEFAULT_ITERATIONS,
            salt: BASE64.encode(salt),
            stored_key: hash(&client),
            server_key: server,
        }
    }

    /// A verifier that no password matches, for a user who cannot log in. Its salt is the same
    /// at every attempt, as a real one is.
    pub fn mock(user: &[u8], secret: &[u8]) -> Verifier {
        let salt = BASE64.encode(&sign(secret, user)[..16]);
        Verifier { iterations: DEFAULT_ITERATIONS, salt, stored_key: rand::random(), server_key: rand::random() }
    }
}

/// The server's side, between its challenge and the client's proof.
pub struct Challenge {
    verifier: Verifier,
    /// What the client's last message must start with.
    expected: String,
    transcript: String,
}

impl Challenge {
    /// Answers the client's first message. `binding` is the TLS certificate's hash, if there is one.
    pub fn new(
        verifier: Verifier,
        mechanism: &[u8],
        first: &[u8],
        binding: Option<&[u8]>,
    ) -> Result<(Challenge, String), Malformed> {
        let first = utf8(first)?;
        let bare = first.splitn(3, ',').nth(2).ok_or(MALFORMED)?;
        let header = &first[..first.len() - bare.len()];
        let bound = match (utf8(mechanism)?, header, binding) {
            (MECHANISM_WITH_BINDING, BINDING_HEADER, Some(hash)) => hash,
            (MECHANISM, "n,,", _) | (MECHANISM, "y,,", None) => &[],
            _ => return Err(Malformed("SCRAM mechanism or channel binding negotiation error")),
        };
        let nonce = format!("{}{}", attribute(bare, "r=")?, nonce());
        let reply = format!("r={nonce},s={},i={}", verifier.salt, verifier.iterations);
        let challenge =
            Challenge { verifier, expected: final_start(header, bound, &nonce), transcript: format!("{bare},{reply}") };
        Ok((challenge, reply))
    }

    /// Checks the client's proof. A right password gives its keys and the server's last message.
    pub fn verify(self, last: &[u8]) -> Result<Option<(Keys, String)>, Malformed> {
        let (start, proof) = utf8(last)?.rsplit_once(",p=").ok_or(MALFORMED)?;
        if !start
            .strip_prefix(&self.expected)
            .is_some_and(|extensions| extensions.is_empty() || extensions.starts_with(','))
        {
            return Err(Malformed("SCRAM channel binding or nonce check failed"));
        }
        let transcript = format!("{},{start}", self.transcript);
        let Verifier { stored_key, server_key, .. } = self.verifier;
        let client = xor(key(proof).ok_or(MALFORMED)?, sign(&stored_key, transcript.as_bytes()));
        let right = bool::from(hash(&client).ct_eq(&stored_key));
        Ok(right.then(|| (Keys { client, server: server_key }, server_final(&server_key, &transcript))))
    }
}

/// The client's side.
pub struct Login {
    header: &'static str,
    binding: Vec<u8>,
    nonce: String,
}

impl Login {
    pub fn new(binding: Option<Vec<u8>>) -> Login {
        let header = if binding.is_some() { BINDING_HEADER } else { "n,," };
        Login { header, binding: binding.unwrap_or_default(), nonce: nonce() }
    }

    pub fn mechanism(&self) -> &'static str {
        if self.binding.is_empty() { MECHANISM } else { MECHANISM_WITH_BINDING }
    }

    pub fn first(&self) -> String {
        format!("{}n=,r={}", self.header, self.nonce)
    }

    /// Gives the proof for a challenge, and the last message that a genuine server will send.
    pub fn answer(&self, challenge: &[u8], credential: Credential) -> Result<(String, String), Malformed> {
        let challenge = utf8(challenge)?;
        let nonce = attribute(challenge, "r=")?;
        if !nonce.starts_with(&self.nonce) {
            return Err(MALFORMED);
        }
        let keys = match credential {
            Credential::Keys(keys) => keys.clone(),
            Credential::Password(password) => {
                let salt = BASE64.decode(attribute(challenge, "s=")?).map_err(|_| MALFORMED)?;
                derive(password, &salt, attribute(challenge, "i=")?.parse().map_err(|_| MALFORMED)?)
            }
        };
        let start = final_start(self.header, &self.binding, nonce);
        let transcript = format!("n=,r={},{challenge},{start}", self.nonce);
        let proof = xor(keys.client, sign(&hash(&keys.client), transcript.as_bytes()));
        Ok((format!("{start},p={}", BASE64.encode(proof)), server_final(&keys.server, &transcript)))
    }
}

fn derive(password: &str, salt: &[u8], iterations: NonZeroU32) -> Keys {
    // PostgreSQL, too, takes a password as it is where SASLprep refuses it.
    let password = stringprep::saslprep(password).unwrap_or(password.into());
    let mut salted = Key::default();
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, iterations, salt, password.as_bytes(), &mut salted);
    Keys { client: sign(&salted, b"Client Key"), server: sign(&salted, b"Server Key") }
}

fn final_start(header: &str, binding: &[u8], nonce: &str) -> String {
    format!("c={},r={nonce}", BASE64.encode([header.as_bytes(), binding].concat()))
}

fn server_final(server_key: &Key, transcript: &str) -> String {
    format!("v={}", BASE64.encode(sign(server_key, transcript.as_bytes())))
}

fn attribute<'a>(message: &'a str, prefix: &str) -> Result<&'a str, Malformed> {
    message.split(',').find_map(|part| part.strip_prefix(prefix)).ok_or(MALFORMED)
}

fn nonce() -> String {
    BASE64.encode(rand::random::<[u8; 18]>())
}

fn key(text: &str) -> Option<Key> {
    BASE64.decode(text).ok()?.try_into().ok()
}

fn sign(key: &[u8], message: &[u8]) -> Key {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), message);
    tag.as_ref().try_into().expect("SHA-256 gives 32 bytes")
}

fn hash(key: &Key) -> Key {
    digest::digest(&digest::SHA256, key).as_ref().try_into().expect("SHA-256 gives 32 bytes")
}

fn xor(left: Key, right: Key) -> Key {
    std::array::from_fn(|i| left[i] ^ right[i])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verifier(password: &str) -> Verifier {
        let keys = derive(password, b"salt", NonZeroU32::new(16).unwrap());
        Verifier {
            iterations: 16,
            salt: BASE64.encode("salt"),
            stored_key: hash(&keys.client),
            server_key: keys.server,
        }
    }

    fn exchange(
        verifier: Verifier,
        credential: Credential,
        client_sees: Option<&[u8]>,
        server_has: Option<&[u8]>,
    ) -> Result<Option<Keys>, Malformed> {
        let login = Login::new(client_sees.map(Vec::from));
        let (challenge, reply) =
            Challenge::new(verifier, login.mechanism().as_bytes(), login.first().as_bytes(), server_has)?;
        let (proof, expected) = login.answer(reply.as_bytes(), credential)?;
        Ok(challenge.verify(proof.as_bytes())?.map(|(keys, last)| {
            assert_eq!(last, expected);
            keys
        }))
    }

    #[test]
    fn the_keys_from_one_login_make_another() {
        let keys = exchange(verifier("pencil"), Credential::Password("pencil"), None, None).unwrap().unwrap();
        assert!(exchange(verifier("pencil"), Credential::Keys(&keys), None, None).unwrap().is_some());
    }

    #[test]
    fn a_wrong_password_and_an_unknown_user_both_get_to_the_end_and_fail() {
        assert!(exchange(verifier("pencil"), Credential::Password("pen"), None, None).unwrap().is_none());
        assert!(exchange(Verifier::mock(b"x", b"s"), Credential::Password("pen"), None, None).unwrap().is_none());
        assert_eq!(Verifier::mock(b"x", b"s").salt, Verifier::mock(b"x", b"s").salt);
    }

    #[test]
    fn channel_binding_fails_when_the_client_saw_another_certificate() {
        let password = Credential::Password("pencil");
        assert!(exchange(verifier("pencil"), password, Some(b"ours"), Some(b"ours")).unwrap().is_some());
        assert!(exchange(verifier("pencil"), password, Some(b"theirs"), Some(b"ours")).is_err());
    }
}
