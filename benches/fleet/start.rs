//! Measures what `towpath-start` costs a container: its size, its memory at rest, and the time that it adds to a start.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::table::Table;
use crate::{Result, sorted};

const STARTS: usize = 100;
const FILES: usize = 5;
/// This daemon prints a line once it runs, and ends when its input is closed.
const DAEMON: &str = "echo up; exec cat";

pub fn measure(towpath: &Path, table: &mut Table) -> Result<()> {
    let Some(program) = std::env::var_os("TOWPATH_BENCH_START") else {
        eprintln!("bench: towpath-start runs only on Linux");
        return Ok(());
    };
    let folder = tempfile::tempdir()?;
    let config = folder.path().join("config");
    write_repository(folder.path())?;
    mount(towpath, folder.path(), &config)?;

    let through_start = || start(Command::new(&program).args(["run", "app"]).args([&config, folder.path()]));
    let directly = || start(Command::new("/bin/sh").args(["-c", DAEMON]));
    let added = sorted((0..STARTS).map(|_| Ok(finish(through_start()?)? - finish(directly()?)?)))?;
    let running = through_start()?;
    std::thread::sleep(Duration::from_secs(2));
    let status = fs::read_to_string(format!("/proc/{}/status", running.0.id()))?;
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next());
    let resident: f64 = resident.ok_or("towpath-start has ended")?.parse()?;
    finish(running)?;

    let size = fs::metadata(&program)?.len() as f64 / f64::from(1 << 20);
    let resident = resident / 1024.0;
    let ours = format!("{size:.1} MiB, {resident:.1} MiB");
    table.add("`towpath-start`: size, and memory at rest", &ours, "", "each under 5 MiB", size.max(resident) < 5.0);
    table.latency("`towpath-start`: added to a start", &added, 0.05);
    Ok(())
}

fn write_repository(folder: &Path) -> Result<()> {
    let keys: Vec<String> = (0..FILES).map(|number| format!("f{number}")).collect();
    let files: String = keys
        .iter()
        .map(|key| format!("  {key}: {{path: {}/out/{key}, content: app.j2}}\n", folder.display()))
        .collect();
    let definition =
        format!("service:\n  name: app\n  daemon: {{command: '{DAEMON}', files: {keys:?}}}\nfiles:\n{files}");
    let template = "option = {{ app.name }} at {{ address('app', app.port) }}\n".repeat(100);
    let shipyard =
        "apiVersion: spec.keptn.sh/0.2.3\nkind: Shipyard\nmetadata: {name: fleet}\nspec: {stages: [{name: dev}]}";
    for (path, text) in [
        ("shipyard.yaml", shipyard),
        ("stages/dev/app/metadata.yaml", "version: HEAD"),
        ("services/app/service/app.yaml", &definition),
        ("services/app/service/files/app.j2", &template),
        ("services/app/service/files/defaults.yaml", "configs: {app: {name: app, port: 80}}"),
    ] {
        let path = folder.join(".keptn").join(path);
        fs::create_dir_all(path.parent().ok_or("no parent")?)?;
        fs::write(path, text)?;
    }
    Ok(())
}

/// Lays the rendered ConfigMaps out as the kubelet would.
fn mount(towpath: &Path, repository: &Path, config: &Path) -> Result<()> {
    let output =
        Command::new(towpath).args(["render", "-o", "json"]).arg(repository).stderr(Stdio::inherit()).output()?;
    let list: Value = serde_json::from_slice(&output.stdout)?;
    fs::create_dir(config)?;
    for object in list["items"].as_array().into_iter().flatten() {
        for (key, text) in object["data"].as_object().into_iter().flatten() {
            fs::write(config.join(key), text.as_str().unwrap_or(""))?;
        }
    }
    Ok(())
}

/// Starts the command, and returns the process with the seconds until the daemon's first line.
fn start(command: &mut Command) -> Result<(Child, f64)> {
    let started = Instant::now();
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let mut line = String::new();
    BufReader::new(child.stdout.as_mut().ok_or("no output")?).read_line(&mut line)?;
    if line == "up\n" { Ok((child, started.elapsed().as_secs_f64())) } else { Err("the daemon did not start".into()) }
}

fn finish((mut child, seconds): (Child, f64)) -> Result<f64> {
    child.wait()?;
    Ok(seconds)
}
