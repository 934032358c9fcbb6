//! What a node's databases share: roles, and the databases themselves.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::snapshot::Snapshot;
use super::{Job, Result, Site, schema};
use crate::node::fingerprint::{Fingerprint, Scope};
use crate::node::progress::Progress;
use crate::node::{Connection, HOME, Node, install};
use crate::sql;

/// Each state with the statement that makes it so, and the one that takes it away.
const STATES: &str = "SELECT kind, name, md5(concat(state - 'grantor', secret)), format('SELECT lockstep.put(%L, %L, %L)', kind, name, state || secret), CASE kind
        WHEN 'role' THEN format('DROP ROLE %I', name)
        WHEN 'membership' THEN format('SELECT lockstep.revoke_role(%L, %L, %L)', state->>'roleid', state->>'member', state->>'grantor')
        WHEN 'parameter' THEN format('SELECT lockstep.put(%L, %L, %L)', kind, name, '{}')
        WHEN 'setting' THEN format('SELECT lockstep.put(%L, NULL, %L)', kind, state)
        WHEN 'comment' THEN format('COMMENT ON %s IS NULL', name) END
    FROM lockstep.states JOIN lockstep.kinds USING (kind)
    WHERE NOT local AND (kind, left(name, 3)) <> ('role', 'pg_') AND CASE kind
        WHEN 'database' THEN name = ANY ($1) WHEN 'setting' THEN coalesce(state->>'database' = ANY ($1), true)
        WHEN 'comment' THEN name !~ '^database ' OR substr(name, 10) IN (SELECT quote_ident(d) FROM unnest($1::text[]) d) ELSE true END
    ORDER BY rank, (state->>'admin_option')::boolean DESC, name";
/// Each database with what cannot be altered in it, and the statement that makes an empty one.
const DATABASES: &str = "SELECT datname, concat_ws(' ', pg_encoding_to_char(encoding), datcollate, datctype, datlocprovider), lockstep.database_definition(oid, 'template0')
    FROM pg_database WHERE datname <> 'template0'";

/// Whose data a node holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Provenance {
    /// This cluster's, of some time.
    Member,
    /// None at all.
    Blank,
    Foreign,
}

/// The roles and databases of a node at one time. Images store this.
#[derive(Serialize, Deserialize)]
pub struct Globals {
    states: Vec<State>,
    /// Each one's encoding and locale, and its CREATE DATABASE.
    databases: BTreeMap<String, (String, String)>,
}

#[derive(Serialize, Deserialize)]
struct State {
    kind: String,
    name: String,
    digest: String,
    put: String,
    removal: Option<String>,
}

/// What the lead's name log says of databases.
#[derive(Default)]
pub struct Past {
    /// Every name that one of the cluster's has had.
    pub names: BTreeSet<String>,
    /// The renames that the node has missed, in order.
    pub renames: Vec<(String, String)>,
}

impl Past {
    pub async fn read(job: &Job) -> Result<Past> {
        job.site.source.catch_up(HOME).await?;
        let from = schema::last_named(&mut job.connect(HOME).await?).await?.unwrap_or_default();
        let sql = "SELECT name, old_name, (epoch, lsn) > ($1, $2) FROM lockstep.names WHERE kind = 'database' ORDER BY epoch, lsn";
        let entries = job
            .site
            .source
            .lead()
            .await?
            .connect(HOME)
            .await?
            .query(sql, &[&from.epoch.to_string(), &from.lsn.to_string()])
            .await?;
        let names = entries.iter().flat_map(|entry| [entry.optional(0), entry.optional(1)]).flatten().map(String::from);
        let renames = entries
            .iter()
            .filter(|entry| entry.is_true(2))
            .filter_map(|entry| Some((entry.optional(1)?.into(), entry.text(0).into())));
        Ok(Past { names: names.chain(job.databases()).collect(), renames: renames.collect() })
    }
}

pub(crate) async fn provenance(site: &Site, node: &Node) -> Result<Provenance> {
    let (is_member, ours) = (site.source.knows(node).await?, site.journal.heads().1);
    for database in node.databases().await? {
        let mut connection = node.connect(&database).await?;
        // A member's other databases are left alone.
        if is_member && (!ours.contains_key(&database) || install::is_installed(&mut connection).await?) {
            continue;
        }
        let scope = Scope { is_same_version: false, databases: Vec::new(), is_admission: true };
        if !Fingerprint::read(&mut connection, &scope).await?.is_blank() {
            return Ok(Provenance::Foreign);
        }
    }
    Ok(if is_member { Provenance::Member } else { Provenance::Blank })
}

impl Globals {
    pub async fn read(home: &mut Connection, databases: &[String]) -> Result<Globals> {
        let states = home.query(STATES, &[&sql::array(databases)]).await?.into_iter().map(|row| {
            let [kind, name, digest, put] = [0, 1, 2, 3].map(|column| row.text(column).to_owned());
            State { kind, name, digest, put, removal: row.optional(4).map(String::from) }
        });
        let rows = home.query(DATABASES, &[]).await?;
        let wanted = rows.iter().filter(|row| databases.iter().any(|name| name == row.text(0)));
        Ok(Globals {
            states: states.collect(),
            databases: wanted.map(|row| (row.text(0).into(), (row.text(1).into(), row.text(2).into()))).collect(),
        })
    }

    pub fn database_names(&self) -> Vec<String> {
        self.databases.keys().cloned().collect()
    }

    async fn of(&self, home: &mut Connection) -> Result<Globals> {
        Globals::read(home, &self.database_names()).await
    }

    fn digests(&self) -> BTreeMap<(&str, &str), &str> {
        self.states.iter().map(|state| ((state.kind.as_str(), state.name.as_str()), state.digest.as_str())).collect()
    }

    /// Gives the node these databases, each with Lockstep in it, and no others of the cluster's.
    pub async fn put_databases(&self, job: &Job, past: &Past) -> Result {
        let (mut home, mut existing) = (job.connect(HOME).await?, job.node.databases().await?);
        for (old, new) in &past.renames {
            if existing.contains(old) && !existing.contains(new) {
                home.script(&format!("ALTER DATABASE {} RENAME TO {}", sql::identifier(old), sql::identifier(new)))
                    .await?;
                existing = job.node.databases().await?;
            }
        }
        let found = self.of(&mut home).await?.databases;
        for name in &existing {
            let is_unfit = match self.databases.get(name) {
                Some((locale, _)) => found.get(name).is_none_or(|(own, _)| own != locale),
                // One that was made by hand has Lockstep in it too, from its template. One with a tenure may never have been acknowledged.
                None => {
                    job.force
                        || past.names.contains(name)
                        || Progress::read(&job.node, name).await?.is_some_and(|progress| !progress.tenure.is_empty())
                }
            };
            if is_unfit {
                ensure!(
                    name != HOME,
                    "its database \"{HOME}\" has another encoding or locale than the lead's: run initdb there with the lead's"
                );
                job.tally().note(HOME, &format!("database {name}"));
                if job.discarded.is_keeping() {
                    schema::keep_rows(job, &Snapshot::of(&job.node, name).await?, |_| true).await?;
                }
                home.query("UPDATE pg_database SET datistemplate = false WHERE datname = $1", &[name]).await?;
                home.script(&format!("DROP DATABASE {} WITH (FORCE)", sql::identifier(name))).await?;
            }
        }
        existing = job.node.databases().await?;
        for (name, (_, create)) in &self.databases {
            if !existing.contains(name) {
                job.tally().note(HOME, &format!("database {name}"));
                home.script(create).await.with_context(|| format!("cannot create the database \"{name}\" on it"))?;
            }
            install::install(&mut job.connect(name).await?).await?;
        }
        Ok(())
    }

    /// Makes every state so on the node. Roles that it has beyond these may still own things, and stay for now.
    pub async fn put_states(&self, job: &Job) -> Result {
        let mut home = job.connect(HOME).await?;
        self.remove(job, &mut home, |kind| kind != "role").await?;
        let found = self.of(&mut home).await?;
        let found = found.digests();
        for State { kind, name, digest, put, .. } in &self.states {
            if found.get(&(kind, name)) != Some(&digest.as_str()) {
                job.tally().note(HOME, &format!("{kind} {name}"));
                home.script(put).await.with_context(|| format!("cannot make the {kind} {name} on it"))?;
            }
        }
        Ok(())
    }

    pub async fn remove_other_roles(&self, job: &Job) -> Result {
        self.remove(job, &mut job.connect(HOME).await?, |kind| kind == "role").await
    }

    async fn remove(&self, job: &Job, home: &mut Connection, is_due: fn(&str) -> bool) -> Result {
        let wanted = self.digests();
        for State { kind, name, removal, .. } in self.of(home).await?.states.iter().rev() {
            if let Some(removal) = removal.as_ref().filter(|_| is_due(kind) && !wanted.contains_key(&(kind, name))) {
                job.tally().note(HOME, &format!("{kind} {name}"));
                home.script(removal).await.with_context(|| format!("cannot remove the {kind} {name} from it"))?;
            }
        }
        Ok(())
    }
}
