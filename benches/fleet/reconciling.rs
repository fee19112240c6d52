//! Compares one-off commands with kubectl, Helm and the floor. Each side has a cluster of its own.

use crate::floor::Floor;
use crate::harness::Bench;
use crate::repository::{SHIPYARD, objects};
use crate::table::{Table, seconds};
use crate::{NAMESPACE, Result, sorted};

const CHARTS: usize = 200;
const ROUNDS: usize = 5;

/// This holds the seconds that one side of the comparison takes on a fresh cluster.
#[derive(Debug)]
struct Side {
    first_apply: f64,
    comparison: f64,
    repeated_apply: f64,
}

/// A machine's speed can halve for minutes, so each time is compared only with those of its own round.
#[derive(Debug)]
struct Round {
    towpath: Side,
    recording: f64,
    writes: f64,
    floor: f64,
    kubectl: Side,
}

fn one_round(bench: &mut Bench) -> Result<Round> {
    let first_apply = bench.time(1, "towpath sync --timeout 30m")?;
    let recording = bench.settle()?;
    let comparison = bench.time(5, "towpath plan --exit-code")?;
    let writes = bench.api.writes()?;
    let towpath = Side { first_apply, comparison, repeated_apply: bench.time(5, "towpath sync")? };
    let writes = bench.api.writes()? - writes;
    let floor = Floor::copy_from(&bench.api)?;

    bench.renew_cluster()?;
    let floor = floor.time(&bench.api)?;

    bench.renew_cluster()?;
    bench.output(&format!("kubectl create namespace {NAMESPACE}"))?;
    let time = |verb: &str| bench.time(1, &format!("kubectl -n {NAMESPACE} {verb} --server-side -f all.yaml"));
    let first_apply = time("apply")?;
    bench.api.await_quiet()?;
    let kubectl = Side { first_apply, comparison: time("diff")?, repeated_apply: time("apply")? };
    Ok(Round { towpath, recording, writes, floor, kubectl })
}

pub fn beside_kubectl(services: usize, table: &mut Table) -> Result<()> {
    let mut bench = Bench::new(services)?;
    bench.write_repository()?;
    let mut rounds = Vec::new();
    for number in 0..ROUNDS {
        if number > 0 {
            bench.renew_cluster()?;
        }
        let round = one_round(&mut bench)?;
        eprintln!("bench: {round:.2?}");
        rounds.push(round);
    }
    let median = |of: &dyn Fn(&Round) -> f64| {
        let mut values: Vec<_> = rounds.iter().map(of).collect();
        values.sort_by(f64::total_cmp);
        values[ROUNDS / 2]
    };
    let time = |of: &dyn Fn(&Round) -> f64| seconds(median(of));

    let to_floor = median(&|round| round.towpath.first_apply / round.floor);
    let to_kubectl = median(&|round| round.towpath.first_apply / round.kubectl.first_apply);
    let floor_to_kubectl = median(&|round| round.floor / round.kubectl.first_apply);
    table.add(
        "first `sync`",
        &format!("{}, {to_floor:.2}× the floor, {to_kubectl:.2}× kubectl", time(&|round| round.towpath.first_apply)),
        &format!(
            "the floor: {}, {floor_to_kubectl:.2}× kubectl; `kubectl apply`: {}",
            time(&|round| round.floor),
            time(&|round| round.kubectl.first_apply)
        ),
        "1.15× the floor, and ahead of kubectl if that is",
        to_floor <= 1.15 && (to_kubectl < 1.0 || floor_to_kubectl >= 1.0),
    );
    table.add("the next `sync`, which records their health", &time(&|round| round.recording), "", "none set", true);
    let mut race = |work: &str, peer: &str, of: fn(&Side) -> f64, goal: f64| {
        let ours = median(&|round| of(&round.towpath));
        let lead = median(&|round| of(&round.kubectl) / of(&round.towpath));
        table.race(work, ours, (peer, median(&|round| of(&round.kubectl))), (lead, goal));
    };
    race("`plan`, nothing changed", "`kubectl diff`", |side| side.comparison, 25.0);
    race("`sync`, nothing changed", "`kubectl apply`", |side| side.repeated_apply, 15.0);
    let writes: f64 = rounds.iter().map(|round| round.writes).sum();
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
    let ours = ours[2];
    let theirs = each("upgrade")?;
    table.race("`sync` of 200 charts, one changed", ours, ("`helm upgrade` on each", theirs), (theirs / ours, 25.0));
    Ok(())
}
