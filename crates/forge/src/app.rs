//! Signs the token with which a GitHub App authenticates.

use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use chrono::Utc;
use ring::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use serde_json::json;

use towpath_core::problem::{Problem, Result};

pub struct App {
    id: String,
    key: RsaKeyPair,
}

impl App {
    pub async fn load(id: String, key_file: &Path) -> Result<Self> {
        let pem = tokio::fs::read(key_file).await.unwrap_or_default();
        let key = match PrivateKeyDer::from_pem_slice(&pem) {
            Ok(PrivateKeyDer::Pkcs1(key)) => RsaKeyPair::from_der(key.secret_pkcs1_der()).ok(),
            Ok(PrivateKeyDer::Pkcs8(key)) => RsaKeyPair::from_pkcs8(key.secret_pkcs8_der()).ok(),
            _ => None,
        };
        // The setting may hold the key itself, so it is not quoted.
        let unusable = Problem::new("TOWPATH_GITHUB_APP_KEY names no file with an RSA private key");
        Ok(Self { id, key: key.ok_or(unusable.hint("give it the path of the .pem file from the App's settings"))? })
    }

    /// Returns a JSON Web Token. GitHub accepts a lifetime of ten minutes at most, by a clock that may differ from this
    /// one.
    pub fn assertion(&self) -> Result<String> {
        let now = Utc::now().timestamp();
        let parts = [json!({"alg": "RS256", "typ": "JWT"}), json!({"iat": now - 60, "exp": now + 480, "iss": self.id})];
        let signed = parts.map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let mut signature = vec![0; self.key.public().modulus_len()];
        self.key
            .sign(&RSA_PKCS1_SHA256, &ring::rand::SystemRandom::new(), signed.as_bytes(), &mut signature)
            .map_err(|_| Problem::new("cannot sign with the GitHub App's key").hint("make a new one"))?;
        Ok(format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature)))
    }
}
