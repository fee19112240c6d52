//! What the process's environment says: variables, and the user's folders.

use std::env;
use std::path::PathBuf;

use super::runner::RUNNER_IMAGE;
use towpath_render::Renderer;

/// Returns an environment variable's trimmed value. An empty one counts as unset.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Returns the renderer for a command that has no `--runner-image` flag.
pub fn renderer() -> Renderer {
    Renderer::new(&cache_folder(), variable("TOWPATH_RUNNER_IMAGE").as_deref().unwrap_or(RUNNER_IMAGE))
}

fn folder_from(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// Towpath's folder under an XDG base folder.
fn user_folder(variable: &str, in_home: &str) -> PathBuf {
    folder_from(variable).unwrap_or_else(|| env::home_dir().unwrap_or_default().join(in_home)).join("towpath")
}

pub fn state_folder() -> PathBuf {
    user_folder("XDG_STATE_HOME", ".local/state")
}

pub fn cache_folder() -> PathBuf {
    folder_from("TOWPATH_CACHE_DIR").unwrap_or_else(|| user_folder("XDG_CACHE_HOME", ".cache"))
}
