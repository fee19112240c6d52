//! Signatures of webhooks, as GitHub and Gitea make them, and as the Standard Webhooks specification does.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::hmac;

#[derive(Clone)]
pub struct Signer(hmac::Context);

impl Signer {
    /// Starts a signature of the body alone, as GitHub and Gitea make it.
    pub fn plain(secret: &str) -> Self {
        Self::with_key(secret.as_bytes())
    }

    /// Starts a Standard Webhooks signature. A secret that starts with `whsec_` is the key in base64.
    pub fn standard(secret: &str, id: &str, timestamp: &str) -> Self {
        let key = secret.strip_prefix("whsec_").and_then(|key| STANDARD.decode(key).ok());
        let mut signer = Self::with_key(key.as_deref().unwrap_or(secret.as_bytes()));
        signer.add(format!("{id}.{timestamp}.").as_bytes());
        signer
    }

    fn with_key(key: &[u8]) -> Self {
        Self(hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, key)))
    }

    pub fn add(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn hex(self) -> String {
        hex::encode(self.0.sign())
    }

    /// Returns the signature in the form of the `webhook-signature` header.
    pub fn versioned(self) -> String {
        format!("v1,{}", STANDARD.encode(self.0.sign()))
    }
}

/// Compares two strings in constant time, so that timing reveals neither of them.
pub fn are_equal(one: &str, other: &str) -> bool {
    let key = hmac::Key::new(hmac::HMAC_SHA256, b"");
    hmac::verify(&key, one.as_bytes(), hmac::sign(&key, other.as_bytes()).as_ref()).is_ok()
}
