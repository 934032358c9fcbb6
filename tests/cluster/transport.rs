//! TLS on both sides, and Unix sockets.

use crate::harness::*;

fn psql(cluster: &Cluster, connection: &str, sql: &str) -> String {
    printed(&cluster.program("psql").args(["-XAt", connection, "-c", sql]).output().unwrap()).trim().to_owned()
}

#[test]
fn clients_use_tls_with_channel_binding_or_a_unix_socket() {
    let mut cluster = Cluster::unstarted(
        &format!("socket_dir = '.'\n{CALM}\n[tls]\ncertificate = 'proxy.crt'\nkey = 'proxy.key'"),
        "",
    );
    certify(&cluster, "proxy", "127.0.0.1");
    cluster.serve();
    let strict = "sslmode=verify-full sslrootcert=proxy.ca channel_binding=require";
    assert_eq!(psql(&cluster, strict, "CREATE TABLE t AS SELECT generate_series(1, 100000)"), "SELECT 100000");
    assert_eq!(psql(&cluster, "sslmode=require channel_binding=disable", "TABLE t").lines().count(), 100_000);
    assert_contains(&psql(&cluster, "sslmode=disable", "SELECT 1"), "only connections that use TLS");
    assert_eq!(psql(&cluster, &format!("host={}", cluster.sandbox.path().display()), "SELECT 1"), "1");
    assert_eq!(cluster.on_every_node("SELECT count(*) FROM t"), "100000");
}

#[test]
fn channel_binding_takes_the_hash_of_an_rsa_pss_signature() {
    let mut cluster = Cluster::unstarted(&format!("{CALM}\n[tls]\ncertificate = 'pss.crt'\nkey = 'pss.key'"), "");
    let request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=proxy -sha384 -sigopt rsa_padding_mode:pss -out pss.crt -keyout pss.key";
    lockstep::sandbox::run(cluster.sandbox.command("openssl").args(request.split(' '))).unwrap();
    cluster.serve();
    assert_eq!(psql(&cluster, "sslmode=require channel_binding=require", "SELECT 1"), "1");
}

#[test]
fn nodes_are_reached_by_tls_and_only_under_their_own_names() {
    let mut cluster = Cluster::unstarted(CALM, "");
    certify(&cluster, "node", "127.0.0.1");
    certify(&cluster, "impostor", "elsewhere.example");
    for node in &cluster.nodes {
        node.server.configure("ssl = on\nssl_cert_file = '../node.crt'\nssl_key_file = '../node.key'").unwrap();
        node.kill();
        node.start();
    }
    let trusting = |cluster: &Cluster, authority: &str| {
        cluster.configure(CALM);
        let text = std::fs::read_to_string(&cluster.config)
            .unwrap()
            .replace("[backend]", &format!("[backend]\ntls_ca = '{authority}'"));
        std::fs::write(&cluster.config, text).unwrap();
    };
    trusting(&cluster, "impostor.ca");
    assert_contains(&cluster.cli(&["check"]).unwrap_err(), "invalid peer certificate");
    trusting(&cluster, "node.ca");
    cluster.serve();
    assert_eq!(cluster.sql("CREATE TABLE t AS SELECT generate_series(1, 50000); SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"), "t");
    cluster.assert_in_lockstep();

    cluster.node("c").server.configure("ssl_cert_file = '../impostor.crt'\nssl_key_file = '../impostor.key'").unwrap();
    cluster.node("c").kill();
    cluster.node("c").start();
    trusting(&cluster, "impostor.ca");
    assert_contains(&cluster.cli(&["check"]).unwrap_err(), "not valid for name");
}

#[test]
fn the_admin_port_speaks_tls_and_a_reload_renews_its_certificate() {
    let cluster = Cluster::start();
    certify(&cluster, "admin", "127.0.0.1");
    cluster.edit("[backend]", "[admin.tls]\ncertificate = 'admin.crt'\nkey = 'admin.key'\nca = 'admin.ca'\n[backend]");
    cluster.admin("POST", "/v1/reload");
    let _silent = std::net::TcpStream::connect(("127.0.0.1", cluster.admin_port)).unwrap();
    assert_contains(&cluster.cli(&["status"]).unwrap(), "active, lead");
    assert_eq!(cluster.try_http("GET", "/health", None), None);

    certify(&cluster, "admin", "127.0.0.1");
    assert_contains(&cluster.cli(&["status"]).unwrap_err(), "invalid peer certificate");
    cluster.signal_proxy(nix::sys::signal::Signal::SIGHUP);
    until("the new certificate is in use", || cluster.cli(&["health"]).is_ok());
}
