//! The namespace where state, archives, copied variables and runners live. Nothing prunes it.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::access::create;
use super::run::STEP_LABEL;
use super::{Inputs, Run};
use towpath_config::packing::MAX_ARCHIVE_PART_BYTES;
use towpath_core::digest::{Digest, HashKey, Hasher};
use towpath_core::object::{self, Object};
use towpath_core::problem::{Problem, Result};
use towpath_kube::tenant::STATE_STORE_ANNOTATION;
use towpath_kube::{Cluster, Lease, Objects, Query, Resource};

pub const STATE_STORE_NAMESPACE: &str = "towpath-terraform";
pub(super) const RUNNER_ACCOUNT: &str = "runner";
/// This label has the state's key. It is on all of a state's objects except the state's own Secret and Lease.
pub(super) const OWNER_LABEL: &str = "towpath.dev/state";
const STATE_PREFIX: &str = "tfstate-default-";
const ARCHIVE_LABEL: &str = "towpath.dev/archive";
/// The limit on an archive's parts. A run reports how many parts its archives have, and could name any number.
const MAX_PARTS: usize = 1000;

/// The part of the state store that belongs to one state.
#[derive(Clone, Copy)]
pub struct StateStore<'a> {
    pub home: &'a Cluster,
    pub namespace: &'a str,
    pub key: &'a str,
}

/// Bytes of any length, named by their hash.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Archive {
    pub digest: String,
    parts: usize,
}

/// A run's inputs as archives in the state store. Using them needs neither their repository nor their Secrets.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StoredInputs {
    pub module: Archive,
    pub path: String,
    pub commit: Option<String>,
    pub variables: Archive,
}

impl StoredInputs {
    pub fn seal(&self, key: &HashKey) -> String {
        key.seal_json(&json!([self.module, self.path, self.variables]))
    }

    /// Compares all but the commit, since a commit that leaves the module as it is changes nothing.
    pub fn is_same_as(&self, other: &Self) -> bool {
        (&self.module, &self.path, &self.variables) == (&other.module, &other.path, &other.variables)
    }
}

impl Archive {
    pub fn of(bytes: &[u8]) -> Self {
        Self { digest: Digest::of(bytes).short(32), parts: bytes.len().div_ceil(MAX_ARCHIVE_PART_BYTES) }
    }
}

impl Inputs {
    fn variables_text(&self) -> Vec<u8> {
        json!(self.variables).to_string().into_bytes()
    }

    pub fn as_stored(&self) -> StoredInputs {
        StoredInputs {
            module: Archive::of(&self.archive),
            path: self.path.clone(),
            commit: self.commit.clone(),
            variables: Archive::of(&self.variables_text()),
        }
    }
}

impl<'a> StateStore<'a> {
    /// Returns the namespace of a TerraformState's state store. Each tenant has a namespace of its own, since a module may
    /// use any service account there.
    pub fn namespace_of(state: &Value) -> String {
        Self::namespace_for(state.annotation(STATE_STORE_ANNOTATION))
    }

    /// `tenant` is the project's name, if that has bounds.
    pub fn namespace_for(tenant: Option<&str>) -> String {
        match tenant {
            Some(project) if project.len() <= 45 => format!("{STATE_STORE_NAMESPACE}-{project}"),
            Some(project) => format!("{STATE_STORE_NAMESPACE}-{}", Digest::of(project).short(32)),
            None => STATE_STORE_NAMESPACE.to_owned(),
        }
    }

    pub fn is_namespace(name: &str) -> bool {
        name.strip_prefix(STATE_STORE_NAMESPACE).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
    }

    /// Returns a TerraformState's key. It depends only on the names, so an object that is created again finds its state.
    pub fn key_of(namespace: &str, name: &str) -> String {
        let start: String = name.chars().take(24).map(|c| if c == '.' { '-' } else { c }).collect();
        format!("{}-{}x", start.trim_end_matches('-'), Hasher::default().part(namespace).part(name).finish().short(14))
    }

    /// Creates the namespace, and the service account for Pods that name no other. That account has no rights, since each
    /// run gets its own.
    pub async fn install(home: &Cluster, namespace: &str) -> Result<()> {
        Self::install_namespace(home, namespace).await?;
        if home.objects(Resource::service_accounts()).get(namespace, RUNNER_ACCOUNT).await?.is_none() {
            let account = json!({"metadata": {"namespace": namespace, "name": RUNNER_ACCOUNT}});
            create(home, Resource::service_accounts(), account).await?;
        }
        Ok(())
    }

    pub(super) async fn install_namespace(home: &Cluster, name: &str) -> Result<()> {
        if home.objects(Resource::namespaces()).get("", name).await?.is_none() {
            let namespace = json!({"metadata": {"name": name, "annotations": {"towpath.dev/prune": "never"}}});
            create(home, Resource::namespaces(), namespace).await?;
        }
        Ok(())
    }

    pub fn secrets(&self) -> Objects<'a> {
        self.home.objects(Resource::secrets())
    }

    /// Returns the name of the state's Secret, which is the name that Terraform's `kubernetes` backend would use.
    pub fn state_secret_of(key: &str) -> String {
        format!("{STATE_PREFIX}{key}")
    }

    pub fn state_secret(&self) -> String {
        Self::state_secret_of(self.key)
    }

    /// The key of the state that a Secret of the state store belongs to.
    pub fn key_in(secret: &Value) -> Option<&str> {
        secret.label(OWNER_LABEL).or(secret.name().strip_prefix(STATE_PREFIX))
    }

    /// The name of the Lease that locks the state.
    pub(super) fn lock_name(&self) -> String {
        format!("lock-{}", self.state_secret())
    }

    pub(super) fn secret(&self, name: &str, data: BTreeMap<&str, &[u8]>) -> Value {
        let mut secret = object::secret(self.namespace, name, data);
        secret.set_metadata("labels", OWNER_LABEL, self.key);
        secret
    }

    pub fn record_name_of(key: &str) -> String {
        format!("record.{key}")
    }

    /// The key of the state that this Secret is the record of, if it is a record.
    pub fn key_of_record(secret: &Value) -> Option<&str> {
        let key = secret.label(OWNER_LABEL)?;
        (Self::is_namespace(secret.namespace()) && secret.name() == Self::record_name_of(key)).then_some(key)
    }

    fn record_name(&self) -> String {
        Self::record_name_of(self.key)
    }

    /// Returns the controller's record of the state, and the Secret that it was read from.
    pub async fn read_record<T: DeserializeOwned>(&self) -> Result<Option<(T, Value)>> {
        let Some(secret) = self.secrets().get(self.namespace, &self.record_name()).await? else { return Ok(None) };
        Ok(Some((parse_record(&secret)?, secret)))
    }

    /// Returns the record and its Secret for every state in the namespaces that `state_stores` selects.
    pub async fn records<T: DeserializeOwned>(home: &Cluster, state_stores: Query) -> Result<Vec<(T, Value)>> {
        let query = state_stores.labelled(format!("{OWNER_LABEL},!{ARCHIVE_LABEL},!{STEP_LABEL}"));
        let mut secrets = home.objects(Resource::secrets()).list(&query).await?;
        secrets.retain(|secret| Self::key_of_record(secret).is_some());
        secrets.into_iter().map(|secret| Ok((parse_record(&secret)?, secret))).collect()
    }

    /// Writes the record, and fails if its Secret has changed since `before`. `label` lets others find the record without
    /// reading it.
    pub async fn write_record(
        &self,
        record: &impl Serialize,
        label: Option<&str>,
        before: Option<&Value>,
    ) -> Result<Value> {
        let mut secret = self.secret(&self.record_name(), [("record", json!(record).to_string().as_bytes())].into());
        if let Some(label) = label {
            secret.set_metadata("labels", label, "true");
        }
        match before {
            Some(before) if before["data"] == secret["data"] => Ok(before.clone()),
            Some(before) => self.secrets().replace(before, secret).await,
            None => self.secrets().create(&secret).await?.ok_or_else(|| {
                Problem::new(format!("someone else made {}", secret.id())).hint("try again").transient()
            }),
        }
    }

    fn part_name(&self, archive: &Archive, part: usize) -> String {
        format!("archive.{}.{}.{part}", self.key, archive.digest)
    }

    pub(super) fn part_names(&self, archive: &Archive) -> impl Iterator<Item = String> {
        (0..archive.parts.min(MAX_PARTS)).map(move |number| self.part_name(archive, number))
    }

    pub async fn put(&self, bytes: &[u8]) -> Result<Archive> {
        let archive = Archive::of(bytes);
        for (number, part) in bytes.chunks(MAX_ARCHIVE_PART_BYTES).enumerate() {
            self.put_part(&archive, number, part).await?;
        }
        Ok(archive)
    }

    pub(super) async fn put_part(&self, archive: &Archive, number: usize, part: &[u8]) -> Result<()> {
        let mut secret = self.secret(&self.part_name(archive, number), [("part", part)].into());
        secret.set_metadata("labels", ARCHIVE_LABEL, &archive.digest);
        self.secrets().create(&secret).await.map(drop)
    }

    pub async fn get(&self, archive: &Archive) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for name in self.part_names(archive) {
            let secret = self.secrets().get(self.namespace, &name).await?;
            bytes.extend(secret.and_then(|secret| secret.secret_data().remove("part")).unwrap_or_default());
        }
        let damaged = || {
            Problem::new(format!("an archive of {} in {} is missing or damaged", self.key, self.namespace))
                .hint("restore it from a backup")
        };
        if Archive::of(&bytes) == *archive { Ok(bytes) } else { Err(damaged()) }
    }

    pub(super) async fn get_json<T: DeserializeOwned>(&self, archive: &Archive) -> Result<T> {
        serde_json::from_slice(&self.get(archive).await?)
            .map_err(|_| Problem::new("an archive is of another release").hint("give the runner this Towpath's image"))
    }

    pub async fn put_inputs(&self, inputs: &Inputs) -> Result<StoredInputs> {
        self.put(&inputs.archive).await?;
        self.put(&inputs.variables_text()).await?;
        Ok(inputs.as_stored())
    }

    async fn own(&self, more: &str) -> Result<Vec<Value>> {
        let query = Query {
            metadata_only: true,
            ..Query::within(self.namespace).labelled(format!("{OWNER_LABEL}={}{more}", self.key))
        };
        self.secrets().list(&query).await
    }

    /// Deletes the state's archives, except these.
    pub async fn keep_only(&self, archives: &[&Archive]) -> Result<()> {
        for secret in self.own(&format!(",{ARCHIVE_LABEL}")).await? {
            if !archives.iter().any(|archive| secret.label(ARCHIVE_LABEL) == Some(&archive.digest)) {
                self.secrets().delete(&secret).await?;
            }
        }
        Ok(())
    }

    /// Deletes the state's ended runs, except those with these numbers.
    pub async fn keep_runs(&self, numbers: &[u64]) -> Result<()> {
        for run in self.own(&format!(",{STEP_LABEL}=ended")).await? {
            if !numbers.iter().any(|number| run.name() == Run::name(self.key, *number)) {
                self.secrets().delete(&run).await?;
            }
        }
        Ok(())
    }

    /// Removes the state and all that belongs to it. The record goes last, since it shows that the state was destroyed.
    pub async fn clear(&self) -> Result<()> {
        self.secrets().delete_named(self.namespace, &self.state_secret()).await?;
        self.home.objects(Lease::resource()).delete_named(self.namespace, &self.lock_name()).await?;
        let mut secrets = self.own("").await?;
        secrets.sort_by_key(|secret| secret.name() == self.record_name());
        for secret in secrets {
            self.secrets().delete(&secret).await?;
        }
        Ok(())
    }
}

fn parse_record<T: DeserializeOwned>(secret: &Value) -> Result<T> {
    let record = secret.secret_data().get("record").and_then(|bytes| serde_json::from_slice(bytes).ok());
    record.ok_or_else(|| Problem::new(format!("cannot read {}", secret.id())).hint("use the Towpath that wrote it"))
}
