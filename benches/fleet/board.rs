//! Measures how soon the console's board is usable in Chromium, with thousands of services in each of four stages.

use serde_json::{Value, json};

use crate::harness::Bench;
use crate::table::Table;
use crate::{Result, sorted};

const STAGES: [&str; 4] = ["dev", "test", "staging", "production"];
const ROUNDS: usize = 60;

fn write_repository(bench: &Bench, services: usize) -> Result<()> {
    let stage = |(index, name): (usize, &&str)| {
        let before = STAGES[..index].last().map(|before| json!({"event": format!("{before}.delivery.finished")}));
        let delivery =
            json!({"name": "delivery", "triggeredOn": Vec::from_iter(before), "tasks": [{"name": "deployment"}]});
        json!({"name": name, "sequences": [delivery]})
    };
    let spec = json!({"stages": STAGES.iter().enumerate().map(stage).collect::<Value>()});
    let shipyard =
        json!({"apiVersion": "spec.keptn.sh/0.2.3", "kind": "Shipyard", "metadata": {"name": "fleet"}, "spec": spec});
    bench.write(".keptn/shipyard.yaml", &shipyard.to_string())?;
    for name in (0..services).map(|number| format!("app-{number}")) {
        let object = format!("apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: {name}}}\n");
        bench.write(&format!(".keptn/services/{name}/manifests/app.yaml"), &object)?;
        for stage in STAGES {
            bench.write(&format!(".keptn/stages/{stage}/{name}/metadata.yaml"), "version: HEAD\n")?;
        }
    }
    bench.commit()
}

pub fn measure(bench: &Bench, table: &mut Table) -> Result<()> {
    eprintln!("bench: board");
    let services = bench.services / STAGES.len();
    write_repository(bench, services)?;
    let address = bench.address;
    let _server = bench.serve(&format!("file://{}", bench.folder.path().display()), "")?;
    let ask = format!("curl -fsS --max-time 60 -H x-token:bench http://{address}/api/v1/projects/fleet/board?limit=1");
    bench.await_output("every service to be in sync", &ask, |board| {
        serde_json::from_str::<Value>(board).is_ok_and(|board| {
            board["total"] == services && board["marks"] == json!({}) && board["problems"] == json!([])
        })
    })?;

    for (work, query) in [("the first page", "page=1"), ("the last page", "page=1000000"), ("a search", "search=app-1")]
    {
        let mut browser = bench.command("node");
        browser.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/browser/time-board.js")).args([query; ROUNDS]);
        let output = browser.env("TOWPATH_SERVER", format!("http://{address}")).output()?;
        if !output.status.success() {
            return Err(format!("the browser failed: {:.2000}", String::from_utf8_lossy(&output.stderr)).into());
        }
        let times = sorted(String::from_utf8(output.stdout)?.lines().map(|line| Ok(line.parse::<f64>()? / 1000.0)))?;
        table.latency(&format!("the board of {} staged services: {work}", bench.services), &times, 0.5);
    }
    Ok(())
}
