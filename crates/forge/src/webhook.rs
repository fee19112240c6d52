//! Tells whether a webhook comes from someone who knows the secret. Its body is never kept or parsed.

use chrono::Utc;
use http::HeaderMap;

use towpath_core::signing::{Signer, are_equal};

/// A signature's timestamp may be this far from now.
const MAX_SKEW_SECONDS: u64 = 300;

pub enum Proof {
    /// GitLab's secret token. It covers no body, so `offered` has checked it already.
    Token,
    /// GitHub, Gitea and Forgejo send an HMAC of the body in hex.
    Hex(Signer, String),
    /// GitLab's signing token makes a Standard Webhooks signature.
    Standard(Signer, String),
}

impl Proof {
    /// Returns the proof that a request offers, or `None` if it has none that could be valid.
    pub fn offered(headers: &HeaderMap, secret: &str) -> Option<Self> {
        let header =
            |name: &str| headers.get(name).and_then(|value| value.to_str().ok()).filter(|value| !value.is_empty());
        let hex = ["x-hub-signature-256", "x-gitea-signature", "x-forgejo-signature"].into_iter().find_map(header);
        if let Some(signature) = hex {
            return Some(Self::Hex(Signer::plain(secret), signature.trim_start_matches("sha256=").to_owned()));
        } else if header("x-gitlab-token").is_some_and(|token| are_equal(token, secret)) {
            return Some(Self::Token);
        }
        let is_recent = |time: &&str| {
            time.parse::<i64>().is_ok_and(|time| time.abs_diff(Utc::now().timestamp()) <= MAX_SKEW_SECONDS)
        };
        let signer = Signer::standard(secret, header("webhook-id")?, header("webhook-timestamp").filter(is_recent)?);
        Some(Self::Standard(signer, header("webhook-signature")?.to_owned()))
    }

    pub fn add(&mut self, body: &[u8]) {
        if let Self::Hex(signer, _) | Self::Standard(signer, _) = self {
            signer.add(body);
        }
    }

    pub fn holds(self) -> bool {
        match self {
            Self::Token => true,
            Self::Hex(signer, given) => are_equal(&signer.hex(), &given),
            Self::Standard(signer, given) => {
                let expected = signer.versioned();
                given.split(' ').any(|given| are_equal(&expected, given))
            }
        }
    }
}
