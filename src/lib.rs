//! Lockstep is a high-availability proxy for PostgreSQL. A transaction runs once, on the lead, and
//! what it changed is on every active node before its client hears that it committed.
//!
//! `docs/architecture.md` follows a write through the modules. Each of them imports only those
//! below it here, or to its right:
//!
//! | Modules | Job |
//! |---|---|
//! | [`cli`], `admin` | What operators touch |
//! | `session` | One client |
//! | [`ids`], [`cdc`] | ID segments; changes and their consumers |
//! | `cluster` | Members, health, failover, standby proxies, and the gate that commits wait at |
//! | [`recovery`] | Comparing nodes and mending them, in components and strategies |
//! | `capture`, `apply` | From the lead to the journal, and from the journal to a node |
//! | `journal` | Records and their files |
//! | `node`, `etcd`, `net`, [`sandbox`] | Talking to one server and to etcd, and starting throwaway servers |
//! | `sql`, `wire`, `position`, [`config`] | Text, frames, numbers and settings, with no sockets |

mod admin;
mod apply;
mod capture;
pub mod cdc;
pub mod cli;
mod cluster;
pub mod config;
mod etcd;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
pub mod ids;
mod journal;
mod net;
mod node;
mod position;
pub mod recovery;
pub mod sandbox;
mod session;
mod sql;
mod wire;
