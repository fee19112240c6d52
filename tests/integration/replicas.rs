//! Tests several replicas of the server that share one Postgres database.

use rustix::process::Signal;

use crate::support::*;

struct Replica {
    server: Background,
    address: String,
}

impl Replica {
    fn start(host: &Host, name: &str) -> Self {
        let address = free_address();
        Self { server: host.launch(name, &format!("--listen {address} --peer-url http://{address}")), address }
    }

    fn holds(&self, site: &Site) -> bool {
        site.run(&format!("curl -s --max-time 5 http://{}/readyz", self.address))
            .stdout
            .contains(&site.fill("reconciling project PROJECT\n"))
    }
}

#[test]
fn projects_spread_any_replica_answers_and_one_that_was_paused_writes_no_more() {
    let mut sites = [Site::new(&["dev: deployment"]), Site::new(&["dev: deployment"])];
    let mut host = Host::new(&[sites[0].entry(""), sites[1].entry("")], "");
    host.world.set("TOWPATH_DATABASE_URL", sites[0].use_postgres());
    let first = Replica::start(&host, "first");
    eventually("the first has both", || sites.iter().all(|site| first.holds(site)));
    let second = Replica::start(&host, "second");
    eventually("each has one", || {
        sites.iter().any(|site| first.holds(site)) && sites.iter().any(|site| second.holds(site))
    });
    let site = sites.iter_mut().find(|site| first.holds(site)).unwrap();
    site.world.set("TOWPATH_SERVER", &second.address);
    site.world.set("TOWPATH_PROJECT", site.project.clone());
    site.tag("1.0.0");
    site.await_run("dev delivery 1.0.0", "pass");
    eventually("a request is passed on", || site.towpath("deploy web 1.0.0 --wait").code == Some(0));

    first.server.signal(Signal::STOP);
    // This command changes nothing, in case the first replica carries it out when it wakes.
    let passed_on = Background::start(site, "towpath token revoke nobody");
    site.kubectl("delete configmap web").ok();
    eventually("the second takes over", || second.holds(site));
    passed_on.await_log("gave no answer, and has been replaced");
    site.tag("1.1.0");
    site.await_run("dev delivery 1.1.0", "pass");
    let before = site.get("configmap/web");
    let logged = first.server.log().len();
    first.server.signal(Signal::CONT);
    eventually("the first has noticed", || first.server.log()[logged..].contains("lost Lease"));
    assert_eq!(site.get("configmap/web"), before);

    eventually("it gets its project back", || first.holds(site));
    drop(first);
    eventually("the second takes over again", || second.holds(site));
    assert_eq!((site.live("dev"), site.runs("--version 1.1.0").len()), ("1.1.0".into(), 1));
}
