//! The places that the operator lets a server fetch from.

use std::fmt;
use std::str::FromStr;

use url::{Host, Url};

use crate::problem::{Problem, Result};
use crate::redact;

/// A URL that may be fetched, together with every URL below it.
#[derive(Clone, PartialEq)]
pub struct AllowedSource(Url);

/// This text is part of a tenant's stored render key, so it must stay byte for byte what release 0.1.0 printed. It is
/// spelled out so that neither a rename nor a new version of the `url` crate can change it.
impl fmt::Debug for AllowedSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let url = &self.0;
        let host = match url.host() {
            Some(Host::Domain(name)) => format!("Some(Domain({name:?}))"),
            Some(Host::Ipv4(address)) => format!("Some(Ipv4({address}))"),
            Some(Host::Ipv6(address)) => format!("Some(Ipv6({address}))"),
            None => "None".to_owned(),
        };
        write!(
            f,
            "AllowedSource(Url {{ scheme: {:?}, cannot_be_a_base: {}, username: {:?}, password: {:?}, host: {host}, \
             port: {:?}, path: {:?}, query: {:?}, fragment: {:?} }})",
            url.scheme(),
            url.cannot_be_a_base(),
            url.username(),
            url.password(),
            url.port(),
            url.path(),
            url.query(),
            url.fragment(),
        )
    }
}

impl FromStr for AllowedSource {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        let url = Url::parse(text)
            .ok()
            .filter(|url| matches!(url.scheme(), "https" | "http" | "ssh" | "oci" | "file") && !url.cannot_be_a_base());
        url.map(Self).ok_or_else(|| Problem::new("it is not a URL").hint("write it like https://git.example.com/team"))
    }
}

impl AllowedSource {
    /// Checks that a URL is allowed, and returns it as it was parsed. Only that spelling may be fetched.
    pub fn check(allowed: &[Self], text: &str) -> Result<String> {
        let is_plain = |url: &Url| url.query().is_none() && !url.path().contains(['%', '\\', ';']);
        let url = Url::parse(text).ok().filter(is_plain).filter(|url| allowed.iter().any(|source| source.covers(url)));
        url.map(String::from).ok_or_else(|| {
            Problem::new(format!("this server may not fetch {:.300}", redact::url(text)))
                .hint("send a ZIP, or have its operator add the URL to --allow-source or the config's `sources`")
        })
    }

    fn covers(&self, url: &Url) -> bool {
        let site =
            |url: &Url| (url.scheme().to_owned(), url.host_str().map(str::to_owned), url.port_or_known_default());
        let rest = url.path().strip_prefix(self.0.path().trim_end_matches('/'));
        site(url) == site(&self.0) && rest.is_some_and(|rest| matches!(rest, "" | ".git") || rest.starts_with('/'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_in_render_keys_is_that_of_the_first_release() {
        let cases = [
            (
                "https://git.example.com/team",
                r#"AllowedSource(Url { scheme: "https", cannot_be_a_base: false, username: "", password: None, host: Some(Domain("git.example.com")), port: None, path: "/team", query: None, fragment: None })"#,
            ),
            (
                "http://me:word@127.0.0.1:8080/a?b#c",
                r#"AllowedSource(Url { scheme: "http", cannot_be_a_base: false, username: "me", password: Some("word"), host: Some(Ipv4(127.0.0.1)), port: Some(8080), path: "/a", query: Some("b"), fragment: Some("c") })"#,
            ),
            (
                "ssh://git@[::ffff:102:304]/a",
                r#"AllowedSource(Url { scheme: "ssh", cannot_be_a_base: false, username: "git", password: None, host: Some(Ipv6(::ffff:1.2.3.4)), port: None, path: "/a", query: None, fragment: None })"#,
            ),
            (
                "file:///srv/git",
                r#"AllowedSource(Url { scheme: "file", cannot_be_a_base: false, username: "", password: None, host: None, port: None, path: "/srv/git", query: None, fragment: None })"#,
            ),
        ];
        for (url, expected) in cases {
            let source: AllowedSource = url.parse().unwrap();
            assert_eq!(format!("{source:?}"), expected);
        }
    }

    #[test]
    fn only_what_is_below_an_allowed_url_passes() {
        let allowed = ["https://git.example.com/team/".parse().unwrap()];
        let passes = |rest: &str| AllowedSource::check(&allowed, &format!("https://git.example.com{rest}")).is_ok();
        assert!(passes("/team/app.git#v1") && passes(":443/team/app"));
        for rest in [
            "/teams/app",
            "/team/../other",
            "/team/%2e%2e/other",
            "/team/..%2fother",
            ".example.org/team/app",
            "@example.org/team/app",
            ":8443/team/app",
        ] {
            assert!(!passes(rest), "{rest}");
        }
    }
}
