//! Signatures of webhooks, as GitHub and Gitea make them, and as the Standard Webhooks specification does.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::hmac;

#[derive(Clone)]
pub struct Signer(hmac::Context);

impl Signer {
    /// For a signature of the body alone.
    pub fn plain(secret: &str) -> Self {
        Self::with_key(secret.as_bytes())
    }

    /// A secret that starts with `whsec_` is the key in base64.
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

    /// As the header `webhook-signature` has it.
    pub fn versioned(self) -> String {
        format!("v1,{}", STANDARD.encode(self.0.sign()))
    }
}

/// Compares in constant time, so that timing gives neither away.
pub fn are_equal(one: &str, other: &str) -> bool {
    let key = hmac::Key::new(hmac::HMAC_SHA256, b"");
    hmac::verify(&key, one.as_bytes(), hmac::sign(&key, other.as_bytes()).as_ref()).is_ok()
}
