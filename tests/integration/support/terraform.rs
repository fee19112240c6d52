//! A world that runs Terraform as processes, on the second control plane, since a cluster has one set of controllers.

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Background, Second, World, eventually, setting};

/// Keeps one file, named by `name`, in the folder `things`. Changing `name` replaces it, and `note` only updates.
pub const MODULE: &str = r#"
variable "things" {}
variable "name" { default = "" }
variable "note" { default = "" }
variable "password" {
  default   = "none"
  sensitive = true
}
resource "terraform_data" "note" { input = var.note }
resource "local_file" "thing" {
  filename = "${var.things}/${coalesce(var.name, terraform_data.note.id)}"
  content  = var.password
}
output "path" { value = local_file.thing.filename }
output "note" { value = var.note }
output "password" {
  value     = var.password
  sensitive = true
}
"#;

const LIST_VAULT: &str = "get secrets -n towpath-terraform -o name";

pub struct Yard {
    pub world: World,
    pub second: Second,
    /// The vault's Secrets that earlier tests have left.
    others: String,
}

impl Deref for Yard {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

pub fn custom_resource(kind: &str, metadata: &str, spec: &str) -> String {
    format!("apiVersion: towpath.dev/v1alpha1\nkind: {kind}\nmetadata: {{{metadata}}}\nspec: {{{spec}}}\n")
}

impl Yard {
    pub fn new() -> Self {
        let second = Second::take();
        let mut world = second.world();
        world.set("TOWPATH_TERRAFORM_RUNNER", "local");
        world.set("TF_CLI_CONFIG_FILE", setting("TF_CLI_CONFIG_FILE"));
        let others = world.kubectl(LIST_VAULT).ok().stdout;
        let yard = Self { world, second, others };
        fs::create_dir(yard.folder()).unwrap();
        yard
    }

    pub fn folder(&self) -> PathBuf {
        self.home().join("things")
    }

    /// The names of the files that Terraform keeps.
    pub fn things(&self) -> Vec<String> {
        let mut names: Vec<_> = fs::read_dir(self.folder())
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    /// Commits the module to the folder `module`, and returns a spec that names it and its Secret `variables`.
    pub fn module(&self, text: &str) -> String {
        self.write("../module/main.tf", text);
        self.commit();
        self.kubectl("create namespace PROJECT-dev");
        self.kubectl(&format!(
            "create secret generic variables --from-literal things={} --from-literal password=hunter2-PROJECT",
            self.folder().display()
        ));
        let repository = format!("terraformModuleGitRepository: 'file://{}'", self.repository().display());
        format!(
            "{repository}, terraformModuleGitBranch: main, terraformModulePath: module, terraformVariablesSecrets: [variables]"
        )
    }

    /// A server with no repository.
    pub fn controllers(&self) -> Background {
        let server = self.serve("--interval 500ms");
        eventually("the kinds are served", || {
            self.kubectl("get clusterclaims,clusterclasses,terraformstates").code == Some(0)
        });
        server
    }

    #[track_caller]
    pub fn await_status(&self, object: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let mut status = Value::Null;
        eventually(&format!("{object} is as expected"), || {
            status = self.get(object)["status"].clone();
            holds(&status)
        });
        status
    }

    #[track_caller]
    pub fn await_reason(&self, object: &str, reason: &str) -> Value {
        self.await_status(object, |status| status["conditions"][0]["reason"] == reason)
    }

    /// The names of the vault's Secrets for the states whose names start so.
    pub fn vault(&self, state: &str) -> Vec<String> {
        let all = self.kubectl(LIST_VAULT).ok().stdout;
        let is_its = |name: &&str| {
            let key = name.split('.').nth(1).or(name.strip_prefix("secret/tfstate-default-"));
            key.is_some_and(|key| key.starts_with(state) && !self.others.contains(key))
        };
        all.lines().filter(is_its).map(str::to_owned).collect()
    }
}

impl World {
    /// Makes the objects of these kinds count as made with kubectl, so that deleting them destroys their resources.
    pub fn disown(&self, kinds: &str) {
        self.kubectl(&format!("label {kinds} --all towpath.dev/project-")).ok();
    }

    pub fn secret_text(&self, secret: &str, key: &str) -> String {
        self.kubectl(&format!("get secret {secret} -o go-template={{{{.data.{key}|base64decode}}}}")).stdout
    }

    /// Declares a pool, labelled `pool: PROJECT`, of at most one real control plane, which keeps its files in `folder`.
    pub fn pool_of_clusters(&self, folder: &Path) {
        self.copy_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("example-pool/control-plane"), "../control-plane");
        self.kubectl("create namespace PROJECT-pool").ok();
        self.kubectl(&format!(
            "create secret generic where -n PROJECT-pool --from-literal folder={}",
            folder.display()
        ))
        .ok();
        let spec = "maximum: 1, terraformModulePath: control-plane, terraformVariablesSecrets: [where], allowedNamespaces: [towpath-system]";
        let metadata = "name: local, namespace: PROJECT-pool, labels: {pool: PROJECT}";
        self.write("cluster-classes/local.yaml", &custom_resource("ClusterClass", metadata, spec));
    }
}
