//! Measures how costs grow with ten times the services, the tags or the history.

use std::fmt::Write;
use std::time::Instant;

use sqlx::{Connection, SqliteConnection};

use crate::Result;
use crate::delivery::DeliveryProject;
use crate::floor::Floor;
use crate::harness::{Bench, Cost};
use crate::table::{Table, seconds};

const MAX_GROWTH_FACTOR: f64 = 12.0;
const TAGGED_SERVICES: usize = 100;

fn compare(table: &mut Table, work: &str, large: Cost, small: Cost) {
    let show = |cost: Cost| format!("{}, {:.0} MiB", seconds(cost.seconds), cost.mebibytes);
    let time = large.seconds / small.seconds;
    let memory = large.mebibytes / small.mebibytes;
    let ours = format!("{}: {time:.1}×, {memory:.1}×", show(large));
    table.add(
        work,
        &ours,
        &format!("a tenth: {}", show(small)),
        &format!("at most {MAX_GROWTH_FACTOR}×"),
        time.max(memory) <= MAX_GROWTH_FACTOR,
    );
}

fn compare_times(table: &mut Table, work: &str, large: f64, small: f64) {
    let ours = format!("{}: {:.1}×", seconds(large), large / small);
    table.add(
        work,
        &ours,
        &format!("a tenth: {}", seconds(small)),
        &format!("at most {MAX_GROWTH_FACTOR}×"),
        large / small <= MAX_GROWTH_FACTOR,
    );
}

struct Fleet {
    first_sync: Cost,
    plan: Cost,
    floor: f64,
}

pub fn services(count: usize, table: &mut Table) -> Result<()> {
    let measure = |services| -> Result<Fleet> {
        eprintln!("bench: {services} services");
        let mut bench = Bench::new(services)?;
        bench.write_repository()?;
        let first_sync = bench.run("towpath sync --timeout 2h")?;
        bench.settle()?;
        let plan = bench.median(5, "towpath plan --exit-code")?;
        let floor = Floor::copy_from(&bench.api)?;
        bench.renew_cluster()?;
        Ok(Fleet { first_sync, plan, floor: floor.time(&bench.api)? })
    };
    let small = measure(count)?;
    let large = measure(10 * count)?;
    for (work, large, small) in
        [("`plan`", large.plan, small.plan), ("first `sync`", large.first_sync, small.first_sync)]
    {
        compare(table, &format!("{} services: {work}", 10 * count), large, small);
        compare_times(table, "its own processor time", large.processor_seconds, small.processor_seconds);
    }
    compare_times(table, "the floor", large.floor, small.floor);
    Ok(())
}

pub fn past(table: &mut Table) -> Result<()> {
    compare(table, "10000 tags: start, and deliver one more", with_tags(10_000)?, with_tags(1_000)?);
    compare(table, "100000 runs: start, deliver, and search them", with_runs(100_000)?, with_runs(10_000)?);
    Ok(())
}

/// Measures a server with no cache and no database, on a repository that has each tag on a commit of its own.
fn with_tags(count: usize) -> Result<Cost> {
    eprintln!("bench: {count} tags");
    let bench = Bench::new(1)?;
    let project = DeliveryProject::new(&bench)?;
    let mut stream = "reset refs/heads/main\nfrom refs/remotes/origin/main\n\n".to_owned();
    for (name, minor) in (0..count).map(|tag| (format!("old-{}", tag % TAGGED_SERVICES), tag / TAGGED_SERVICES)) {
        let object = format!("apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: {name}}}\ndata: {{it: '{minor}'}}\n");
        writeln!(
            stream,
            "commit refs/heads/main\nmark :1\ncommitter bench <bench@localhost> 1700000000 +0000\ndata 0"
        )?;
        writeln!(stream, "M 644 inline .keptn/services/{name}/manifests/it.yaml\ndata {}\n{object}", object.len())?;
        writeln!(stream, "reset refs/tags/{name}-1.{minor}.0\nfrom :1\n")?;
    }
    bench.write("stream", &stream)?;
    let stream = std::fs::File::open(bench.folder.path().join("stream"))?;
    let status = bench.command("git fast-import --quiet").stdin(stream).status()?;
    if !status.success() {
        return Err("no import".into());
    }
    for line in ["reset -q --hard", "pack-refs --all", "push -q --tags origin main", "-C remote.git gc -q"] {
        bench.git(line)?;
    }
    start_and_deliver(&bench, &project, 1, &[])
}

/// Measures a server whose SQLite history is filled with copies of one delivery's runs and events.
fn with_runs(count: i64) -> Result<Cost> {
    eprintln!("bench: {count} runs");
    let bench = Bench::new(1)?;
    let project = DeliveryProject::new(&bench)?;
    start_and_deliver(&bench, &project, 1, &[])?;
    bench.api.runtime.block_on(async {
        let url = format!("sqlite://{}/data/history.db", bench.folder.path().display());
        let mut database = SqliteConnection::connect(&url).await?;
        for copy in [
            "WITH RECURSIVE new(n) AS (SELECT 4 UNION ALL SELECT n + 1 FROM new WHERE n < $1)
             INSERT INTO runs SELECT project, n, 'r' || n, 'c' || n, stage, service, version, finished,
               json_set(body, '$.number', n, '$.id', 'r' || n, '$.context', 'c' || n)
             FROM new JOIN runs ON number = 1 + n % 3",
            "WITH RECURSIVE new(n) AS (SELECT 1000 UNION ALL SELECT n + 1 FROM new WHERE n < 5 * $1)
             INSERT INTO events SELECT project, n, happened, json_set(body, '$.number', n)
             FROM new JOIN events ON number = 1 + n % 5",
        ] {
            sqlx::query(copy).bind(count).execute(&mut database).await?;
        }
        database.close().await
    })?;
    start_and_deliver(&bench, &project, 2, &["--service app-0", "--stage b", "--version 9.9.9", "--events"])
}

fn start_and_deliver(bench: &Bench, project: &DeliveryProject, version: usize, searches: &[&str]) -> Result<Cost> {
    let started = Instant::now();
    let server = project.serve()?;
    let mut seconds = started.elapsed().as_secs_f64() + project.deliver(1, version)?.0;
    for search in searches {
        seconds += bench.run(&format!("towpath history --server {} {search}", bench.address))?.seconds;
    }
    Ok(Cost { seconds, mebibytes: server.mebibytes("VmHWM")?, processor_seconds: server.processor_seconds()? })
}
