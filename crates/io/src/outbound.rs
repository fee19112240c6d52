//! An HTTP client that follows no redirect, so that a token reaches only the host that it is for.

use std::path::Path;
use std::time::Duration;

use towpath_core::problem::{Problem, Result, root_cause};

/// It reads the system's certificates, which blocks.
pub fn client() -> Result<reqwest::Client> {
    client_trusting(None)
}

/// `authority` is a PEM file of CAs beside the system's.
pub fn client_trusting(authority: Option<&Path>) -> Result<reqwest::Client> {
    let read = |file: &Path| {
        let found = std::fs::read(file).ok().and_then(|pem| reqwest::Certificate::from_pem_bundle(&pem).ok());
        found.ok_or_else(|| Problem::new(format!("cannot load the CA file {}", file.display())).hint("name a PEM file"))
    };
    let authorities = authority.map(read).transpose()?.unwrap_or_default();
    choose_cryptography();
    let builder = || {
        let builder = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
        builder.connect_timeout(Duration::from_secs(10)).user_agent(concat!("towpath/", env!("CARGO_PKG_VERSION")))
    };
    // A machine with no certificates can still speak plain HTTP.
    let built = builder()
        .tls_certs_merge(authorities.clone())
        .build()
        .or_else(|_| builder().tls_certs_only(authorities).build());
    built.map_err(|error| {
        Problem::new(format!("cannot set up HTTP: {}", root_cause(&error)))
            .hint("check the CA file and the proxy variables")
    })
}

/// `None` if it is longer than `limit`.
pub async fn body(mut response: reqwest::Response, limit: usize) -> reqwest::Result<Option<Vec<u8>>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend(chunk);
        if body.len() > limit {
            return Ok(None);
        }
    }
    Ok(Some(body))
}

/// The seconds of a `Retry-After` header.
pub fn retry_after(headers: &http::HeaderMap) -> Option<Duration> {
    Some(Duration::from_secs(headers.get("retry-after")?.to_str().ok()?.trim().parse().ok()?))
}

/// Before any client is made.
pub fn choose_cryptography() {
    #[allow(deprecated, reason = "kube uses this provider, and two would make its choice ambiguous")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}
