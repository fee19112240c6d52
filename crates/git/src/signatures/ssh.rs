//! OpenSSH's format for signatures, as Git uses it. `ring` does the cryptography.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use ring::digest::{SHA256, SHA512, digest};
use ring::signature::{self as algorithms, Ed25519KeyPair, KeyPair, RsaPublicKeyComponents, UnparsedPublicKey};

use super::wire::{Reader, armor, strings, unarmor};

const MAGIC: &[u8] = b"SSHSIG";
const LABEL: &str = "SSH SIGNATURE";
/// A signature made for another purpose must not count for Git.
pub const NAMESPACE: &str = "git";
const ED25519: &str = "ssh-ed25519";
const P256: &str = "ecdsa-sha2-nistp256";
const P384: &str = "ecdsa-sha2-nistp384";
const RSA: &str = "ssh-rsa";
const TOKEN_ED25519: &str = "sk-ssh-ed25519@openssh.com";
const TOKEN_P256: &str = "sk-ecdsa-sha2-nistp256@openssh.com";
pub const KEY_TYPES: [&str; 6] = [ED25519, P256, P384, RSA, TOKEN_ED25519, TOKEN_P256];

/// Returns a key's fingerprint as `ssh-keygen -l` prints it.
pub fn fingerprint(key: &[u8]) -> String {
    format!("SHA256:{}", STANDARD_NO_PAD.encode(digest(&SHA256, key)))
}

fn signed_data(content: &[u8], hash: &[u8]) -> Option<Vec<u8>> {
    let algorithm = match hash {
        b"sha256" => &SHA256,
        b"sha512" => &SHA512,
        _ => return None,
    };
    Some([MAGIC, &strings(&[NAMESPACE.as_bytes(), b"", hash, digest(algorithm, content).as_ref()])].concat())
}

/// Returns the public key that made `signature` over `content`, or `None` if the signature is not valid.
pub fn signer(signature: &str, content: &[u8]) -> Option<Vec<u8>> {
    let bytes = unarmor(LABEL, signature)?;
    let mut reader = Reader(bytes.strip_prefix(MAGIC)?);
    let version = reader.number()?;
    let key = reader.string()?;
    let namespace = reader.string()?;
    let _reserved = reader.string()?;
    let hash = reader.string()?;
    let signature_blob = reader.string()?;
    let is_for_git = version == 1 && namespace == NAMESPACE.as_bytes() && reader.0.is_empty();
    if !is_for_git {
        return None;
    }
    let is_valid = verify(Reader(key), Reader(signature_blob), signed_data(content, hash)?)?;
    is_valid.then(|| key.to_vec())
}

fn verify(mut key: Reader, mut signature_blob: Reader, mut data: Vec<u8>) -> Option<bool> {
    let kind = str::from_utf8(key.string()?).ok()?;
    let method = str::from_utf8(signature_blob.string()?).ok()?;
    let value = signature_blob.string()?;
    if kind == RSA {
        let parameters = match method {
            "rsa-sha2-256" => &algorithms::RSA_PKCS1_2048_8192_SHA256,
            "rsa-sha2-512" => &algorithms::RSA_PKCS1_2048_8192_SHA512,
            _ => return None,
        };
        let e = key.integer()?;
        let n = key.integer()?;
        return Some(RsaPublicKeyComponents { n, e }.verify(parameters, &data, &padded(value, n.len())?).is_ok());
    }
    let (algorithm, value): (&'static dyn algorithms::VerificationAlgorithm, _) = match kind {
        _ if method != kind => return None,
        ED25519 | TOKEN_ED25519 => (&algorithms::ED25519, value.to_vec()),
        P256 | TOKEN_P256 => (&algorithms::ECDSA_P256_SHA256_FIXED, fixed_pair(value, 32)?),
        P384 => (&algorithms::ECDSA_P384_SHA384_FIXED, fixed_pair(value, 48)?),
        _ => return None,
    };
    if kind.contains("ecdsa") {
        let _curve = key.string()?;
    }
    let point = key.string()?;
    if kind.starts_with("sk-") {
        // A hardware token signs its application, its flags and its counter too.
        data = [digest(&SHA256, key.string()?).as_ref(), signature_blob.bytes(5)?, digest(&SHA256, &data).as_ref()]
            .concat();
    }
    Some(UnparsedPublicKey::new(algorithm, point).verify(&data, &value).is_ok())
}

fn padded(number: &[u8], length: usize) -> Option<Vec<u8>> {
    Some([&vec![0; length.checked_sub(number.len())?], number].concat())
}

fn fixed_pair(value: &[u8], length: usize) -> Option<Vec<u8>> {
    let mut pair = Reader(value);
    Some([padded(pair.integer()?, length)?, padded(pair.integer()?, length)?].concat())
}

/// Reads an Ed25519 private key that has no passphrase. It returns `None` for any other file.
pub fn plain_key(file: &str) -> Option<Ed25519KeyPair> {
    let bytes = unarmor("OPENSSH PRIVATE KEY", file)?;
    let mut outer = Reader(bytes.strip_prefix(b"openssh-key-v1\0")?);
    let cipher = outer.string()?;
    let _kdf_name = outer.string()?;
    let _kdf_options = outer.string()?;
    let key_count = outer.number()?;
    let _public = outer.string()?;

    let mut inner = Reader(outer.string()?);
    let _check = inner.bytes(8)?;
    let kind = inner.string()?;
    let public = inner.string()?;
    let private = inner.string()?;
    if cipher != b"none" || key_count != 1 || kind != ED25519.as_bytes() {
        return None;
    }
    Ed25519KeyPair::from_seed_and_public_key(private.get(..32)?, public).ok()
}

fn public_key(key: &Ed25519KeyPair) -> Vec<u8> {
    strings(&[ED25519.as_bytes(), key.public_key().as_ref()])
}

pub fn sign(key: &Ed25519KeyPair, content: &[u8]) -> Option<String> {
    let signature_blob = strings(&[ED25519.as_bytes(), key.sign(&signed_data(content, b"sha512")?).as_ref()]);
    let fields = strings(&[&public_key(key), NAMESPACE.as_bytes(), b"", b"sha512", &signature_blob]);
    Some(armor(LABEL, &[MAGIC, &1_u32.to_be_bytes(), &fields].concat()))
}
