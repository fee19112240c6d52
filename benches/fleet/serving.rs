//! Measures a running server: at rest, after a push, and after someone else changes an object.

use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::{Bench, Server};
use crate::repository::objects;
use crate::table::{Table, p95, seconds};
use crate::{NAMESPACE, Result, sorted};

const IDLE_PERIOD: Duration = Duration::from_secs(60);
const ROUNDS: usize = 60;
const FEW_SERVICES: usize = 10;
/// This pause keeps the work left over from one round from being charged to the next.
const PAUSE_BETWEEN_ROUNDS: Duration = Duration::from_millis(300);

pub fn measure(services: usize, table: &mut Table) -> Result<()> {
    let with_few = {
        let bench = Bench::new(FEW_SERVICES)?;
        let _servers = serve(&bench)?;
        pushes(&bench)?
    };

    let bench = Bench::new(services)?;
    let (server, _remote) = serve(&bench)?;
    at_rest(&bench, &server, table)?;
    let with_many = pushes(&bench)?;
    table.latency("push with a webhook, to applied", &with_many, 0.5);
    let many = p95(&with_many);
    let few = p95(&with_few);
    let beside = format!("with {FEW_SERVICES} services: {}", seconds(few));
    table.add(
        "its p95, as the project grows",
        &format!("{:.2}×", many / few),
        &beside,
        "at most 2×",
        many <= 2.0 * few,
    );
    table.latency("drift, to repaired", &drifts(&bench)?, 0.25);
    Ok(())
}

/// Starts Towpath, and the Git server whose hook calls it.
fn serve(bench: &Bench) -> Result<(Server, Server)> {
    eprintln!("bench: serving {} services", bench.services);
    bench.write_repository()?;
    let (url, remote) = bench.start_remote()?;
    bench.commit()?;
    bench.git("push -q origin main")?;
    let server = bench.serve(&url, "")?;
    let call = format!("curl -fsS --max-time 60 -H x-gitlab-token:bench -d {{}} http://{}/webhook", bench.address);
    bench.write("remote.git/hooks/post-receive", &format!("#!/bin/sh\nexec {call}\n"))?;
    std::fs::set_permissions(
        bench.folder.path().join("remote.git/hooks/post-receive"),
        PermissionsExt::from_mode(0o755),
    )?;
    bench.await_server()?;
    bench.api.await_quiet()?;
    Ok((server, remote))
}

fn at_rest(bench: &Bench, server: &Server, table: &mut Table) -> Result<()> {
    let writes = bench.api.writes()?;
    let before = server.processor_seconds()?;
    std::thread::sleep(IDLE_PERIOD);
    let share = 100.0 * (server.processor_seconds()? - before) / IDLE_PERIOD.as_secs_f64();
    let memory = server.mebibytes("VmRSS")?;
    let writes = bench.api.writes()? - writes;
    let ours = format!("{memory:.0} MiB, {share:.2}% of a core, {writes} writes");
    let is_met = memory < 80.0 && share < 1.0 && writes == 0.0;
    table.add("`serve` at rest", &ours, "", "under 80 MiB and 1%, no write but Leases", is_met);
    Ok(())
}

fn deployments() -> String {
    format!("/apis/apps/v1/namespaces/{NAMESPACE}/deployments")
}

fn container_of<'a>(name: &str, deployment: &'a Value) -> Option<&'a Value> {
    if deployment["metadata"]["name"] != name {
        return None;
    }
    deployment.pointer("/spec/template/spec/containers/0")
}

fn pushes(bench: &Bench) -> Result<Vec<f64>> {
    let changes = bench.api.watch(&deployments())?;
    sorted((0..ROUNDS).map(|round| {
        let name = format!("app-{}", round % bench.services);
        let image = format!("busybox:2.{round}");
        let text = objects(&name).replace("busybox:1.35", &image);
        bench.write(&format!(".keptn/services/{name}/manifests/app.yaml"), &text)?;
        bench.git("commit -qam change")?;
        std::thread::sleep(PAUSE_BETWEEN_ROUNDS);
        let started = Instant::now();
        bench.git("push -q origin main")?;
        let applied = changes.arrival(|object| container_of(&name, object).is_some_and(|it| it["image"] == image))?;
        Ok((applied - started).as_secs_f64())
    }))
}

fn drifts(bench: &Bench) -> Result<Vec<f64>> {
    let changes = bench.api.watch(&deployments())?;
    let patch = json!([{"op": "replace", "path": "/spec/template/spec/containers/0/image", "value": "drift"}]);
    sorted((0..ROUNDS.min(bench.services)).map(|round| {
        let name = format!("app-{round}");
        let path = format!("{}/{name}", deployments());
        let has_drifted = |it: &Value| it["image"] == "drift";
        std::thread::sleep(PAUSE_BETWEEN_ROUNDS);
        let started = Instant::now();
        bench.api.runtime.block_on(bench.api.send("PATCH", &path, "application/json-patch+json", patch.to_string()))?;
        changes.arrival(|object| container_of(&name, object).is_some_and(has_drifted))?;
        let repaired = changes.arrival(|object| container_of(&name, object).is_some_and(|it| !has_drifted(it)))?;
        Ok((repaired - started).as_secs_f64())
    }))
}
