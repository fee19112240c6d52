//! Tells the tests where their servers are, and starts each server when a test first asks for it.

use std::collections::HashMap;
use std::process::Command;
use std::sync::{LazyLock, Mutex, PoisonError};

use super::{in_checkout, run};

/// Each server's command in `scripts/sandbox`, by the start of the names of its settings.
const SERVERS: [(&str, &str); 4] = [
    ("TOWPATH_TEST_GITEA", "gitea"),
    ("TOWPATH_TEST_DATABASE", "postgres"),
    ("TOWPATH_TEST_PROMETHEUS", "prometheus"),
    ("TOWPATH_TEST_S3", "s3"),
];

/// Returns an environment variable that `scripts/test` has set, or one that describes a server.
pub fn setting(name: &str) -> String {
    static STARTED: LazyLock<Mutex<HashMap<String, String>>> = LazyLock::new(Mutex::default);
    if let Ok(value) = std::env::var(name) {
        return value;
    }
    let mut started = STARTED.lock().unwrap_or_else(PoisonError::into_inner);
    if !started.contains_key(name) {
        started.extend(start_server_for(name));
    }
    started.get(name).unwrap_or_else(|| panic!("the sandbox does not set {name}")).clone()
}

fn start_server_for(name: &str) -> HashMap<String, String> {
    let required = |name: &str| {
        std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run the tests with scripts/test"))
    };
    if name == "TOWPATH_TEST_SECOND_KUBECONFIG" {
        let variables = sandbox(&["up", &required("TOWPATH_TEST_SECOND_SANDBOX"), "--no-node"]);
        return HashMap::from([(name.to_owned(), variables["KUBECONFIG"].clone())]);
    }
    match SERVERS.iter().find(|(prefix, _)| name.starts_with(prefix)) {
        Some((_, server)) => sandbox(&[server, &required("TOWPATH_TEST_SANDBOX")]),
        None => panic!("{name} is not set: run the tests with scripts/test"),
    }
}

/// Runs `scripts/sandbox`, and returns the environment as it is after the lines that it prints.
fn sandbox(arguments: &[&str]) -> HashMap<String, String> {
    let script = r#"lines=$("$0" "$@") && eval "$lines" && env -0"#;
    let mut shell = Command::new("bash");
    shell.args(["-c", script]).arg(in_checkout("scripts/sandbox")).args(arguments);
    let printed = run(&mut shell, "").ok().stdout;
    let variables = printed.split('\0').filter_map(|variable| variable.split_once('='));
    variables.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}
