//! Deliveries, claims and workflows, while everything that they need fails in turn.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

const FAULTS: usize = 11;
/// How long a fault lasts. It is the fault itself, and no wait for anything.
const OUTAGE: Duration = Duration::from_secs(4);
const LONGER_THAN_A_LEASE: Duration = Duration::from_secs(17);

/// A relay for a URL on loopback, and the URL that leads through it.
fn relayed(url: &str) -> (Relay, String) {
    let port: String = url.split("127.0.0.1:").nth(1).unwrap().chars().take_while(char::is_ascii_digit).collect();
    let relay = Relay::to(port.parse().unwrap());
    let through = url.replace(&format!(":{port}"), &format!(":{}", relay.port));
    (relay, through)
}

/// A small file system as the data folder, where one may be mounted.
struct Volume(std::path::PathBuf);

impl Volume {
    fn mount(world: &World) -> Option<Self> {
        let folder = world.home().join("data");
        std::fs::create_dir(&folder).unwrap();
        let is_mounted = world.run(&format!("mount -t tmpfs -o size=16m tmpfs {}", folder.display())).code == Some(0);
        if !is_mounted {
            skip("only root can make a volume to fill");
            return None;
        }
        Some(Self(folder))
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        let _ = std::process::Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[derive(Default)]
struct Accepted {
    runs: Vec<String>,
    workflows: Vec<String>,
    claims: Vec<String>,
}

impl Accepted {
    /// Whatever is refused, or gets no answer in time, may or may not happen.
    fn ask(&mut self, site: &Site, round: usize) {
        let version = format!("1.{round}.0");
        site.tag(&version);
        let post = |path: &str, body: Value| {
            let flags = format!("-f --max-time 6 -H x-token:{TOKEN} --data-binary @-");
            let answer = site.curl(&flags, &format!("/api/v1/projects/PROJECT/{path}"), &body.to_string()).stdout;
            serde_json::from_str::<Value>(answer.rsplit_once('\n').map_or("", |(body, _)| body)).unwrap_or_default()
        };
        self.runs.extend(
            post("deliveries", json!({"service": "web", "version": version}))["runs"][0]["id"]
                .as_str()
                .map(str::to_owned),
        );
        self.workflows.extend(
            post("workflows", json!({"workflow": "probe", "stage": "dev", "service": "data"}))["id"]
                .as_str()
                .map(str::to_owned),
        );
        let name = format!("claim-{round}");
        let claim = custom_resource(
            "ClusterClaim",
            &format!("name: {name}"),
            &format!("secret: {name}, clusterLabels: {{matchLabels: {{pool: PROJECT}}}}"),
        );
        let made = site.run_with("kubectl -n PROJECT-dev create --request-timeout 3s --validate=false -f -", &claim);
        self.claims.extend((made.code == Some(0)).then_some(name));
    }
}

#[test]
#[ignore = "long"]
fn after_every_fault_the_cluster_equals_git_nothing_is_lost_and_each_request_has_its_outcome() {
    let mut yard = Yard::new();
    let mut site = Forged::new(&["dev: deployment, evaluation {timeframe: 1s}", "prod: deployment"], |site| {
        site.objective("vector(3)");
        site.service("data", &[volume_claim("data", "none"), secret("key", "value: kept")]);
        // This cluster has no node, so each run makes its Pod, and ends by its timeout.
        site.write("workflows/probe.yaml", "steps: [{name: it, image: 'busybox:1.35', script: 'true', timeout: 2s}]\n");
    });
    site.world.kubeconfig = yard.kubeconfig.clone();
    site.world.variables.extend(yard.variables.clone());
    let (git, postgres, prometheus) =
        (relayed(&site.url), relayed(&site.use_postgres()), relayed(&setting("TOWPATH_TEST_PROMETHEUS_URL")));
    site.world.set("TOWPATH_DATABASE_URL", &postgres.1);
    site.world.set("TOWPATH_PROMETHEUS_URL", &prometheus.1);
    site.world.set("TOWPATH_GIT_TOKEN", Gitea::new().token);
    (site.url, site.flags) = (git.1.clone(), "--interval 300ms".to_owned());
    site.kubectl("create namespace PROJECT-dev").ok();
    site.kubectl(&format!("create secret generic variables --from-literal things={}", yard.folder().display())).ok();
    site.write("../module/main.tf", MODULE);
    let class = "minimumAvailable: 1, maximum: 20, terraformModulePath: module, terraformVariablesSecrets: [variables]";
    site.write(
        "cluster-classes/pool.yaml",
        &custom_resource("ClusterClass", "name: pool, namespace: PROJECT-dev, labels: {pool: PROJECT}", class),
    );
    site.push();
    let (volume, mut accepted) = (Volume::mount(&site), Accepted::default());
    site.start();
    eventually("the data is there", || site.has("pvc/data") && site.has("secret/key"));
    let kept = [site.uid("pvc/data"), site.uid("secret/key"), site.uid("namespace/PROJECT-dev")];

    for fault in 0..FAULTS {
        accepted.ask(&site, 2 * fault);
        let mut during = |site: &Site, outage: Duration| {
            accepted.ask(site, 2 * fault + 1);
            std::thread::sleep(outage);
        };
        match fault {
            0 => site.start(),
            1 => {
                site.server().signal(Signal::STOP);
                during(&site, LONGER_THAN_A_LEASE);
                site.server().signal(Signal::CONT);
            }
            // A server that starts again no longer has the versions that the watches go on from.
            2 | 3 => {
                yard.second.set_running(false);
                during(&site, if fault == 2 { OUTAGE } else { LONGER_THAN_A_LEASE });
                yard.second.set_running(true);
            }
            4..7 => {
                let relay = [&git.0, &postgres.0, &prometheus.0][fault - 4];
                relay.set_open(false);
                during(&site, OUTAGE);
                relay.set_open(true);
            }
            7..10 => {
                let _stalled = [&git.0, &postgres.0, &prometheus.0][fault - 7].flow.write().unwrap();
                during(&site, OUTAGE);
            }
            _ => volume.iter().for_each(|Volume(folder)| {
                std::fs::write(folder.join("filling"), vec![0; 32 << 20]).unwrap_err();
                during(&site, OUTAGE);
                std::fs::remove_file(folder.join("filling")).unwrap();
            }),
        }
    }

    site.tag("2.0.0");
    eventually("the last version is through", || site.live("prod") == "2.0.0" && site.runs("--open").is_empty());
    let ended = site.runs("");
    assert!(accepted.runs.iter().all(|id| ended.iter().any(|run| run["id"] == *id.as_str())), "{:?}", accepted.runs);
    for id in &accepted.workflows {
        site.towpath(&format!("logs {id} -f")).fails().says("timed out");
    }
    eventually("each claim is bound", || accepted.claims.iter().all(|name| site.has(&format!("secret/{name}"))));
    let members: std::collections::BTreeSet<String> =
        accepted.claims.iter().map(|name| site.secret_text(name, "path")).collect();
    assert!(
        members.len() == accepted.claims.len() && members.iter().all(|path| std::path::Path::new(path).exists()),
        "{members:?}"
    );
    assert!(accepted.runs.len().min(accepted.workflows.len()).min(accepted.claims.len()) >= 5);
    eventually("no run has left anything", || site.leftovers().is_empty());
    site.pull();
    site.assert_nothing_to_do();
    assert_eq!([site.uid("pvc/data"), site.uid("secret/key"), site.uid("namespace/PROJECT-dev")], kept);
    assert!(site.has("pvc/data"));

    site.kubectl("delete clusterclaims --all").ok();
    site.remove("cluster-classes");
    site.push();
    eventually("the pool is destroyed", || {
        site.get("terraformstates,clusterclasses").is_null() && yard.things().is_empty()
    });
}
