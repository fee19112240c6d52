//! Measures the time from a webhook to the plan's comment, on a real Gitea, for a change to one service among many.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::harness::{Bench, Server, sandbox};
use crate::repository::{GIT, objects};
use crate::table::Table;
use crate::{Result, sorted};

const ROUNDS: usize = 20;

struct Review<'a> {
    bench: &'a Bench,
    /// This is the start of a command that calls the repository's API. The caller appends a path.
    api: String,
    push: String,
}

impl Review<'_> {
    /// Returns the seconds that one review takes. Gitea sends no webhook itself, so its queue is no part of the figure.
    fn round(&self, round: usize) -> Result<f64> {
        let bench = self.bench;
        let branch = format!("change-{round}");
        bench.git(&format!("checkout -q -b {branch} main"))?;
        let name = format!("app-{}", round % bench.services);
        let changed = objects(&name).replace("8080", "9090");
        bench.write(&format!(".keptn/services/{name}/manifests/app.yaml"), &changed)?;
        bench.git("commit -qam change")?;
        bench.output(&format!("{} {branch}", self.push))?;
        bench.output(&format!(r#"{}/pulls --json {{"head":"{branch}","base":"main","title":"Change"}}"#, self.api))?;
        bench.await_output("Gitea", &format!("{}/pulls/{}", self.api, round + 1), |pull| {
            pull.contains(r#""mergeable":true"#)
        })?;

        let started = Instant::now();
        bench.output(&format!(
            "curl -fsS --max-time 60 -H x-gitlab-token:bench -d {{}} http://{}/webhook",
            bench.address
        ))?;
        while !bench.output(&format!("{}/issues/{}/comments", self.api, round + 1))?.contains("2 to update") {
            if started.elapsed() > Duration::from_secs(120) {
                return Err("gave up waiting for the comment".into());
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(started.elapsed().as_secs_f64())
    }
}

pub fn measure(bench: &Bench, table: &mut Table) -> Result<()> {
    eprintln!("bench: review");
    let gitea: HashMap<String, String> = sandbox("gitea")?;
    let setting = |name: &str| gitea.get(&format!("TOWPATH_TEST_GITEA_{name}")).ok_or("Gitea did not start");
    let url = setting("URL")?;
    let user = setting("USER")?;
    let token = setting("TOKEN")?;
    let authority = setting("CA")?;
    let remote = format!("{url}/{user}/fleet.git");
    let review = Review {
        bench,
        api: format!("curl -fsS --max-time 60 --cacert {authority} -u {user}:{token} {url}/api/v1/repos/{user}/fleet"),
        push: format!(
            "env GIT_SSL_CAINFO={authority} {GIT} push -q {}",
            remote.replace("://", &format!("://{user}:{token}@"))
        ),
    };
    bench.write_repository()?;
    bench.commit()?;
    bench.output(&format!("{} main", review.push))?;
    bench.output("towpath sync --timeout 30m")?;
    bench.settle()?;

    let mut serve = bench.serve_command(&remote, "--forge gitea --interval 1h");
    let _server = Server(serve.env("TOWPATH_GIT_CA", authority).env("TOWPATH_FORGE_TOKEN", token).spawn()?);
    bench.await_server()?;
    let times = sorted((0..ROUNDS).map(|round| review.round(round)))?;
    table.latency("webhook to a pull request's comment", &times, 2.0);
    Ok(())
}
