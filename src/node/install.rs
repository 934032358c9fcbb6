//! Puts Lockstep's schema, publication and event triggers into a database, and takes them out.

use super::{Connection, Error, HOME, Node, Result, slots};

/// The version of what is installed, as `lockstep.installation` holds it.
const VERSION: u32 = 1;

const INSTALL: &str = concat!(
    include_str!("sql/tables.sql"),
    include_str!("sql/keys.sql"),
    include_str!("sql/untraced.sql"),
    include_str!("sql/ticket.sql"),
    include_str!("sql/apply.sql"),
    include_str!("sql/code.sql"),
    include_str!("sql/repeatable.sql"),
    include_str!("sql/ddl.sql"),
    include_str!("sql/repair.sql"),
    include_str!("sql/ids.sql"),
    include_str!("sql/seal.sql"),
);

/// Whether this database has Lockstep in it. Anything else under that name is an error, but for the counters that an
/// uninstall has kept.
pub async fn is_installed(connection: &mut Connection) -> Result<bool> {
    // Only what a superuser made is trusted: any owner of a database can make a schema.
    let sql = "SELECT rolsuper AND to_regclass('lockstep.installation') IS NOT NULL, current_database(),
                      rolsuper AND obj_description(n.oid, 'pg_namespace') = 'The ID counters of Lockstep, version 1'
                 FROM pg_namespace n JOIN pg_roles r ON r.oid = nspowner WHERE nspname = 'lockstep'";
    let schema = connection.query(sql, &[]).await?.pop();
    let Some(schema) = schema.filter(|schema| schema.is_true(0) || !schema.is_true(2)) else { return Ok(false) };
    let database = schema.text(1);
    if !schema.is_true(0) {
        return Err(Error::Unfit(format!(
            "database \"{database}\" has a schema named lockstep that is not Lockstep's: rename it"
        )));
    }
    match connection.row("SELECT version FROM lockstep.installation", &[]).await?.parse::<u32>(0)? {
        VERSION => Ok(true),
        version => Err(Error::Unfit(format!(
            "database \"{database}\" holds version {version} of the lockstep schema: use the release that wrote it"
        ))),
    }
}

/// Installs Lockstep in one transaction, unless it is there.
pub async fn install(connection: &mut Connection) -> Result<()> {
    if !is_installed(connection).await? {
        connection.script(INSTALL).await?;
    }
    Ok(())
}

/// Leaves a node as plain PostgreSQL, and returns the databases that had Lockstep in them.
pub async fn uninstall(node: &Node) -> Result<Vec<String>> {
    let mut home = node.connect(HOME).await?;
    if !slots::lock(&mut home).await? {
        return Err(Error::Unfit("a running proxy is using it: stop the proxy, or remove the node from it".into()));
    }
    slots::drop_all(&mut home).await?;
    let mut cleaned = Vec::new();
    for database in node.databases().await? {
        let mut connection = node.connect(&database).await?;
        if is_installed(&mut connection).await? {
            connection.script(include_str!("sql/uninstall.sql")).await?;
            cleaned.push(database);
        }
    }
    Ok(cleaned)
}
