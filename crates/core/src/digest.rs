//! SHA-256 hashes. A hash that is stored is keyed, so that nobody can test guesses of a secret against it.

use hmac::{Hmac, KeyInit, Mac};
use serde_json::Value;
use sha2::{Digest as _, Sha256};

use crate::problem::{Problem, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Digest([u8; 32]);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    /// Returns the first characters of the hash in hex. It is not keyed, so use it only for input that is not secret.
    pub fn short(&self, characters: usize) -> String {
        hex::encode(&self.0[..characters / 2])
    }
}

impl AsRef<[u8]> for Digest {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// Hashes a series of parts so that no two series give the same input.
#[derive(Default)]
pub struct Hasher(Sha256);

impl Hasher {
    pub fn part(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        let bytes = bytes.as_ref();
        self.0.update((bytes.len() as u64).to_le_bytes());
        self.0.update(bytes);
        self
    }

    pub fn json(&mut self, value: &Value) -> &mut Self {
        self.part(value.to_string())
    }

    pub fn finish(&mut self) -> Digest {
        Digest(self.0.finalize_reset().into())
    }
}

/// The secret key with which hashes are keyed before they are stored.
#[derive(Clone)]
pub struct HashKey(Hmac<Sha256>);

impl HashKey {
    pub fn new(key: &[u8]) -> Result<Self> {
        Hmac::new_from_slice(key).map(Self).map_err(|error| {
            Problem::new(format!("the hash key is unusable: {error}")).hint("restore its Secret from a backup")
        })
    }

    /// Makes a random key. Its hashes match no stored hash, so everything is compared in full.
    pub fn throwaway() -> Result<Self> {
        Self::new(random_hex(32)?.as_bytes())
    }

    /// Returns the keyed form of a hash, which is safe to store.
    pub fn seal(&self, digest: Digest) -> String {
        hex::encode(&self.0.clone().chain_update(digest).finalize().into_bytes()[..12])
    }

    pub fn seal_json(&self, value: &Value) -> String {
        self.seal(Hasher::default().json(value).finish())
    }
}

pub fn random_hex(bytes: usize) -> Result<String> {
    let mut buffer = vec![0; bytes];
    getrandom::fill(&mut buffer).map_err(|error| {
        Problem::new(format!("the system gave no random bytes: {error}")).hint("let this process call getrandom")
    })?;
    Ok(hex::encode(buffer))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_do_not_run_together() {
        assert_ne!(Hasher::default().part("ab").part("c").finish(), Hasher::default().part("a").part("bc").finish());
    }

    #[test]
    fn a_sealed_hash_depends_on_the_key() {
        let seal = |key: &[u8]| HashKey::new(key).unwrap().seal(Digest::of("hunter2"));
        assert_eq!(seal(b"one"), seal(b"one"));
        assert_ne!(seal(b"one"), seal(b"two"));
    }
}
