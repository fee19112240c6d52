//! One-off commands, beside kubectl, Helm and the floor. Each side has a cluster of its own.

use crate::floor::Floor;
use crate::harness::Bench;
use crate::repository::{SHIPYARD, objects};
use crate::table::{Table, seconds};
use crate::{NAMESPACE, Result, sorted};

const CHARTS: usize = 200;
const FIRST_SYNCS: usize = 5;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn beside_kubectl(services: usize, table: &mut Table) -> Result<()> {
    let mut bench = Bench::new(services)?;
    bench.write_repository()?;
    let (sync, apply) =
        ("towpath sync --timeout 30m", format!("kubectl -n {NAMESPACE} apply --server-side -f all.yaml"));
    let mut syncs = vec![bench.time(1, sync)?];
    let recording = bench.settle()?;
    let plan = bench.time(9, "towpath plan --exit-code")?;
    let writes = bench.api.writes()?;
    let second_sync = bench.time(9, "towpath sync")?;
    let (writes, floor) = (bench.api.writes()? - writes, Floor::copy_from(&bench.api)?);

    // A machine's speed can halve for minutes, so each time is compared only with one taken soon after it.
    let (mut floors, mut applies, mut diff, mut second_apply) = (Vec::new(), Vec::new(), 0.0, 0.0);
    for round in 0..FIRST_SYNCS {
        if round > 0 {
            bench.renew_cluster()?;
            syncs.push(bench.time(1, sync)?);
        }
        bench.renew_cluster()?;
        floors.push(floor.time(&bench.api)?);
        bench.renew_cluster()?;
        bench.output(&format!("kubectl create namespace {NAMESPACE}"))?;
        applies.push(bench.time(1, &apply)?);
        if round == 0 {
            bench.api.await_quiet()?;
            diff = bench.time(1, &format!("kubectl -n {NAMESPACE} diff --server-side -f all.yaml"))?;
            second_apply = bench.time(1, &apply)?;
        }
    }
    eprintln!("bench: first syncs {syncs:.1?}, floors {floors:.1?}, applies {applies:.1?}");
    let ratio =
        |ours: &[f64], theirs: &[f64]| median(ours.iter().zip(theirs).map(|(our, their)| our / their).collect());
    let (to_floor, to_kubectl) = (ratio(&syncs, &floors), ratio(&syncs, &applies));
    let is_met = to_floor <= 1.15 && (to_kubectl < 1.0 || ratio(&floors, &applies) >= 1.0);
    let ours = format!("{}, {to_floor:.2}× the floor, {to_kubectl:.2}× kubectl", seconds(median(syncs)));
    let beside = format!("the floor: {}; `kubectl apply`: {}", seconds(median(floors)), seconds(median(applies)));
    table.add("first `sync`", &ours, &beside, "1.15× the floor, and ahead of kubectl if that is", is_met);
    table.add("the next `sync`, which records their health", &seconds(recording), "", "none set", true);
    table.race("`plan`, nothing changed", plan, ("`kubectl diff`", diff), 25.0);
    table.race("`sync`, nothing changed", second_sync, ("`kubectl apply`", second_apply), 15.0);
    table.add("its writes, Leases aside", &writes.to_string(), "", "none", writes == 0.0);
    Ok(())
}

pub fn beside_helm(table: &mut Table) -> Result<()> {
    let mut bench = Bench::new(CHARTS)?;
    let names = || (0..CHARTS).map(|number| format!("app-{number}"));
    let set_port = |bench: &Bench, name: &str, port: usize| {
        bench.write(&format!(".keptn/services/{name}/helm/values.yaml"), &format!("port: {port}\n"))
    };
    bench.write(".keptn/shipyard.yaml", SHIPYARD)?;
    for name in names() {
        let chart = format!(".keptn/services/{name}/helm");
        bench.write(&format!("{chart}/Chart.yaml"), &format!("apiVersion: v2\nname: {name}\nversion: 1.0.0\n"))?;
        bench.write(&format!("{chart}/templates/app.yaml"), &objects(&name).replace("8080", " {{ .Values.port }} "))?;
        set_port(&bench, &name, 8080)?;
        bench.write(&format!(".keptn/stages/dev/{name}/metadata.yaml"), "version: HEAD\n")?;
    }
    bench.time(1, "towpath sync --timeout 30m")?;
    bench.settle()?;
    let ours = sorted((0..5).map(|round| {
        set_port(&bench, &format!("app-{round}"), 9090)?;
        bench.time(1, "towpath sync")
    }))?;
    bench.output("towpath plan --exit-code")?;

    bench.renew_cluster()?;
    bench.output(&format!("kubectl create namespace {NAMESPACE}"))?;
    let each = |verb: &str| -> Result<f64> {
        eprintln!("bench: helm {verb}");
        let run = |name| bench.run(&format!("helm {verb} -n {NAMESPACE} {name} .keptn/services/{name}/helm"));
        names().map(|name| Ok(run(name)?.seconds)).sum()
    };
    each("install")?;
    bench.api.await_quiet()?;
    set_port(&bench, "app-0", 9091)?;
    table.race("`sync` of 200 charts, one changed", ours[2], ("`helm upgrade` on each", each("upgrade")?), 25.0);
    Ok(())
}
