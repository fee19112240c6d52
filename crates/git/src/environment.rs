//! The variables that keep this machine's credentials from a `git` that another program runs.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::access::MachineCredentials;
use super::{Login, Origin, authority};

/// OpenSSH finds `~/.ssh` by the account and not by `HOME`, so it has to be told to leave those keys alone.
const SSH_WITH_NO_KEYS: &str = "ssh -F /dev/null -o BatchMode=yes -o PubkeyAuthentication=no";

impl Origin {
    /// Returns the environment for Kustomize, which clones remote bases. The project's own token is offered to its
    /// repository's host alone.
    ///
    /// It is empty where the machine's credentials may be used. It blocks.
    pub fn git_environment(&self) -> Vec<(&'static str, String)> {
        if self.credentials.machine != MachineCredentials::None {
            return Vec::new();
        }
        let mut variables = vec![
            // Git reads `.netrc` from there.
            ("HOME", "/nonexistent".to_owned()),
            ("GIT_CONFIG_GLOBAL", "/dev/null".to_owned()),
            ("GIT_CONFIG_NOSYSTEM", "1".to_owned()),
            ("GIT_CONFIG_PARAMETERS", String::new()),
            ("GIT_ASKPASS", "false".to_owned()),
            ("GIT_SSH_COMMAND", SSH_WITH_NO_KEYS.to_owned()),
        ];
        variables.extend(authority().map(|file| ("GIT_SSL_CAINFO", file.display().to_string())));
        match self.authorization() {
            Some((site, header)) => variables.extend([
                ("GIT_CONFIG_COUNT", "2".to_owned()),
                ("GIT_CONFIG_KEY_0", format!("http.{site}/.extraHeader")),
                ("GIT_CONFIG_VALUE_0", header),
                ("GIT_CONFIG_KEY_1", format!("http.{site}/.followRedirects")),
                ("GIT_CONFIG_VALUE_1", "false".to_owned()),
            ]),
            None => variables.push(("GIT_CONFIG_COUNT", "0".to_owned())),
        }
        variables
    }

    /// Returns the repository's scheme, host and port, and the header that signs in there.
    fn authorization(&self) -> Option<(String, String)> {
        let Some(Login::Password { user, password }) = &self.credentials.login else { return None };
        let url = url::Url::parse(self.url()?).ok().filter(|url| url.scheme().starts_with("http"))?;
        let header = format!("Authorization: Basic {}", STANDARD.encode(format!("{user}:{password}")));
        Some((url.origin().ascii_serialization(), header))
    }
}
