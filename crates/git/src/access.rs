//! Chooses the credentials to offer a remote repository, and explains why a fetch or a push failed.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use git2::{Cred, CredentialType, ErrorClass, ErrorCode, ProxyOptions, RemoteCallbacks};

use super::block_on;
use towpath_core::problem::Problem;
use towpath_core::redact;
use towpath_io::process::Program;

const MAX_SOURCE_BYTES: usize = 256 << 20;

/// Gives a token that is valid now.
pub type TokenSource = Arc<dyn Fn() -> Option<String> + Send + Sync>;

/// The credentials that a remote may be offered.
#[derive(Clone)]
pub struct CredentialPolicy {
    pub machine: MachineCredentials,
    /// This login was configured for this repository.
    pub login: Option<Login>,
    pub token_source: Option<TokenSource>,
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

impl CredentialPolicy {
    pub fn of_config_repository() -> Self {
        Self { machine: MachineCredentials::All, login: None, token_source: None, is_config_repository: true }
    }

    /// Returns the policy for a repository that an object in the cluster names.
    pub fn of_referenced_repository(login: Option<Login>) -> Self {
        Self { machine: MachineCredentials::None, login, token_source: None, is_config_repository: false }
    }

    /// Returns the policy for other content from the same host.
    pub fn on_same_host(&self) -> Self {
        Self { is_config_repository: false, ..self.clone() }
    }

    /// Returns the policy for another host. No token goes there, but an SSH key may, since signing in does not reveal
    /// it.
    pub fn on_other_host(&self) -> Self {
        let machine = match self.machine {
            MachineCredentials::All => MachineCredentials::AllButTheToken,
            narrower => narrower,
        };
        let login = self.login.clone().filter(|login| matches!(login, Login::Key(_)));
        Self { machine, login, token_source: None, is_config_repository: false }
    }

    /// A config repository with a login of its own is tried with that alone, so that a wrong one is noticed.
    fn uses_machine_credentials(&self) -> bool {
        self.machine != MachineCredentials::None && !(self.is_config_repository && self.login.is_some())
    }
}

#[derive(Clone, PartialEq, Eq)]
pub enum Login {
    Password { user: String, password: String },
    Key(String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RemoteOperation {
    Fetch,
    Push,
}

pub(super) fn setting(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

enum CredentialSource {
    Login(Login),
    Token(String),
    Provider(TokenSource),
    CredentialHelper,
    Key(PathBuf),
    Agent,
}

pub fn proxy() -> ProxyOptions<'static> {
    let mut options = ProxyOptions::new();
    options.auto();
    options
}

pub fn callbacks<'a>(url: &'a str, deadline: Instant, credentials: &'a CredentialPolicy) -> RemoteCallbacks<'a> {
    let mut untried = credential_sources(url, credentials).into_iter();
    let mut callbacks = RemoteCallbacks::new();
    callbacks.transfer_progress(move |progress| {
        Instant::now() < deadline && (credentials.is_config_repository || progress.received_bytes() < MAX_SOURCE_BYTES)
    });
    // libgit2 asks again after each refusal, for as long as it gets an answer.
    callbacks.credentials(move |_, user, allowed| {
        if allowed == CredentialType::USERNAME {
            return Cred::username("git");
        }
        let refused = || git2::Error::new(ErrorCode::Auth, ErrorClass::Net, "the server accepted no credentials");
        untried.by_ref().find_map(|source| credential(source, url, user)).ok_or_else(refused)
    });
    callbacks
}

/// Returns the credentials to try for `url`, in order.
fn credential_sources(url: &str, credentials: &CredentialPolicy) -> Vec<CredentialSource> {
    let is_http = url.starts_with("http");
    let mut credential_sources = Vec::new();
    match &credentials.login {
        Some(Login::Key(_)) if is_http => {}
        Some(login) => credential_sources.push(CredentialSource::Login(login.clone())),
        None => {}
    }
    if is_http {
        if credentials.uses_machine_credentials() && credentials.machine == MachineCredentials::All {
            credential_sources.extend(setting("TOWPATH_GIT_TOKEN").map(CredentialSource::Token));
        }
        credential_sources.extend(credentials.token_source.clone().map(CredentialSource::Provider));
        if credentials.uses_machine_credentials() {
            credential_sources.push(CredentialSource::CredentialHelper);
        }
    } else if credentials.uses_machine_credentials() {
        credential_sources.extend(machine_keys());
    }
    credential_sources
}

fn machine_keys() -> Vec<CredentialSource> {
    if let Some(key) = setting("TOWPATH_GIT_SSH_KEY") {
        return vec![CredentialSource::Key(key.into())];
    }
    let agent =
        setting("SSH_AUTH_SOCK").filter(|socket| PathBuf::from(socket).exists()).map(|_| CredentialSource::Agent);
    let folder = env::home_dir().unwrap_or_default().join(".ssh");
    let keys = ["id_ed25519", "id_ecdsa", "id_rsa"].map(|name| folder.join(name));
    agent.into_iter().chain(keys.into_iter().filter(|key| key.exists()).map(CredentialSource::Key)).collect()
}

fn credential(source: CredentialSource, url: &str, user: Option<&str>) -> Option<Cred> {
    let user = user.map(str::to_owned).or_else(|| setting("TOWPATH_GIT_USER")).unwrap_or_else(|| "git".to_owned());
    match source {
        CredentialSource::Login(Login::Password { user, password }) => Cred::userpass_plaintext(&user, &password).ok(),
        CredentialSource::Login(Login::Key(key)) => Cred::ssh_key_from_memory(&user, None, &key, None).ok(),
        CredentialSource::Token(token) => Cred::userpass_plaintext(&user, &token).ok(),
        CredentialSource::Provider(provide) => Cred::userpass_plaintext("x-access-token", &provide()?).ok(),
        CredentialSource::CredentialHelper => ask_helper(url),
        CredentialSource::Key(key) => {
            Cred::ssh_key(&user, None, &key, setting("TOWPATH_GIT_SSH_PASSPHRASE").as_deref()).ok()
        }
        CredentialSource::Agent => Cred::ssh_key_from_agent(&user).ok(),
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

/// Turns libgit2's error into a problem with a hint, and with no credentials in it.
pub fn explain(operation: RemoteOperation, url: &str, credentials: &CredentialPolicy, error: &git2::Error) -> Problem {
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
        _ if is_refusal && !credentials.uses_machine_credentials() => {
            "check the URL, and have the server's operator give the project a `tokenFile` or `sshKeyFile` that allows this"
        }
        (ErrorCode::Auth, _) | (_, ErrorClass::Ssh) if over_ssh => {
            "set TOWPATH_GIT_SSH_KEY to a key file that the server knows, or add one to ssh-agent"
        }
        _ if is_busy => "the server is busy, so try again in a moment",
        _ if operation == RemoteOperation::Push && is_refusal => {
            "set TOWPATH_GIT_TOKEN to a token that may write to it"
        }
        (ErrorCode::Auth, _) => "set TOWPATH_GIT_TOKEN to a token that may read it, or set up a Git credential helper",
        _ => "check the URL, and that the server is up",
    };
    let shown = redact::url(url);
    let verb = if operation == RemoteOperation::Push { "push to" } else { "fetch" };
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
        let token_source: TokenSource = Arc::new(|| Some("lent".to_owned()));
        let login = Login::Password { user: "user".to_owned(), password: "own".to_owned() };
        let bare = CredentialPolicy { machine: MachineCredentials::None, ..CredentialPolicy::of_config_repository() };
        let equipped = CredentialPolicy { login: Some(login), token_source: Some(token_source), ..bare.clone() };
        for url in ["https://example.com/config.git", "git@example.com:config.git"] {
            for credentials in [bare.clone(), bare.on_same_host(), bare.on_other_host(), equipped.on_other_host()] {
                assert!(credential_sources(url, &credentials).is_empty(), "{url}");
            }
        }
        for credentials in [equipped.clone(), equipped.on_same_host()] {
            let offered = credential_sources("https://example.com/config.git", &credentials);
            assert!(matches!(offered[..], [CredentialSource::Login(_), CredentialSource::Provider(_)]));
        }
    }

    #[test]
    fn a_busy_server_is_worth_another_try_and_a_refusal_is_not() {
        for (status, is_transient) in [(403, false), (404, false), (408, true), (429, true), (503, true)] {
            let message = format!("unexpected http status code: {status}");
            let error = git2::Error::new(ErrorCode::GenericError, ErrorClass::Http, message);
            let problem = explain(
                RemoteOperation::Push,
                "https://example.com/config.git",
                &CredentialPolicy::of_config_repository(),
                &error,
            );
            assert_eq!(problem.is_transient, is_transient, "{status}");
            assert_eq!(problem.to_string().contains("TOWPATH_GIT_TOKEN"), !is_transient, "{status}");
        }
    }
}
