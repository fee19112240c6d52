//! The places that the operator lets a server fetch from.

use std::str::FromStr;

use url::Url;

use crate::problem::{Problem, Result};
use crate::redact;

/// A URL, and all below it.
#[derive(Clone, Debug, PartialEq)]
pub struct AllowedSource(Url);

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
    /// The URL as it was checked, which is the only spelling that may be fetched.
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
