//! A server whose database or Git server is away. People can still stop it, and it still repairs drift.

use std::io::Write;
use std::process::Stdio;

use rustix::process::Signal;

use crate::support::*;

/// Has the site's server reach its Postgres through the relay that is returned.
fn relay_to_postgres(site: &mut Site) -> Relay {
    let url = site.use_postgres();
    let (login, rest) = url.rsplit_once("127.0.0.1:").unwrap();
    let (port, name) = rest.split_once('/').unwrap();
    let relay = Relay::to(port.parse().unwrap());
    site.world.set("TOWPATH_DATABASE_URL", format!("{login}127.0.0.1:{}/{name}", relay.port));
    relay
}

fn start_without_history(site: &mut Site) -> Background {
    site.kill();
    let server = site.serve(&format!("{} {}", site.url, site.flags));
    server.await_log("starting without the history");
    server.await_log("reconciling");
    site.world.set("TOWPATH_SERVER", format!("http://{}", server.address()));
    server
}

fn new_token(site: &Site, name: &str) -> String {
    let made = site.towpath(&format!("token create {name} --role admin -o json")).ok().json();
    made["token"].as_str().unwrap().to_owned()
}

#[test]
fn without_its_database_a_server_starts_reconciles_and_can_be_stopped() {
    let mut site = Site::new(&["dev: deployment"]);
    let relay = relay_to_postgres(&mut site);
    site.service("store", &[config_map("store", "1"), volume_claim("disk", "none")]);
    site.push();
    site.start();
    eventually("it is synced", || site.record("dev.store")["status"]["sync"] == "Synced");
    let on_call = new_token(&site, "on-call");
    let revoked = new_token(&site, "revoked");
    site.towpath("token revoke revoked").ok();

    relay.set_open(false);
    let server = start_without_history(&mut site);
    let through = format!("--server {} --project PROJECT", server.address());
    site.towpath_as(&revoked, &format!("suspend {through} --reason no")).fails().says("cannot be checked now");
    site.towpath_as(&on_call, "token create more --role admin --project PROJECT").fails().says("can only read");
    site.towpath_as(&on_call, &format!("suspend {through} --reason incident")).ok();
    eventually("it is suspended", || site.record("dev.store")["status"]["sync"] == "Suspended");
    site.towpath(&format!("resume {through}")).ok();
    site.kubectl("delete configmap store").ok();
    eventually("drift is repaired", || site.has("configmap/store"));

    site.service("store", &[config_map("store", "1")]);
    site.tag("1.0.0");
    eventually("it is held", || site.record("dev.store")["status"]["sync"] == "Held");
    site.towpath(&format!("confirm {} {through}", site.status().hold("PersistentVolumeClaim"))).ok();
    eventually("the claim is gone", || !site.has("pvc/disk"));

    relay.set_open(true);
    eventually("the tag is delivered", || site.live("dev") == "1.0.0");
    eventually("the history has caught up", || site.towpath("history --events").stdout.contains("hold.confirmed"));
    site.towpath("history --events").says("on-call (token): the whole project is suspended").says("sync.resumed");
}

#[test]
fn a_history_that_cannot_be_opened_at_the_start_is_migrated_once_it_can() {
    let mut site = Site::new(&["dev: deployment"]);
    site.run("mkdir -p ../data/history.db").ok();
    let _server = start_without_history(&mut site);
    site.run("rmdir ../data/history.db").ok();
    eventually("it delivers", || site.towpath("sequence pause none").all().contains("no open run"));
}

#[test]
fn a_replica_that_freezes_in_a_transaction_does_not_block_the_next() {
    let mut site = Site::new(&["dev: deployment"]);
    let url = site.use_postgres();
    let sessions = |site: &Site, condition: &str| {
        let sql = format!("SELECT COUNT(*) FROM pg_stat_activity WHERE datname = 'PROJECT' AND {condition}");
        site.run_with(&format!("psql -At {url}"), &sql).ok().stdout.trim().parse::<u32>().unwrap()
    };
    site.start();
    let standby = Background::start(&site, &format!("towpath serve {} {} --listen 127.0.0.1:0", site.url, site.flags));
    standby.await_log("standing by");

    // This lock stops the server inside its transaction, after it has written the tag and the run.
    let mut psql = site.command(&format!("psql -q {url}")).stdin(Stdio::piped()).spawn().unwrap();
    psql.stdin.as_mut().unwrap().write_all(b"BEGIN; LOCK events IN SHARE MODE;\n").unwrap();
    eventually("the table is locked", || sessions(&site, "state = 'idle in transaction' AND query ~ '^LOCK'") == 1);
    site.tag("1.0.0");
    eventually("the server waits", || sessions(&site, "wait_event_type = 'Lock'") == 1);
    site.server().signal(Signal::STOP);
    drop(psql.stdin.take());
    psql.wait().unwrap();
    eventually("it is idle in its transaction", || sessions(&site, "state = 'idle in transaction'") == 1);

    eventually("the standby delivers", || site.live("dev") == "1.0.0");
}

#[test]
fn a_server_that_starts_while_git_is_away_goes_on_from_the_last_applied_commit_and_from_no_older_one() {
    let site = Site::new(&["dev: deployment"]);
    let serve = |data: &str| {
        let line = format!("towpath serve {} {} --listen 127.0.0.1:0 --data-dir ../{data}", site.url, site.flags);
        Background::start(&site, &line)
    };
    site.tag("1.0.0");
    site.pin("dev", "web", "1.0.0");
    site.service("store", &[config_map("store", "old")]);
    site.push();
    let mut server = serve("stale");
    eventually("it is synced", || site.value("store") == "old" && site.live("dev") == "1.0.0");
    server.terminate();
    site.service("store", &[config_map("store", "new")]);
    site.push();
    let mut server = serve("current");
    eventually("the commit is applied", || site.value("store") == "new");
    server.terminate();
    site.run("mv ../remote.git ../away.git").ok();

    let stale = serve("stale");
    stale.await_log("the last one applied");
    assert_eq!(stale.probe("/readyz"), 503);
    assert_eq!(site.value("store"), "new");
    drop(stale);

    site.kubectl("delete configmap web store").ok();
    let _server = serve("current");
    eventually("drift is repaired", || site.value("store") == "new" && site.live("dev") == "1.0.0");
    site.status().says("cannot fetch");

    site.run("mv ../away.git ../remote.git").ok();
    site.tag("1.1.0");
    eventually("a new version is delivered", || site.live("dev") == "1.1.0");
}

#[test]
fn a_standby_that_has_lost_git_does_not_undo_what_the_holder_applied() {
    let mut site = Site::new(&["dev: deployment"]);
    site.service("store", &[config_map("store", "old")]);
    site.push();
    site.start();
    site.run("ln -s remote.git ../link.git").ok();
    let url = site.url.replace("remote.git", "link.git");
    let standby = Background::start(&site, &format!("towpath serve {url} {} --listen 127.0.0.1:0", site.flags));
    standby.await_log("standing by");
    site.run("rm ../link.git").ok();
    standby.await_log("cannot fetch");
    site.service("store", &[config_map("store", "new")]);
    site.push();
    eventually("the commit is applied", || site.value("store") == "new");

    site.server_mut().terminate();
    standby.await_log("the last one applied");
    assert_eq!(site.value("store"), "new");

    site.run("ln -s remote.git ../link.git").ok();
    site.kubectl("delete configmap store").ok();
    eventually("it takes over once it has Git", || site.value("store") == "new");
}
