//! The clusters and the Gitea that `scripts/sandbox` runs for the tests.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{Run, World, run, setting, skip};

pub fn has_node() -> bool {
    let has_node = setting("TOWPATH_SANDBOX_MODE") != "control-plane";
    if !has_node {
        skip("the sandbox has no node");
    }
    has_node
}

/// The second control plane. One test has it at a time, and may break or stop it.
pub struct Second {
    pub kubeconfig: String,
    is_stopped: bool,
    _turn: MutexGuard<'static, ()>,
}

impl Second {
    pub fn take() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        Self { kubeconfig: setting("TOWPATH_TEST_SECOND_KUBECONFIG"), is_stopped: false, _turn: turn }
    }

    pub fn set_running(&mut self, is_running: bool) {
        let script = in_checkout("scripts/sandbox");
        self.is_stopped = !is_running;
        run(
            Command::new(script)
                .arg(if is_running { "start-api" } else { "stop-api" })
                .arg(setting("TOWPATH_TEST_SECOND_SANDBOX")),
            "",
        )
        .ok();
    }

    /// A world whose own cluster is this one.
    pub fn world(&self) -> World {
        let mut world = World::new();
        world.kubeconfig = self.kubeconfig.clone();
        world
    }

    pub fn text(&self) -> String {
        std::fs::read_to_string(&self.kubeconfig).unwrap()
    }

    /// For `World::has` and the like.
    pub fn at(&self, object: &str) -> String {
        format!("{object} --kubeconfig {}", self.kubeconfig)
    }
}

impl Drop for Second {
    fn drop(&mut self) {
        if self.is_stopped {
            self.set_running(true);
        }
    }
}

/// A control plane for one test, which has never seen Towpath.
pub struct Fresh {
    name: String,
    pub kubeconfig: String,
}

impl Fresh {
    pub fn start(name: &str) -> Self {
        let mut fresh = Self { name: name.to_owned(), kubeconfig: String::new() };
        let exports = run(Command::new(in_checkout("scripts/sandbox")).args(["up", name, "--no-node"]), "").ok().stdout;
        fresh.kubeconfig = exports.lines().find_map(|line| line.strip_prefix("export KUBECONFIG=")).unwrap().to_owned();
        fresh
    }
}

impl Drop for Fresh {
    fn drop(&mut self) {
        run(Command::new(in_checkout("scripts/sandbox")).args(["down", &self.name]), "");
    }
}

pub fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub struct Gitea {
    /// `127.0.0.1:PORT`
    pub host: String,
    pub user: String,
    pub token: String,
    pub authority: String,
}

impl Gitea {
    pub fn new() -> Self {
        let [url, user, token, authority] =
            ["URL", "USER", "TOKEN", "CA"].map(|name| setting(&format!("TOWPATH_TEST_GITEA_{name}")));
        Self { host: url.trim_start_matches("https://").to_owned(), user, token, authority }
    }

    pub fn url(&self) -> String {
        format!("https://{}/{}/PROJECT.git", self.host, self.user)
    }

    /// The first push makes the repository.
    pub fn push(&self, world: &World) {
        let Self { host, user, token, authority } = self;
        world.git(&format!(
            "-c http.sslCAInfo={authority} push -q --force --tags https://{user}:{token}@{host}/{user}/PROJECT.git main"
        ));
    }

    pub fn pull(&self, world: &World) {
        let Self { host, user, token, authority } = self;
        world.git(&format!(
            "-c http.sslCAInfo={authority} pull -q --tags https://{user}:{token}@{host}/{user}/PROJECT.git main"
        ));
    }

    pub fn curl(&self, world: &World, arguments: &str, path: &str) -> Run {
        let Self { host, user, token, authority } = self;
        world
            .run(&format!(
                "curl -fsS --max-time 60 --cacert {authority} -u {user}:{token} {arguments} https://{host}{path}"
            ))
            .ok()
    }

    pub fn authorise(&self, world: &mut World) {
        world.set("TOWPATH_GIT_CA", &self.authority);
        world.set("TOWPATH_GIT_TOKEN", &self.token);
    }
}
