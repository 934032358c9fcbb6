//! Stories told with real PostgreSQL servers and the real `lockstep` binary: start, do, break, check.
//!
//! `PG_BIN` chooses the PostgreSQL to run. `PG_BIN_OTHER` names another major version to mix with it.

mod admin;
mod changes;
mod databases;
mod ddl;
mod drivers;
mod failover;
mod faults;
mod generated;
mod harness;
mod ids;
mod large;
mod limits;
mod membership;
mod operating;
mod pools;
mod protocol;
mod reads;
mod recovery;
mod repeatable;
mod rights;
mod standby;
mod startup;
mod stored;
mod transport;
mod unreadable;
mod untraced;
mod writes;
