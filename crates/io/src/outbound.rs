//! An HTTP client that follows no redirect, so that a token reaches only the host that it is for.

use std::path::Path;
use std::time::Duration;

use towpath_core::problem::{Problem, Result, root_cause};

/// Builds a client that trusts the system's certificates. Reading them blocks.
pub fn client() -> Result<reqwest::Client> {
    client_trusting(None)
}

/// Builds a client that trusts the CAs in the PEM file `authority` as well as the system's.
pub fn client_trusting(authority: Option<&Path>) -> Result<reqwest::Client> {
    let read = |file: &Path| {
        let found = std::fs::read(file).ok().and_then(|pem| reqwest::Certificate::from_pem_bundle(&pem).ok());
        found.ok_or_else(|| Problem::new(format!("cannot load the CA file {}", file.display())).hint("name a PEM file"))
    };
    let authorities = authority.map(read).transpose()?.unwrap_or_default();
    install_crypto_provider();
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

/// Reads a response's body, or returns `None` if it is longer than `limit` bytes.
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

/// Returns the delay that a `Retry-After` header gives in seconds.
pub fn retry_after(headers: &http::HeaderMap) -> Option<Duration> {
    Some(Duration::from_secs(headers.get("retry-after")?.to_str().ok()?.trim().parse().ok()?))
}

/// Selects the cryptography that rustls uses. Call this before building any TLS client.
pub fn install_crypto_provider() {
    #[allow(deprecated, reason = "kube uses this provider, and two would make its choice ambiguous")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}
