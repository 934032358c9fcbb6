//! CREATE, DROP and RENAME of a database, which no transaction covers and no trigger sees.
//!
//! The client's own connection runs the statement, so PostgreSQL decides who may. Before it, the
//! proxy steps out of the database concerned and leaves an intent on the lead. After it, or after a
//! restart, whatever has changed is recorded in the home database's history.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::OwnedMutexGuard;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Cluster;
use super::commits::Arrival;
use super::database::Database;
use super::lead::Lead;
use crate::node::progress::Progress;
use crate::node::{self, HOME, install, requirements, slots};
use crate::sql::statement::{DatabaseCommand, Failure};
use crate::wire::backend::code;

const LATECOMER_INTERVAL: Duration = Duration::from_millis(250);

/// The right to run one such statement. Dropping it lets the proxy back into the database.
pub struct Permit {
    lead: Arc<Lead>,
    subject: Option<Arc<Database>>,
    /// The task that keeps the proxy's connections out of the subject, and what stops it.
    doorman: Option<(JoinHandle<()>, DropGuard)>,
    _alone: OwnedMutexGuard<()>,
}

impl Cluster {
    /// Gets ready for a statement of `user`.
    pub async fn permit(&self, lead: &Arc<Lead>, command: &DatabaseCommand, user: &str) -> Result<Permit, Failure> {
        let refusal = |code: &str, message: String, hint: &str| [code.into(), message, hint.into()];
        let trouble = |error: node::Error| {
            refusal(
                code::CONNECTION_FAILURE,
                format!("Lockstep could not prepare for this statement: {error}"),
                "Try again.",
            )
        };
        let mut permit = Permit {
            lead: lead.clone(),
            subject: None,
            doorman: None,
            _alone: lead.changing_databases.clone().lock_owned().await,
        };
        let creates = matches!(command, DatabaseCommand::Create { .. });

        // The proxy does not leave a database for someone whose statement will be refused anyway.
        let sql = "SELECT datname, $3 AND datistemplate AND EXISTS (SELECT FROM pg_roles WHERE (rolcreatedb OR rolsuper) AND pg_has_role($2, oid, 'MEMBER'))
                          OR EXISTS (SELECT FROM pg_roles WHERE (rolsuper OR oid = datdba) AND pg_has_role($2, oid, 'MEMBER'))
                     FROM pg_database WHERE datname = $1::name";
        let found =
            lead.home.query(sql, &[command.subject(), user, &creates.to_string()]).await.map_err(trouble)?.pop();
        let Some(subject) = found.filter(|row| row.is_true(1)) else { return Ok(permit) };
        let subject = subject.text(0);
        let database = lead.databases.lock().get(subject).cloned();
        if subject == HOME || subject == "template0" && !creates {
            return Err(refusal(
                code::NOT_SUPPORTED,
                format!("Lockstep cannot replicate copying, renaming or dropping the database \"{subject}\""),
                "Every node needs it as it is.",
            ));
        }
        if let DatabaseCommand::Create { name, .. } = command {
            if database.is_none() && subject != "template0" {
                return Err(refusal(
                    code::NOT_SUPPORTED,
                    format!("Lockstep cannot replicate a copy of \"{subject}\", which only the lead has"),
                    "Choose another template.",
                ));
            }
            let serving = self.roster.current().nodes.into_iter().filter(|member| member.state.is_serving());
            let checks = serving.filter_map(|member| self.roster.attendance(member.name())).map(async |attendance| {
                tokio::time::timeout(self.timeouts().node, requirements::require_room_for_database(&attendance.node))
                    .await
            });
            for outcome in join_all(checks).await {
                if let Ok(Err(node::Error::Unfit(message))) = outcome {
                    return Err(refusal(
                        code::LIMIT_EXCEEDED,
                        message,
                        "Raise max_replication_slots and max_wal_senders on every node, and restart them in turn.",
                    ));
                }
            }
            let intend = "SELECT lockstep.mark('intent', $1::name, $2, '') WHERE NOT EXISTS (SELECT FROM pg_database WHERE datname = $1::name)";
            lead.home.query(intend, &[name, subject]).await.map_err(trouble)?;
        }

        if let Some(database) = database {
            if !database.control.borrow().is_parked() {
                database.fence().await.map_err(trouble)?;
            }
            database.control.send_modify(|control| control.suspended = true);
            database.fencer.close();
            lead.renew_logins();
            permit.subject = Some(database);
            // DROP DATABASE fails at once if the slot is still in use.
            let mut home = lead.node.connect(HOME).await.map_err(trouble)?;
            while slots::end_connections(&mut home, Some(subject)).await.map_err(trouble)? > 0 {
                sleep(Duration::from_millis(2)).await;
            }
            // One that was still logging in did not show. The statement waits five seconds for it to go.
            let (stop, subject) = (CancellationToken::new(), subject.to_owned());
            let guard = stop.clone().drop_guard();
            let keep_out = async move {
                while stop.run_until_cancelled(sleep(LATECOMER_INTERVAL)).await.is_some()
                    && slots::end_connections(&mut home, Some(&subject)).await.is_ok()
                {}
            };
            permit.doorman = Some((tokio::spawn(keep_out), guard));
        }
        Ok(permit)
    }
}

impl Permit {
    /// Records what the statement did, whether or not it said that it succeeded.
    pub async fn finish(&mut self) -> node::Result<Arrival> {
        if let Some((task, guard)) = self.doorman.take() {
            drop(guard);
            let _ = task.await;
        }
        if let Some(subject) = self.subject.take() {
            let exists = "SELECT FROM pg_database WHERE datname = $1 AND datconnlimit <> -2";
            if self.lead.home.query(exists, &[&subject.name]).await.is_ok_and(|rows| rows.is_empty()) {
                subject.closed.cancel();
                self.lead.databases.lock().remove(&subject.name);
            } else {
                // All that a copy took from its template must be in the journal before the copy is.
                subject.control.send_modify(|control| control.suspended = false);
                subject.fence().await?;
            }
        }
        reconcile(&self.lead).await
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let Some(subject) = &self.subject {
            subject.control.send_modify(|control| control.suspended = false);
        }
    }
}

/// Brings the journal's databases in line with the lead's.
pub(super) async fn reconcile(lead: &Arc<Lead>) -> node::Result<Arrival> {
    let created = "SELECT datname FROM pg_database JOIN lockstep.marks ON kind = 'intent' AND key = datname
                    WHERE oid::text NOT IN (SELECT key FROM lockstep.marks WHERE kind = 'database')";
    for row in lead.home.query(created, &[]).await? {
        let mut connection = lead.node.connect(row.text(0)).await?;
        install::install(&mut connection).await?;
        connection.script("SELECT lockstep.baseline(false)").await?;
        Progress { tenure: lead.tenure.id.clone(), tenure_epoch: lead.tenure.first_epoch, ..Progress::default() }
            .write(&mut connection)
            .await?;
        slots::copy_from_home(&mut connection).await?;
    }
    let record = "DO $$ BEGIN
                    PERFORM lockstep.record_states('{database}', true);
                    PERFORM lockstep.mark(kind, key, NULL, NULL) FROM lockstep.marks WHERE kind = 'intent';
                  END $$";
    lead.home.query(record, &[]).await?;
    let home =
        lead.databases.lock().get(HOME).cloned().ok_or_else(|| node::Error::Unfit("it has stopped leading".into()))?;
    let arrival = home.fence().await?;
    lead.open_databases().await?;
    Ok(Arrival { heavy: true, ..arrival })
}
