//! libgit2's process-wide options: timeouts, and the authorities that it trusts.
#![allow(unsafe_code)]

use std::env;
use std::path::PathBuf;
use std::sync::OnceLock;

use super::access::setting;
use towpath_core::problem::{Problem, Result};

const CONNECT_TIMEOUT_MS: i32 = 10_000;
const SILENCE_TIMEOUT_MS: i32 = 60_000;
const SYSTEM_AUTHORITIES: &str = "SSL_CERT_FILE";
/// macOS checks certificates against its keychain, and takes no file.
const READS_FILES: bool = !cfg!(target_os = "macos");

/// Starts libgit2 without the system's certificates. Parsing them takes about 100 ms, and most commands need none.
///
/// It changes the environment for a moment, so it must come before the process starts a thread.
pub fn start_library() {
    let system = env::var_os(SYSTEM_AUTHORITIES);
    // SAFETY: there is no other thread yet.
    unsafe { env::set_var(SYSTEM_AUTHORITIES, "/dev/null") };
    // Any call starts it, and this one sets the default.
    git2::opts::enable_caching(true);
    // SAFETY: as above.
    unsafe {
        match system {
            Some(file) => env::set_var(SYSTEM_AUTHORITIES, file),
            None => env::remove_var(SYSTEM_AUTHORITIES),
        }
    }
}

/// Sets the timeouts and loads the CAs, once. Call it before each connection.
pub fn prepare_for(url: &str) -> Result<()> {
    static TIMEOUTS: OnceLock<Result<()>> = OnceLock::new();
    static AUTHORITIES: OnceLock<Result<()>> = OnceLock::new();
    TIMEOUTS.get_or_init(set_timeouts).clone()?;
    // Plain HTTP counts too, since its proxy may use TLS.
    let may_use_tls = url.get(..4).is_some_and(|scheme| scheme.eq_ignore_ascii_case("http"));
    if READS_FILES && may_use_tls { AUTHORITIES.get_or_init(load_authorities).clone() } else { Ok(()) }
}

/// Returns the file of a private CA that the repository's host uses.
pub fn authority() -> Option<PathBuf> {
    let configured = || git2::Config::open_default().and_then(|config| config.get_path("http.sslCAInfo")).ok();
    setting("TOWPATH_GIT_CA").or_else(|| setting("GIT_SSL_CAINFO")).map(PathBuf::from).or_else(configured)
}

fn set_timeouts() -> Result<()> {
    // SAFETY: only connections read these options, and each one waits in `prepare_for` until this has returned.
    unsafe {
        git2::opts::set_server_connect_timeout_in_milliseconds(CONNECT_TIMEOUT_MS)?;
        Ok(git2::opts::set_server_timeout_in_milliseconds(SILENCE_TIMEOUT_MS)?)
    }
}

fn load_authorities() -> Result<()> {
    // SAFETY: only connections over TLS read them, and each one waits in `prepare_for` until this has returned.
    let load = |file: &PathBuf| unsafe { git2::opts::set_ssl_cert_file(file) };
    let private = authority();
    // A machine may have none, and rely on the private one or on OpenSSL's folder.
    if let Some(system) = openssl_probe::probe().cert_file.filter(|file| Some(file) != private.as_ref()) {
        let _ = load(&system);
    }
    let Some(file) = private else { return Ok(()) };
    load(&file).map_err(|error| {
        Problem::new(format!("cannot load the CA file {}: {}", file.display(), error.message()))
            .hint("point TOWPATH_GIT_CA at a PEM file")
    })
}
