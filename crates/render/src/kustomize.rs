//! Runs Kustomize on a copy of the files that a kustomization refers to.

use super::scratch::ScratchDir;
use super::{Declared, MAX_RENDER_MEMORY_BYTES, RENDER_TIMEOUT, Renderer, declared, on_blocking_thread};
use towpath_config::{SourceFile, yaml_stem};
use towpath_core::problem::{Problem, Result};
use towpath_core::redact::Redactor;
use towpath_core::yaml::{Duplicates, Node};
use towpath_io::process::Program;

impl Renderer {
    pub(super) async fn kustomize(&self, root: &str, files: Vec<SourceFile>) -> Result<Vec<Declared>, Vec<Problem>> {
        let origin = files
            .iter()
            .map(|file| &file.path)
            .find(|path| path.strip_prefix(root).is_some_and(|name| name.to_lowercase().starts_with("/kustomization")));
        let origin = origin.map_or(root, String::as_str).to_owned();
        self.kustomize_version().await?;
        match self.build(root, files.clone()).await {
            Ok(output) => on_blocking_thread(move || declared::from_output(&output, |_| origin.clone())).await,
            Err(problem) => on_blocking_thread(move || Err(explain(problem.in_file(&origin), &files))).await,
        }
    }

    /// Runs `kustomize build` in the folder `root` of the files. The caller must mask secrets in the error.
    pub(super) async fn build(&self, root: &str, files: Vec<SourceFile>) -> Result<Vec<u8>> {
        let _permit = self.programs.acquire().await;
        let scratch = ScratchDir::with(files).await?;
        let mut program = Program::new("kustomize", RENDER_TIMEOUT)
            .with_memory(MAX_RENDER_MEMORY_BYTES)
            .args(["build", "."])
            .in_folder(&scratch.path().join(root));
        for (name, value) in &self.git_environment {
            program = program.env(name, value);
        }
        // Remote bases are cloned by Git, which must neither prompt nor follow a submodule to this machine's files.
        let output = program.env("GIT_TERMINAL_PROMPT", "0").env("GIT_ALLOW_PROTOCOL", "https:http:ssh").run().await;
        let output = output.map_err(|problem| Problem {
            message: format!("kustomize: {}", scratch.tidy(&problem.message)),
            hint: problem.hint.clone().or(Some("mend what it names".to_owned())),
            ..problem
        });
        scratch.remove().await;
        output
    }
}

/// Improves Kustomize's error, which hides syntax errors and quotes whole objects. This parses the files itself, to
/// report a syntax error at its position or else to mask their secrets.
fn explain(problem: Problem, files: &[SourceFile]) -> Vec<Problem> {
    let mut redactor = Redactor::default();
    for source in files {
        let is_yaml = yaml_stem(&source.path).is_some();
        let name = source.path.rsplit('/').next().unwrap_or("");
        match source.text().and_then(|file| file.documents(Duplicates::Refuse)) {
            Err(syntax) if is_yaml && (problem.message.contains(name) || problem.message.contains("yaml: ")) => {
                return vec![syntax];
            }
            Ok(documents) if is_yaml => {
                for document in &documents {
                    learn_secrets(document, false, &mut redactor);
                }
            }
            _ => {
                // An env file or a generator's data, any line of which may be a secret.
                for line in String::from_utf8_lossy(&source.blob.bytes).lines() {
                    redactor.learn(line.split_once('=').map_or(line, |(_, value)| value));
                }
            }
        }
    }
    vec![redactor.problem(problem)]
}

/// Learns the values of Secrets, of generators' literals, and of patches, which may be meant for a Secret.
pub(super) fn learn_secrets(node: &Node, is_secret: bool, redactor: &mut Redactor) {
    let kind = node.get("target").unwrap_or(node).get("kind").and_then(Node::as_typed);
    if !is_secret
        && kind.is_some_and(|kind| !matches!(kind, "Secret" | "Kustomization" | "Component") && !kind.ends_with("List"))
    {
        return;
    }
    if is_secret && let Some(text) = node.as_typed() {
        redactor.learn(text);
        for line in text.lines().filter(|line| !line.contains("op: ") && !line.contains("path: ")) {
            if let Some((_, value)) = line.split_once(['=', ':']) {
                redactor.learn(value.trim_matches([' ', '"', '\'']));
            }
        }
    }
    for item in node.items() {
        learn_secrets(item, is_secret, redactor);
    }
    for (key, value) in node.entries() {
        // In a JSON Patch operation, only `value` can be secret.
        if node.get("op").is_some() && key.as_typed() != Some("value") {
            continue;
        }
        let holds_secrets = matches!(key.as_typed(), Some("data" | "stringData" | "literals" | "patch" | "value"));
        learn_secrets(value, is_secret || holds_secrets, redactor);
    }
}
