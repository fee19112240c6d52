//! Credentials and trust for remote repositories.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use git2::{Cred, CredentialType, ErrorClass, ErrorCode, ProxyOptions, RemoteCallbacks};

use super::block_on;
use towpath_core::problem::Problem;
use towpath_core::redact;
use towpath_io::process::Program;

const LARGEST_SOURCE: usize = 256 << 20;

/// Gives a token that is valid now.
pub type TokenSource = Arc<dyn Fn() -> Option<String> + Send + Sync>;

/// The credentials that a remote may be offered.
#[derive(Clone)]
pub struct Trust {
    pub machine: MachineCredentials,
    /// Given for this repository.
    pub login: Option<Login>,
    pub lender: Option<TokenSource>,
    /// Any other repository may be a stranger's, so its size is limited.
    pub is_config_repository: bool,
}

/// Which of the credentials in this process's environment and home folder may be used.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MachineCredentials {
    All,
    /// `TOWPATH_GIT_TOKEN` is for the config repository's host alone.
    AllButTheToken,
    None,
}

impl Trust {
    pub fn of_config_repository() -> Self {
        Self { machine: MachineCredentials::All, login: None, lender: None, is_config_repository: true }
    }

    /// For a repository that an object in the cluster names.
    pub fn of_guest(login: Option<Login>) -> Self {
        Self { machine: MachineCredentials::None, login, lender: None, is_config_repository: false }
    }

    /// For other content from the same host.
    pub fn on_same_host(&self) -> Self {
        Self { is_config_repository: false, ..self.clone() }
    }

    /// No token goes to another host. An SSH key may, since signing in does not give it away.
    pub fn on_other_host(&self) -> Self {
        let machine = match self.machine {
            MachineCredentials::All => MachineCredentials::AllButTheToken,
            narrower => narrower,
        };
        let login = self.login.clone().filter(|login| matches!(login, Login::Key(_)));
        Self { machine, login, lender: None, is_config_repository: false }
    }

    /// A config repository with a login of its own is tried with that alone, so that a wrong one is noticed.
    fn uses_the_machines(&self) -> bool {
        self.machine != MachineCredentials::None && !(self.is_config_repository && self.login.is_some())
    }
}

#[derive(Clone, PartialEq, Eq)]
pub enum Login {
    Password { user: String, password: String },
    Key(String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Doing {
    Fetch,
    Push,
}

pub(super) fn setting(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

enum Attempt {
    Given(Login),
    Token(String),
    Lent(TokenSource),
    Helper,
    Key(PathBuf),
    Agent,
}

pub fn proxy() -> ProxyOptions<'static> {
    let mut options = ProxyOptions::new();
    options.auto();
    options
}

pub fn callbacks<'a>(url: &'a str, deadline: Instant, trust: &'a Trust) -> RemoteCallbacks<'a> {
    let mut untried = attempts(url, trust).into_iter();
    let mut callbacks = RemoteCallbacks::new();
    callbacks.transfer_progress(move |progress| {
        Instant::now() < deadline && (trust.is_config_repository || progress.received_bytes() < LARGEST_SOURCE)
    });
    // libgit2 asks again after each refusal, for as long as it gets an answer.
    callbacks.credentials(move |_, user, allowed| {
        if allowed == CredentialType::USERNAME {
            return Cred::username("git");
        }
        let refused = || git2::Error::new(ErrorCode::Auth, ErrorClass::Net, "the server accepted no credentials");
        untried.by_ref().find_map(|attempt| credential(attempt, url, user)).ok_or_else(refused)
    });
    callbacks
}

fn attempts(url: &str, trust: &Trust) -> Vec<Attempt> {
    let is_http = url.starts_with("http");
    let mut attempts = Vec::new();
    match &trust.login {
        Some(Login::Key(_)) if is_http => {}
        login => attempts.extend(login.clone().map(Attempt::Given)),
    }
    if is_http {
        if trust.uses_the_machines() && trust.machine == MachineCredentials::All {
            attempts.extend(setting("TOWPATH_GIT_TOKEN").map(Attempt::Token));
        }
        attempts.extend(trust.lender.clone().map(Attempt::Lent));
        if trust.uses_the_machines() {
            attempts.push(Attempt::Helper);
        }
    } else if trust.uses_the_machines() {
        attempts.extend(machine_keys());
    }
    attempts
}

fn machine_keys() -> Vec<Attempt> {
    if let Some(key) = setting("TOWPATH_GIT_SSH_KEY") {
        return vec![Attempt::Key(key.into())];
    }
    let agent = setting("SSH_AUTH_SOCK").filter(|socket| PathBuf::from(socket).exists()).map(|_| Attempt::Agent);
    let folder = env::home_dir().unwrap_or_default().join(".ssh");
    let keys = ["id_ed25519", "id_ecdsa", "id_rsa"].map(|name| folder.join(name));
    agent.into_iter().chain(keys.into_iter().filter(|key| key.exists()).map(Attempt::Key)).collect()
}

fn credential(attempt: Attempt, url: &str, user: Option<&str>) -> Option<Cred> {
    let user = user.map(str::to_owned).or_else(|| setting("TOWPATH_GIT_USER")).unwrap_or_else(|| "git".to_owned());
    match attempt {
        Attempt::Given(Login::Password { user, password }) => Cred::userpass_plaintext(&user, &password).ok(),
        Attempt::Given(Login::Key(key)) => Cred::ssh_key_from_memory(&user, None, &key, None).ok(),
        Attempt::Token(token) => Cred::userpass_plaintext(&user, &token).ok(),
        Attempt::Lent(lend) => Cred::userpass_plaintext("x-access-token", &lend()?).ok(),
        Attempt::Helper => ask_helper(url),
        Attempt::Key(key) => Cred::ssh_key(&user, None, &key, setting("TOWPATH_GIT_SSH_PASSPHRASE").as_deref()).ok(),
        Attempt::Agent => Cred::ssh_key_from_agent(&user).ok(),
    }
}

/// Git runs the helper, since git2's own way has no deadline and knows only one helper.
fn ask_helper(url: &str) -> Option<Cred> {
    let fill = Program::new("git", Duration::from_secs(30))
        .args(["credential", "fill"])
        .env("GIT_TERMINAL_PROMPT", "0")
        .input(format!("url={}\n\n", url.lines().next()?));
    let answer = String::from_utf8(block_on(fill.run()).ok()?.ok()?).ok()?;
    let field = |prefix: &str| answer.lines().find_map(|line| line.strip_prefix(prefix));
    Cred::userpass_plaintext(field("username=")?, field("password=")?).ok()
}

pub fn explain(doing: Doing, url: &str, trust: &Trust, error: &git2::Error) -> Problem {
    let over_ssh = !url.starts_with("http");
    // libgit2 tells the HTTP status only in words.
    let has_status = |start: &str| error.message().contains(&format!("status code: {start}"));
    let is_busy = has_status("408") || has_status("429");
    let is_refusal = error.code() == ErrorCode::Auth || (has_status("4") && !is_busy);
    let hint = match (error.code(), error.class()) {
        (ErrorCode::Certificate, _) if over_ssh => "check the host's key and add it to ~/.ssh/known_hosts",
        (ErrorCode::Certificate, _) | (_, ErrorClass::Ssl) => "for a private CA, set TOWPATH_GIT_CA to its PEM file",
        _ if over_ssh && error.message().to_lowercase().contains("repository") => {
            "check the repository's name, and that this key may read it"
        }
        _ if is_refusal && !trust.uses_the_machines() => {
            "check the URL, and have the server's operator give the project a `tokenFile` or `sshKeyFile` that allows this"
        }
        (ErrorCode::Auth, _) | (_, ErrorClass::Ssh) if over_ssh => {
            "set TOWPATH_GIT_SSH_KEY to a key file that the server knows, or add one to ssh-agent"
        }
        _ if is_busy => "the server is busy, so try again in a moment",
        _ if doing == Doing::Push && is_refusal => "set TOWPATH_GIT_TOKEN to a token that may write to it",
        (ErrorCode::Auth, _) => "set TOWPATH_GIT_TOKEN to a token that may read it, or set up a Git credential helper",
        _ => "check the URL, and that the server is up",
    };
    let shown = redact::url(url);
    let verb = if doing == Doing::Push { "push to" } else { "fetch" };
    // libgit2 blames itself for a method that it lacks when it has only run out of credentials to try.
    let cause = match error.code() {
        ErrorCode::Auth if !over_ssh => "the server accepted no credentials",
        _ => error.message().trim(),
    };
    let problem = Problem::new(format!("cannot {verb} {shown}: {}", cause.replace(url, &shown)));
    Problem { is_transient: !is_refusal && error.code() != ErrorCode::Certificate, ..problem.hint(hint) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_project_with_bounds_is_offered_only_what_is_its_own_and_no_token_leaves_its_host() {
        let lender: TokenSource = Arc::new(|| Some("lent".to_owned()));
        let login = Login::Password { user: "user".to_owned(), password: "own".to_owned() };
        let bare = Trust { machine: MachineCredentials::None, ..Trust::of_config_repository() };
        let equipped = Trust { login: Some(login), lender: Some(lender), ..bare.clone() };
        for url in ["https://example.com/config.git", "git@example.com:config.git"] {
            for trust in [bare.clone(), bare.on_same_host(), bare.on_other_host(), equipped.on_other_host()] {
                assert!(attempts(url, &trust).is_empty(), "{url}");
            }
        }
        for trust in [equipped.clone(), equipped.on_same_host()] {
            let offered = attempts("https://example.com/config.git", &trust);
            assert!(matches!(offered[..], [Attempt::Given(_), Attempt::Lent(_)]));
        }
    }

    #[test]
    fn a_busy_server_is_worth_another_try_and_a_refusal_is_not() {
        for (status, is_transient) in [(403, false), (404, false), (408, true), (429, true), (503, true)] {
            let message = format!("unexpected http status code: {status}");
            let error = git2::Error::new(ErrorCode::GenericError, ErrorClass::Http, message);
            let problem =
                explain(Doing::Push, "https://example.com/config.git", &Trust::of_config_repository(), &error);
            assert_eq!(problem.is_transient, is_transient, "{status}");
            assert_eq!(problem.to_string().contains("TOWPATH_GIT_TOKEN"), !is_transient, "{status}");
        }
    }
}
