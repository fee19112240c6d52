//! Measures claims on a warm pool, made one after another while the pool refills.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use crate::Result;
use crate::harness::{Bench, Server};
use crate::table::Table;

const CLAIMS: usize = 40;
const MODULE: &str = "resource \"terraform_data\" \"it\" {}\noutput \"id\" { value = terraform_data.it.id }\n";

pub fn measure(bench: &Bench, table: &mut Table) -> Result<()> {
    eprintln!("bench: pools");
    let head = "apiVersion: towpath.dev/v1alpha1\nkind:";
    let spec = format!("{{minimumAvailable: {CLAIMS}, maximum: {}, terraformModulePath: module}}", CLAIMS * 2);
    bench.write("module/main.tf", MODULE)?;
    bench.write(
        ".keptn/shipyard.yaml",
        "apiVersion: spec.keptn.sh/0.2.3\nmetadata: {name: fleet}\nspec: {stages: [{name: dev}]}\n",
    )?;
    bench.write(
        ".keptn/cluster-classes/warm.yaml",
        &format!("{head} ClusterClass\nmetadata: {{name: warm, namespace: default}}\nspec: {spec}\n"),
    )?;
    let server = bench.serve(".", "--terraform-runner local")?;
    bench.await_output("the pool", "kubectl get clusterclass warm -o jsonpath={.status.available}", |ready| {
        ready == CLAIMS.to_string()
    })?;

    let mut watch = Server(bench.command("kubectl get secrets --watch -o name").stdout(Stdio::piped()).spawn()?);
    let lines = BufReader::new(watch.0.stdout.take().ok_or("no output")?).lines();
    let (sender, seen) = mpsc::channel();
    std::thread::spawn(move || {
        for line in lines.map_while(std::io::Result::ok) {
            if sender.send((line, Instant::now())).is_err() {
                break;
            }
        }
    });
    let mut times = Vec::new();
    for name in (0..CLAIMS).map(|number| format!("job-{number}")) {
        bench.write(
            "claim.yaml",
            &format!("{head} ClusterClaim\nmetadata: {{name: {name}}}\nspec: {{secret: {name}}}\n"),
        )?;
        bench.output("kubectl create --validate=false -f claim.yaml")?;
        let made = Instant::now();
        let wanted = format!("secret/{name}");
        let found =
            std::iter::from_fn(|| seen.recv_timeout(Duration::from_secs(60)).ok()).find(|(line, _)| *line == wanted);
        times.push(found.ok_or("a claim got no Secret")?.1.saturating_duration_since(made).as_secs_f64());
    }
    times.sort_by(f64::total_cmp);
    table.latency("claim to Secret", &times, 0.25);
    // No runner may outlive the cluster.
    bench.await_output("the refill", "kubectl get clusterclass warm -o jsonpath={.status.available}", |ready| {
        ready == CLAIMS.to_string()
    })?;
    drop(server);
    Ok(())
}
