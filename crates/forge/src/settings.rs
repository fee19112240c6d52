//! Which forge, where its API is, and how to sign in.

use std::path::PathBuf;

use clap::ValueEnum;
use url::Url;

use towpath_core::problem::{Problem, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kind {
    Github,
    Gitlab,
    Gitea,
    Forgejo,
}

pub enum Credentials {
    Token(String),
    GitHubApp { id: String, key_file: PathBuf },
}

pub struct Settings {
    pub kind: Kind,
    /// This is the URL of the API's root, with no slash at the end.
    pub api: String,
    /// The repository is `owner/name`, or GitLab's longer path.
    pub repository: String,
    pub credentials: Credentials,
    /// Whether people may allow their own commits.
    pub may_self_allow: bool,
}

impl Settings {
    /// Builds the settings, and derives whatever is not given from `remote`, the repository's URL.
    pub fn new(
        kind: Kind,
        (api, repository): (Option<String>, Option<String>),
        remote: Option<&str>,
        credentials: Credentials,
    ) -> Result<Self> {
        let remote = remote.and_then(web_address);
        let unknown = |key: &str, form: &str| {
            Problem::new("the repository's URL does not tell its forge")
                .hint(format!("pass --forge-{key} {form}, or set `forge.{key}` in a server's config file"))
        };
        let api = api.or_else(|| Some(usual_api(kind, remote.as_ref()?))).ok_or_else(|| unknown("url", "URL"))?;
        let api =
            Url::parse(&api).ok().filter(|url| matches!(url.scheme(), "http" | "https") && url.password().is_none());
        let api = api.ok_or_else(|| {
            Problem::new("the forge's URL is not a plain http:// or https:// one")
                .hint("write it like https://git.example.com/api/v1")
        })?;
        let repository = repository.or_else(|| Some(path_within(kind, &api, remote.as_ref()?)));
        let repository =
            repository.filter(|path| path.contains('/')).ok_or_else(|| unknown("repository", "OWNER/NAME"))?;
        Ok(Self {
            kind,
            api: api.as_str().trim_end_matches('/').to_owned(),
            repository,
            credentials,
            may_self_allow: false,
        })
    }
}

/// Returns where a browser would find the repository, if the forge is set up as usual.
fn web_address(remote: &str) -> Option<Url> {
    let url = if remote.contains("://") {
        Url::parse(remote).ok()?
    } else {
        Url::parse(&format!("ssh://{}", remote.replacen(':', "/", 1))).ok()?
    };
    match url.scheme() {
        "http" | "https" => Some(url),
        "ssh" => Url::parse(&format!("https://{}{}", url.host_str()?, url.path())).ok(),
        _ => None,
    }
}

/// Returns the repository's web page. It is meant for a link, so it has no credentials.
pub fn repository_page(remote: &str) -> Option<String> {
    let url = web_address(remote)?;
    Some(format!("{}/{}", url.origin().ascii_serialization(), segments(&url).join("/")))
}

fn segments(url: &Url) -> Vec<&str> {
    url.path().trim_end_matches('/').trim_end_matches(".git").split('/').filter(|name| !name.is_empty()).collect()
}

fn usual_api(kind: Kind, remote: &Url) -> String {
    let site = remote.origin().ascii_serialization();
    match (kind, remote.host_str().unwrap_or("")) {
        (Kind::Github, host) if host == "github.com" || host.ends_with(".ghe.com") => format!("https://api.{host}"),
        (Kind::Github, _) => format!("{site}/api/v3"),
        (Kind::Gitlab, _) => format!("{site}/api/v4"),
        (Kind::Gitea | Kind::Forgejo, _) => {
            let below: String = segments(remote).iter().rev().skip(2).rev().map(|name| format!("/{name}")).collect();
            format!("{site}{below}/api/v1")
        }
    }
}

fn path_within(kind: Kind, api: &Url, remote: &Url) -> String {
    let names = segments(remote);
    let root = segments(api);
    match kind {
        Kind::Gitlab => names.strip_prefix(&root[..root.len().saturating_sub(2)]).unwrap_or(&names).join("/"),
        _ => names[names.len().saturating_sub(2)..].join("/"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_api_and_the_repository_follow_from_the_url() {
        for (kind, given, remote, expected) in [
            (Kind::Github, None, "git@github.com:shop/config.git", "https://api.github.com shop/config"),
            (Kind::Github, None, "https://me:pw@example.com/shop/config/", "https://example.com/api/v3 shop/config"),
            (Kind::Gitlab, None, "ssh://git@example.com:2222/a/b/c.git", "https://example.com/api/v4 a/b/c"),
            (
                Kind::Gitlab,
                Some("https://example.com/lab/api/v4/"),
                "https://example.com/lab/a/b",
                "https://example.com/lab/api/v4 a/b",
            ),
            (Kind::Forgejo, None, "http://example.com:3000/git/a/b.git", "http://example.com:3000/git/api/v1 a/b"),
        ] {
            let token = Credentials::Token(String::new());
            let settings = Settings::new(kind, (given.map(str::to_owned), None), Some(remote), token).unwrap();
            assert_eq!(format!("{} {}", settings.api, settings.repository), expected);
        }
    }
}
