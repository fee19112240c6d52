//! Turns a spec into what a run needs: the module at one commit, and the values of its variables.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Outputs, Settings};
use towpath_config::packing;
use towpath_config::{Module, View, check_durations, join};
use towpath_core::digest::{Digest, Hasher};
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_core::redact::{self, Redactor};
use towpath_crds::ModuleSpec;
use towpath_git::{Login, Origin};
use towpath_io::threads::blocking;
use towpath_kube::{Cluster, Resource};

/// The file of a service's layered values. Unlike other variables, these are not masked.
pub const VALUES_FILE: &str = "values.tfvars.json";
/// The prefix of variable files that SOPS had encrypted. It sorts them first, so every other file overrides them.
pub const DECRYPTED_FILES: &str = "decrypted-";
pub const SENSITIVE_FILE: &str = "sensitive.tfvars.json";

pub struct Inputs {
    pub archive: Vec<u8>,
    pub path: String,
    pub commit: Option<String>,
    pub variables: Variables,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Variables {
    /// Single variables by name. Terraform parses each value according to its variable's type.
    pub named: BTreeMap<String, String>,
    /// Files by name, weakest first. They win over the named ones.
    pub files: Vec<(String, String)>,
}

/// Where the Secrets that a spec names are.
pub struct Secrets<'a> {
    pub home: &'a Cluster,
    pub namespace: &'a str,
    /// Objects that are not applied yet, and count before the cluster's.
    pub coming: &'a [Value],
}

impl Secrets<'_> {
    async fn get(&self, name: &str) -> Result<Value> {
        let id = Resource::secrets().id(self.namespace, name);
        if let Some(coming) = self.coming.iter().find(|object| object.id() == id) {
            return Ok(coming.clone());
        }
        let absent = || Problem::new(format!("there is no {id}")).hint("create it, or take it out of the spec");
        self.home.objects(Resource::secrets()).get(self.namespace, name).await?.ok_or_else(absent)
    }

    /// Returns the keys and values of all the named Secrets, in order.
    async fn texts(&self, names: &[String]) -> Result<Vec<(String, String)>> {
        let mut texts = Vec::new();
        for name in names {
            for (key, bytes) in self.get(name).await?.secret_data() {
                let binary = || {
                    Problem::new(format!("`{key}` in Secret {name} is not text"))
                        .hint("encode it, and decode it in the module")
                };
                let text = String::from_utf8(bytes).map_err(|_| binary())?;
                if text.contains('\0') {
                    return Err(binary());
                }
                texts.push((key, text));
            }
        }
        Ok(texts)
    }

    pub async fn environment(&self, spec: &ModuleSpec) -> Result<BTreeMap<String, String>> {
        Ok(self.texts(&spec.environment_secrets).await?.into_iter().collect())
    }

    async fn login(&self, name: &str) -> Result<Login> {
        let mut keys: BTreeMap<String, String> = self.texts(&[name.to_owned()]).await?.into_iter().collect();
        match (keys.remove("ssh-privatekey"), keys.remove("password").or(keys.remove("token"))) {
            (Some(key), _) => Ok(Login::Key(key)),
            (_, Some(password)) => Ok(Login::Password {
                user: keys.get("username").map_or("git", |user| user.trim()).to_owned(),
                password: password.trim().to_owned(),
            }),
            _ => Err(Problem::new(format!("Secret {name} holds no credentials"))
                .hint("give it `username` and `password`, or `ssh-privatekey`")),
        }
    }
}

impl Inputs {
    /// Reads the module and the variables that a spec names. Returns `None` while the Secrets of a packed module are not
    /// those that the spec describes.
    pub async fn resolve(spec: &ModuleSpec, secrets: &Secrets<'_>, settings: &Settings) -> Result<Option<Self>> {
        check_durations(spec)?;
        let path = join("", spec.terraform_module_path.as_deref().unwrap_or(""))?;
        let mut variables = Variables::default();
        let (archive, commit) = match (&spec.packed_module, &spec.terraform_module_git_repository) {
            (Some(packed), _) => {
                let mut parts = Vec::new();
                for name in &packed.secrets {
                    parts.push(secrets.get(name).await?);
                }
                let Some((archive, files)) = packing::from_secrets(packed, &parts) else { return Ok(None) };
                variables.files.extend(
                    files.into_iter().map(|(name, bytes)| (name, String::from_utf8_lossy(&bytes).into_owned())),
                );
                (archive, None)
            }
            (None, Some(url)) => fetch(url, spec, path.clone(), secrets, settings).await?,
            (None, None) => return Err(Problem::new("it names no module").hint("set `terraformModuleGitRepository`")),
        };
        for (key, text) in secrets.texts(&spec.terraform_variables_secrets).await? {
            if key.ends_with(".tfvars") || key.ends_with(".tfvars.json") {
                variables.files.push((format!("secret-{key}"), text.trim_start_matches('\u{feff}').to_owned()));
            } else {
                variables.named.insert(key, text);
            }
        }
        Ok(Some(Self { archive, path, commit, variables }))
    }

    pub fn digest(&self) -> Digest {
        Hasher::default().part(&self.archive).part(&self.path).json(&serde_json::json!(self.variables)).finish()
    }
}

async fn fetch(
    url: &str,
    spec: &ModuleSpec,
    path: String,
    secrets: &Secrets<'_>,
    settings: &Settings,
) -> Result<(Vec<u8>, Option<String>)> {
    let is_remote = ["https://", "http://", "ssh://"].iter().any(|scheme| url.starts_with(scheme))
        || (!url.contains("://")
            && url.split_once(':').is_some_and(|(host, _)| host.contains('@') && !host.contains('/')));
    if !is_remote && (settings.in_pod || !url.starts_with("file://")) {
        return Err(Problem::new(format!("{} is not a repository that may be fetched", redact::url(url)))
            .hint("name an https:// or ssh:// URL; file:// works with --terraform-runner local"));
    }
    let login = match &spec.terraform_module_git_secret {
        Some(name) => Some(secrets.login(name).await?),
        None => None,
    };
    let branch = spec.terraform_module_git_branch.as_deref().filter(|branch| !branch.is_empty());
    let origin = Origin::guest(url, branch, login, &settings.cache);
    let read = blocking(move || {
        let hint = "check `terraformModuleGitRepository` and `terraformModuleGitBranch`; a private one needs `terraformModuleGitSecret`";
        let snapshot = origin.snapshot().map_err(|problem| problem.hint(hint))?;
        let module = Module::gather(&View::new(&snapshot, None), &path)?;
        Ok((packing::pack(&module.files)?, snapshot.head.map(|head| head.id)))
    });
    read.await?
}

fn mask_scalars(value: &Value, redactor: &mut Redactor) {
    match value {
        Value::Object(map) => {
            for inner in map.values() {
                mask_scalars(inner, redactor);
            }
        }
        Value::Array(items) => {
            for inner in items {
                mask_scalars(inner, redactor);
            }
        }
        Value::String(text) => redactor.learn_lines(text),
        other => redactor.learn(&other.to_string()),
    }
}

/// Masks the values in a file of variables. For HCL, these are each quoted string and each whole line.
fn mask_file(text: &str, redactor: &mut Redactor) {
    if let Ok(json) = serde_json::from_str::<Value>(text) {
        return mask_scalars(&json, redactor);
    }
    for line in text.lines() {
        for quoted in line.split('"').skip(1).step_by(2) {
            redactor.learn(quoted);
        }
        redactor.learn(line);
    }
}

impl Variables {
    /// Marks as sensitive each output that repeats a decrypted value or another module's sensitive output. Terraform
    /// does not know that those are secret.
    pub fn pass_on_sensitivity(&self, outputs: &mut Outputs) {
        let mut redactor = Redactor::default();
        for (name, text) in &self.files {
            if name == SENSITIVE_FILE || name.starts_with(DECRYPTED_FILES) {
                mask_file(text, &mut redactor);
            }
        }
        for output in outputs.0.values_mut() {
            output.sensitive |= redactor.text(&output.text()) != output.text();
        }
    }

    /// Makes the redactor mask every variable but the layered values.
    pub fn teach(&self, redactor: &mut Redactor) {
        for text in self.named.values() {
            redactor.learn_lines(text);
        }
        for text in self.named.values() {
            mask_file(text, redactor);
        }
        for (name, text) in &self.files {
            if name != VALUES_FILE {
                mask_file(text, redactor);
            }
        }
    }
}
