//! Tests `towpath-start` as a local process, on the ConfigMaps and Secrets that `render` prints.

#![cfg(target_os = "linux")]

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command};

use base64::Engine;

use crate::support::*;

/// Returns the command that starts a service whose `service` key holds `body`. It runs in the test's home folder.
fn start_command(world: &World, body: &str) -> Command {
    let file = format!("files: {{conf: {{path: {}/etc/conf, content: conf.j2, perm: '640'}}}}", world.home().display());
    let files =
        [("conf.j2", "{{ key | upper }} on {{ node_name }}"), ("defaults.yaml", "secret_configs: {key: sesame}")];
    world.define("app", &format!("{file}\nservice:\n  name: app\n{body}"), &files);
    for object in world.towpath("render -o json").ok().json()["items"].as_array().unwrap() {
        for (key, value) in object["data"].as_object().into_iter().flatten() {
            let text = value.as_str().unwrap();
            let decoded = || base64::engine::general_purpose::STANDARD.decode(text).unwrap();
            fs::write(world.home().join(key), if object["kind"] == "Secret" { decoded() } else { text.into() })
                .unwrap();
        }
    }
    // Tests in the background or under `nohup` inherit ignored signals, which no shell can trap.
    let mut command = Command::new("env");
    command.args(["--default-signal=INT,HUP", env!("CARGO_BIN_EXE_towpath-start")]);
    command.stderr(fs::File::create(world.home().join("said")).unwrap());
    command.args(["run", "app", ".", "."]).current_dir(world.home()).env("TOWPATH_NODE_NAME", "node-1");
    command.env_remove("KUBERNETES_SERVICE_HOST");
    command
}

fn start(world: &World, body: &str) -> Child {
    start_command(world, body).spawn().unwrap()
}

#[track_caller]
fn exit_code(child: &mut Child) -> Option<i32> {
    eventually("it has ended", || child.try_wait().unwrap().is_some());
    child.wait().unwrap().code()
}

fn send_signal(process: u32, name: &str) {
    run(Command::new("sh").args(["-c", &format!("kill -{name} {process}")]), "").ok();
}

fn read(world: &World, file: &str) -> String {
    fs::read_to_string(world.home().join(file)).unwrap_or_default()
}

#[test]
fn files_and_commands_come_in_order_and_the_daemons_code_is_the_exit_code() {
    let world = World::with_no_cluster();
    let body = "
  pre: ['cat etc/conf >log', \"echo ', pre {{ key }}' >>log\"]
  daemon: {command: 'echo daemon >>log; until [ -e started.app ]; do sleep 0.05; done; exit 5', files: [conf]}
  post: ['until grep -q daemon log; do sleep 0.05; done; [ -e started.app ] || echo post >>log']";
    assert_eq!(start(&world, body).wait().unwrap().code(), Some(5));
    assert_eq!(read(&world, "log"), "SESAME on node-1, pre sesame\ndaemon\npost\n");
    assert_eq!(fs::metadata(world.home().join("etc/conf")).unwrap().permissions().mode() & 0o777, 0o640);

    assert_eq!(start(&world, "  pre: [exit 4]\n  daemon: touch ran").wait().unwrap().code(), Some(4));
    assert_eq!(start(&world, "  daemon: [no-such-program]").wait().unwrap().code(), Some(127));
    assert!(!world.home().join("ran").exists());
}

#[test]
fn signals_get_past_a_shell_and_orphans_are_reaped() {
    for (signal, code) in [("TERM", 15), ("INT", 2)] {
        let world = World::with_no_cluster();
        let script = "trap 'echo reloaded >log' HUP; trap 'exit 15' TERM; trap 'exit 2' INT
            (sh -c 'echo $$ >orphan; exec sleep 600' &); while :; do sleep 0.05; done";
        fs::write(world.home().join("daemon.sh"), script).unwrap();
        let mut child = start(&world, "  daemon: sh daemon.sh; echo went on >log");
        eventually("there is an orphan", || read(&world, "orphan").ends_with('\n'));
        let status = format!("/proc/{}/status", read(&world, "orphan").trim());
        eventually("it is adopted", || read(&world, &status).contains(&format!("PPid:\t{}\n", child.id())));
        send_signal(read(&world, "orphan").trim().parse().unwrap(), "KILL");
        eventually("it is reaped", || read(&world, &status).is_empty());

        send_signal(child.id(), "HUP");
        eventually("the daemon reloads", || read(&world, "log") == "reloaded\n");
        send_signal(child.id(), signal);
        assert_eq!((exit_code(&mut child), read(&world, "log")), (Some(code), "reloaded\n".into()));
    }
}

#[test]
fn an_interrupted_command_fails_even_if_its_step_ends_well() {
    let world = World::with_no_cluster();
    let step = "trap 'sleep 0.2; exit 0' TERM; echo first >log; while :; do sleep 0.05; done";
    fs::write(world.home().join("step.sh"), step).unwrap();
    let mut child = start(&world, "  pre: [{name: steps, command: 'sh step.sh && echo second >log'}]\n  daemon: run");
    eventually("the first step runs", || read(&world, "log") == "first\n");
    send_signal(child.id(), "TERM");
    assert_eq!((exit_code(&mut child), read(&world, "log")), (Some(143), "first\n".into()));
    assert!(read(&world, "said").contains("steps failed with exit code 143"));
}

#[test]
fn a_request_to_reload_spares_the_rest_of_a_pipe() {
    let world = World::with_no_cluster();
    let script = "trap 'echo reloaded' HUP; echo up; while :; do sleep 0.05; done";
    fs::write(world.home().join("daemon.sh"), script).unwrap();
    let mut child = start(&world, "  daemon: sh daemon.sh | cat >log");
    eventually("the daemon is up", || read(&world, "log") == "up\n");
    send_signal(child.id(), "HUP");
    eventually("the daemon reloads", || read(&world, "log") == "up\nreloaded\n");
    send_signal(child.id(), "TERM");
    exit_code(&mut child);
}

#[test]
fn a_restart_keeps_its_own_config_and_the_single_commands_that_it_found_done() {
    let world = World::with_no_cluster();
    let body = |version: &str| {
        format!(
            "  pre: [{{name: migrate, type: single, command: migrate {version}}}]
  daemon: {{command: 'cat etc/conf >log; echo \" {version}\" >>log', files: [conf]}}"
        )
    };
    let mut old = start_command(&world, &body("old"));
    let objects = world.towpath("render -o json").ok().json();
    let workload = objects["items"].as_array().unwrap().iter().find(|object| object["kind"] == "Deployment").unwrap();
    let variables = workload["spec"]["template"]["spec"]["containers"][0]["env"].as_array().unwrap();
    let revision = variables.iter().find(|variable| variable["name"] == "TOWPATH_REVISION").unwrap();
    old.env("TOWPATH_REVISION", revision["value"].as_str().unwrap());
    // There is no API server here, so a marker file stands in for its answer.
    let workflow: serde_json::Value = serde_json::from_str(&read(&world, "workflow.app")).unwrap();
    fs::write(world.home().join(format!("met.{}.app.migrate", workflow["namespace"].as_str().unwrap())), "").unwrap();
    assert!(old.status().unwrap().success());

    start_command(&world, &body("new"));
    fs::write(world.home().join("template.conf.j2"), "a new template").unwrap();
    fs::remove_file(world.home().join("log")).unwrap();
    assert!(old.status().unwrap().success());
    assert_eq!(read(&world, "log"), "SESAME on node-1 old\n");
    assert!(world.home().join("kept.app/secret.key").is_symlink());
}
