//! What a session is like at its start, which follows from its start-up packet, its role, its
//! database and the lead's own configuration. Sessions with equal profiles can share backends.

use aws_lc_rs::digest;
use bytes::Bytes;

use super::pool::Tag;
use super::{Error, Greeting, Result};
use crate::sql::statement::Isolation;
use crate::wire::backend::{self, Report};
use crate::wire::startup::Parameters;
use crate::wire::{FRAME_LENGTH_MAX, frontend};

/// The setting with which a session says where its reads may run.
pub const ROUTE: &str = "lockstep.route";

/// The settings that shape a read's replies. The client's own backend runs this, so every name is qualified.
const SETTINGS: &str = "SELECT name, pg_catalog.current_setting(name, true) FROM pg_catalog.unnest('{client_encoding,
        DateStyle, IntervalStyle, TimeZone, timezone_abbreviations, extra_float_digits, bytea_output, lc_monetary, lc_numeric, lc_time,
        search_path, array_nulls, xmloption, xmlbinary, transform_null_equals, backslash_quote, standard_conforming_strings,
        default_text_search_config, row_security, quote_all_identifiers, client_min_messages, default_transaction_isolation,
        statement_timeout, lock_timeout, idle_in_transaction_session_timeout, idle_session_timeout, transaction_timeout,
        lockstep.route}'::pg_catalog.text[]) name
    UNION ALL SELECT 'login', evtname FROM pg_catalog.pg_event_trigger WHERE evtevent OPERATOR(pg_catalog.=) 'login'
    UNION ALL SELECT 'limits', pg_catalog.concat(rolconnlimit, ' ', datconnlimit) FROM pg_catalog.pg_roles, pg_catalog.pg_database
        WHERE rolname OPERATOR(pg_catalog.=) session_user AND NOT rolsuper AND datname OPERATOR(pg_catalog.=) pg_catalog.current_database()";

/// Where a session lets its reads run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Route {
    #[default]
    Auto,
    Lead,
    /// Also transactions at REPEATABLE READ, which can get 40001 if they turn out to need the lead.
    Any,
}

/// What a session's settings say about the place of its reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Habits {
    pub route: Route,
    pub isolation: Isolation,
    /// An idle backend on the lead would be ended while a follower is busy.
    times_out: bool,
    /// Names without a schema can mean catalogs.
    sees_catalogs: bool,
}

pub struct Profile {
    pub tag: Tag,
    /// The ParameterStatus frames and notices of a login.
    pub greeting: Bytes,
    /// The start-up parameters that give a follower's backend the lead's defaults. The last makes it read-only.
    pub follower_parameters: Parameters,
    /// The generation of the lead's pool in which it was read.
    pub generation: u64,
    pub habits: Habits,
    /// A login trigger may have set the backend up in ways that nothing shows.
    pub is_private: bool,
    /// The most connections that its role may have, and its database.
    pub limits: [Option<u32>; 2],
}

impl Habits {
    /// Takes note of a setting's value, or of the statement that sets it.
    pub fn observe(&mut self, name: &[u8], value: &[u8]) {
        let has = |word: &str| value.windows(word.len()).any(|part| part.eq_ignore_ascii_case(word.as_bytes()));
        match name {
            b"idle_session_timeout" => self.times_out = value.iter().any(|digit| (b'1'..=b'9').contains(digit)),
            b"search_path" | b"schema" => self.sees_catalogs = has("information_schema") || has("lockstep"),
            // Any value that is not understood is taken for the safe one.
            _ if name == ROUTE.as_bytes() => {
                self.route = [("auto", Route::Auto), ("any", Route::Any)]
                    .into_iter()
                    .find_map(|(word, route)| (has(word) || value.is_empty()).then_some(route))
                    .unwrap_or(Route::Lead)
            }
            _ if name == b"default_transaction_isolation" || name.starts_with(b"session characteristics") => {
                self.isolation = Isolation::named_in(value).unwrap_or(self.isolation)
            }
            _ => {}
        }
    }

    pub fn need_the_lead(&self) -> bool {
        self.route == Route::Lead || self.times_out || self.sees_catalogs
    }
}

impl Profile {
    /// Asks a backend on the lead that has just logged in with these parameters.
    pub async fn read((login, generation): &mut (Greeting, u64), parameters: &Parameters) -> Result<Profile> {
        let (mut follower_parameters, mut habits, mut is_private) = (parameters.clone(), Habits::default(), false);
        let mut limits = [None; 2];
        frontend::query(&mut login.socket.output, SETTINGS);
        loop {
            match login.socket.frame(FRAME_LENGTH_MAX).await? {
                (b'Z', _) => break,
                (b'E', body) if Report::from_body(&body).is_fatal() => {
                    return Err(Error::Server(Report::from_body(&body)));
                }
                (b'E', _) => is_private = true,
                (b'D', body) => match *backend::data_row(&body)? {
                    [Some(b"login"), _] => is_private = true,
                    [Some(b"limits"), Some(both)] => limits
                        .iter_mut()
                        .zip(crate::wire::utf8(both)?.split(' '))
                        .for_each(|(limit, text)| *limit = text.parse().ok()),
                    [Some(name), Some(value)] => {
                        habits.observe(name, value);
                        // A start-up packet is not converted from the client's encoding.
                        follower_parameters.extend(
                            value.is_ascii().then(|| (Bytes::copy_from_slice(name), Bytes::copy_from_slice(value))),
                        );
                    }
                    _ => {}
                },
                _ => {}
            }
        }
        follower_parameters.push(("default_transaction_read_only".into(), "on".into()));

        let mut tag = digest::Context::new(&digest::SHA256);
        let texts = follower_parameters.iter().flat_map(|(name, value)| [name, value]);
        texts.flat_map(|text| [text, b"\0".as_slice()]).chain([&login.frames[..]]).for_each(|bytes| tag.update(bytes));
        Ok(Profile {
            tag: tag.finish().as_ref().try_into().expect("SHA-256 has 32 bytes"),
            greeting: Bytes::copy_from_slice(&login.frames),
            follower_parameters,
            generation: *generation,
            habits,
            is_private,
            limits,
        })
    }
}
