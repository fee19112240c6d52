//! Measures how soon a request to run a workflow is answered, while earlier runs are still being started.

use crate::harness::Bench;
use crate::table::Table;
use crate::{Result, sorted};

const RUNS: usize = 200;

pub fn measure(bench: &Bench, table: &mut Table) -> Result<()> {
    eprintln!("bench: workflows");
    bench.write_repository()?;
    bench.write(".keptn/workflows/test.yaml", "steps: [{name: check, image: 'busybox:1.35', script: 'true'}]\n")?;
    let address = bench.address;
    let _server = bench.serve(".", "")?;
    bench.await_server()?;
    bench.api.await_quiet()?;
    let start = |run: usize| {
        let body = format!(r#"{{"workflow":"test","stage":"dev","service":"app-{}"}}"#, run % bench.services);
        let url = format!("http://{address}/api/v1/projects/fleet/workflows");
        let seconds = bench.output(&format!(
            "curl -fsS --max-time 60 -o /dev/null -w %{{time_total}} -H x-token:bench --json {body} {url}"
        ))?;
        Ok(seconds.parse()?)
    };
    table.latency("starting a workflow", &sorted((0..RUNS).map(start))?, 0.1);
    Ok(())
}
