//! Measures the delivery of tags through three automatic stages, from a repository that is polled.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use serde_json::Value;

use crate::harness::{Bench, Server};
use crate::repository::objects;
use crate::table::{Table, seconds};
use crate::{Result, sorted};

const SHIPYARD: &str = "apiVersion: spec.keptn.sh/0.2.3
metadata: {name: fleet}
spec:
  stages:
  - {name: a, sequences: [{name: delivery, tasks: [{name: deployment}]}]}
  - {name: b, sequences: [{name: delivery, tasks: [{name: deployment}], triggeredOn: [{event: a.delivery.finished}]}]}
  - {name: c, sequences: [{name: delivery, tasks: [{name: deployment}], triggeredOn: [{event: b.delivery.finished}]}]}
";

pub struct DeliveryProject<'a> {
    bench: &'a Bench,
    url: String,
    _remote: Server,
}

impl<'a> DeliveryProject<'a> {
    pub fn new(bench: &'a Bench) -> Result<Self> {
        let (url, _remote) = bench.start_remote()?;
        let project = Self { bench, url, _remote };
        bench.write(".keptn/shipyard.yaml", SHIPYARD)?;
        project.commit(1, 0)?;
        bench.git("push -q origin main")?;
        Ok(project)
    }

    /// Starts a server, and returns once that server holds the project.
    pub fn serve(&self) -> Result<Server> {
        let server = self.bench.serve(&self.url, "--interval 100ms")?;
        let ask = format!("curl -sS --max-time 60 http://{}/readyz", self.bench.address);
        self.bench.poll(Duration::from_millis(20), "the server", &ask, |state| state.starts_with("reconciling"))?;
        Ok(server)
    }

    /// Commits a version of the services. They have no Ingress, because nothing here would make one healthy.
    fn commit(&self, services: usize, version: usize) -> Result<()> {
        for name in (0..services).map(|number| format!("app-{number}")) {
            let text = objects(&name).split("---\n").take(3).collect::<Vec<_>>().join("---\n");
            self.bench.write(
                &format!(".keptn/services/{name}/manifests/app.yaml"),
                &text.replace("8080", &(8000 + version).to_string()),
            )?;
        }
        self.bench.commit()
    }

    /// Delivers a version. Returns the seconds from the start of the push until the last stage has passed, and the
    /// number of commits that the delivery made.
    pub fn deliver(&self, services: usize, version: usize) -> Result<(f64, usize)> {
        self.commit(services, version)?;
        for number in 0..services {
            self.bench.git(&format!("tag app-{number}-{version}.0.0"))?;
        }
        let started = Utc::now();
        self.bench.git(&format!("push -q origin main tag app-*-{version}.0.0"))?;
        let history = format!(
            "towpath history -o json --limit 500 --stage c --version {version}.0.0 --server {}",
            self.bench.address
        );
        self.bench.await_output("the last stage", &history, |runs| {
            runs.matches("\"state\": \"finished\"").count() == services * 2
        })?;
        let page: Value = serde_json::from_str(&self.bench.output(&history)?)?;
        let ends = page["runs"].as_array().into_iter().flatten().map(|run| {
            let finished = run["finished"].as_str()?;
            if run["result"] != "pass" {
                return None;
            }
            finished.parse::<DateTime<Utc>>().ok()
        });
        let end = ends.collect::<Option<Vec<_>>>().and_then(|ends| ends.into_iter().max()).ok_or("a run failed")?;
        self.bench.git("pull -q --ff-only origin main")?;
        Ok(((end - started).as_seconds_f64(), self.bench.git("rev-list --count ORIG_HEAD..HEAD")?.trim().parse()?))
    }

    /// Triggers a delivery on a new connection, and returns the seconds until the answer.
    fn trigger(&self, number: usize) -> Result<f64> {
        let body = format!(r#"{{"service": "app-{number}", "version": "1.0.0"}}"#);
        let started = Instant::now();
        let mut stream = TcpStream::connect(self.bench.address)?;
        stream.set_read_timeout(Some(Duration::from_secs(60)))?;
        let head = format!(
            "POST /api/v1/projects/fleet/deliveries HTTP/1.0\r\nx-token: bench\r\ncontent-length: {}",
            body.len()
        );
        stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes())?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer)?;
        if answer.contains(" 202 ") { Ok(started.elapsed().as_secs_f64()) } else { Err(answer.into()) }
    }
}

pub fn measure(bench: &Bench, table: &mut Table) -> Result<()> {
    eprintln!("bench: delivery");
    let project = DeliveryProject::new(bench)?;
    let _server = project.serve()?;
    let (all_at_once, commits) = project.deliver(bench.services, 1)?;
    let one = sorted((2..7).map(|version| Ok(project.deliver(1, version)?.0)))?;
    table.under("one tag through three stages", one[one.len() / 2], 3.0);
    let pins = bench.services * 3;
    let ours = format!("{}, {pins} pins in {commits} commits", seconds(all_at_once));
    let work = format!("{} new services at once through them", bench.services);
    table.add(&work, &ours, "", "4 pins or more to a commit", commits * 4 <= pins);
    table.latency("a trigger's answer", &sorted((0..bench.services).map(|number| project.trigger(number)))?, 0.1);
    Ok(())
}
