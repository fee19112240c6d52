//! Runs the real `sops`, with the keys that the project may use and no others.

use std::env;
use std::path::{Path, PathBuf};

use super::encrypted_file::{EncryptedFile, Format};
use crate::{MAX_RENDER_MEMORY_BYTES, RENDER_TIMEOUT};
use towpath_core::problem::{Problem, Result};
use towpath_core::redact::MASK;
use towpath_core::yaml::normalise;
use towpath_io::process::Program;
use towpath_io::threads::blocking;

/// The exit code with which `sops` says that none of its keys decrypts the file.
const NO_KEY_EXIT_CODE: i32 = 128;
const VAULT_ALLOWLIST_VARIABLE: &str = "SOPS_HC_VAULT_ALLOWLIST";

/// What may decrypt a project's SOPS files.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Keys {
    /// Whatever `sops` finds by this process's environment and home.
    #[default]
    Ambient,
    /// The age identities in this file, which is read at every use, and nothing else.
    AgeFile(PathBuf),
    None,
}

/// Why a file stays encrypted.
pub enum DecryptError {
    /// Someone who has the key, and `sops`, could read it.
    Locked(Problem),
    /// The file is invalid, so no key would help.
    Damaged(Problem),
}

impl Keys {
    /// The only age keys that `sops` may have; `None` where it may look for its own.
    pub(super) async fn identities(&self) -> Result<Option<String>> {
        match self {
            Self::Ambient => Ok(None),
            Self::AgeFile(path) => {
                let path = path.clone();
                blocking(move || read_identities(&path)).await?.map(Some)
            }
            Self::None => Err(Problem::new("the project has no key").hint("ask the server's operator for an age key")),
        }
    }
}

fn read_identities(path: &Path) -> Result<String> {
    let unusable = |cause: String| {
        Problem::new(format!("cannot use the project's key {}: {cause}", path.display()))
            .hint("have the server's operator put a file from `age-keygen` there")
    };
    let bytes = std::fs::read(path).map_err(|error| unusable(error.to_string()))?;
    let text = normalise(&bytes).unwrap_or_default();
    // A plugin's identity would run a program.
    let keys: Vec<&str> = text.lines().map(str::trim).filter(|line| line.starts_with("AGE-SECRET-KEY-")).collect();
    if keys.is_empty() { Err(unusable("it holds no age key".to_owned())) } else { Ok(keys.join("\n")) }
}

/// Runs `sops` on the file. The plain text passes only through pipes, and is not written to disk.
pub async fn decrypt(file: &EncryptedFile, identities: Option<&str>) -> Result<Vec<u8>, DecryptError> {
    let program = match identities {
        Some(keys) => {
            let input = file.with_only_age_keys().map_err(DecryptError::Damaged)?;
            Program::isolated("sops", RENDER_TIMEOUT).await.env("SOPS_AGE_KEY", keys).input(input)
        }
        None => {
            // A file names its Vault, and would be sent this process's token.
            let vaults = env::var_os(VAULT_ALLOWLIST_VARIABLE).or(env::var_os("VAULT_ADDR")).unwrap_or("none".into());
            Program::new("sops", RENDER_TIMEOUT).env(VAULT_ALLOWLIST_VARIABLE, vaults).input(file.text.as_str())
        }
    };
    let format = file.format.name();
    let program = program.with_memory(MAX_RENDER_MEMORY_BYTES).args(["--config", "/dev/null", "--decrypt"]);
    let program = program.args(["--input-type", format, "--output-type", format, "/dev/stdin"]);
    let ended = program.run_allowing_failure().await.map_err(DecryptError::Locked)?;
    match ended.status.code() {
        Some(0) if identities.is_some() && file.format == Format::Yaml => {
            Ok(ended.output.strip_prefix(b"{}\n---\n").unwrap_or(&ended.output).to_vec())
        }
        Some(0) => Ok(ended.output),
        Some(NO_KEY_EXIT_CODE) => Err(DecryptError::Locked(no_key(&ended.errors, identities.is_some()))),
        // The error that `sops` prints would quote values, or hashes of them.
        _ => Err(DecryptError::Damaged(
            Problem::new("it was changed after it was encrypted, or names no key that Towpath may use")
                .hint("`sops decrypt` on it says more; restore it, and change it only with `sops edit`"),
        )),
    }
}

fn no_key(errors: &str, is_for_project: bool) -> Problem {
    let lines = || errors.lines().map(str::trim);
    let wanted: Vec<&str> =
        lines().filter_map(|line| line.strip_suffix(": FAILED")).filter(|key| !key.starts_with("Group ")).collect();
    let wanted = towpath_core::wording::list(&wanted, 3);
    if is_for_project {
        return Problem::new("it is not encrypted for the project's age key")
            .hint("add that key's recipient to .sops.yaml, and run `sops updatekeys` on the file");
    }
    let hint = "set SOPS_AGE_KEY_FILE, or whatever else `sops` needs for one of its keys";
    if wanted.split(", ").all(|key| key.starts_with("age1")) {
        return Problem::new(format!("`sops` has no key for {wanted}")).hint(hint);
    }
    let words =
        lines().filter_map(|line| line.trim_start_matches("- ").strip_prefix('|')).flat_map(str::split_whitespace);
    let cause: Vec<&str> = words.map(|word| if word.contains("AGE-SECRET-KEY") { MASK } else { word }).collect();
    Problem::new(format!("`sops` has no key for {wanted:.300}: {:.400}", cause.join(" "))).hint(hint)
}
