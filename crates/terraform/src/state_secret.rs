//! Keeps one state in a Secret, and its lock in a Lease.
//!
//! Both have the names and the format of Terraform's `kubernetes` backend, so a person can open them with that.

use std::io::{Read, Write};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use super::StateStore;
use towpath_core::object::{self, Object};
use towpath_core::problem::{Problem, Result};
use towpath_io::threads::blocking;
use towpath_kube::{Lease, Objects};

const STATE_KEY: &str = "tfstate";
const LOCK_INFO_ANNOTATION: &str = "app.terraform.io/lock-info";
const MAX_SECRET_BYTES: usize = 1 << 20;
pub const MAX_STATE_BYTES: usize = 256 << 20;

pub struct StateSecret<'a>(pub StateStore<'a>);

pub enum Locking {
    Taken,
    /// Someone else holds the lock with this id.
    HeldAs(String),
}

impl StateSecret<'_> {
    /// Whether this Secret has a state in it.
    fn has_state(secret: &Value) -> bool {
        !secret["data"][STATE_KEY].is_null()
    }

    /// Whether this Secret has only been prepared for a state.
    pub fn is_empty(secret: &Value) -> bool {
        secret.label("tfstate").is_some() && !Self::has_state(secret)
    }

    /// The state in this Secret, as JSON text.
    pub fn unpack(secret: &Value) -> Result<Vec<u8>> {
        let packed = secret.secret_data().remove(STATE_KEY).unwrap_or_default();
        let mut state = Vec::new();
        match GzDecoder::new(packed.as_slice()).take(MAX_STATE_BYTES as u64).read_to_end(&mut state) {
            Ok(_) => Ok(state),
            Err(_) if packed.len() == MAX_SECRET_BYTES => {
                Err(Problem::new(format!("{} holds only the first part of a state", secret.id()))
                    .hint("move the state to a backend that the module names"))
            }
            Err(error) => Err(Problem::new(format!("the state in {} is damaged: {error}", secret.id()))
                .hint("restore it from a backup")),
        }
    }

    fn leases(&self) -> Objects<'_> {
        self.0.home.objects(Lease::resource())
    }

    fn metadata(&self, name: &str) -> Value {
        let labels = json!({
            "app.kubernetes.io/managed-by": "terraform",
            "tfstate": "true",
            "tfstateSecretSuffix": self.0.key,
            "tfstateWorkspace": "default",
        });
        json!({"namespace": self.0.namespace, "name": name, "labels": labels})
    }

    /// Creates an empty Lease, and for a new state an empty Secret, since a run in a Pod may create neither.
    pub async fn prepare(&self, is_new: bool) -> Result<()> {
        if is_new {
            self.secret().await?;
        }
        self.lease().await.map(drop)
    }

    async fn secret(&self) -> Result<Value> {
        let mut empty =
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": self.metadata(&self.0.state_secret())});
        empty.set_metadata("annotations", "encoding", "gzip");
        get_or_create(&self.0.secrets(), empty).await
    }

    async fn lease(&self) -> Result<Value> {
        let metadata = self.metadata(&self.0.lock_name());
        let empty = json!({"apiVersion": Lease::resource().api_version, "kind": "Lease", "metadata": metadata});
        get_or_create(&self.leases(), empty).await
    }

    pub async fn exists(&self) -> Result<bool> {
        let secret = self.0.secrets().get(self.0.namespace, &self.0.state_secret()).await?;
        Ok(secret.as_ref().is_some_and(Self::has_state))
    }

    pub async fn read(&self) -> Result<Option<Vec<u8>>> {
        match self.0.secrets().get(self.0.namespace, &self.0.state_secret()).await? {
            Some(secret) if Self::has_state(&secret) => blocking(move || Self::unpack(&secret).map(Some)).await?,
            _ => Ok(None),
        }
    }

    pub async fn write(&self, state: Vec<u8>) -> Result<()> {
        let compress = move || {
            let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
            encoder.write_all(&state)?;
            encoder.finish()
        };
        let packed =
            blocking(compress).await?.map_err(|error| Problem::new(format!("cannot compress the state: {error}")))?;
        if packed.len() >= MAX_SECRET_BYTES {
            return Err(Problem::new("the state is over a Secret's limit of 1 MiB, even when compressed")
                .hint("give the module a backend of its own"));
        }
        let patch = json!({"data": object::encoded([(STATE_KEY, packed)])});
        self.0.secrets().patch(&self.secret().await?, patch).await.map(drop)
    }

    /// `info` is what Terraform says about the lock that it wants.
    pub async fn lock(&self, info: &Value) -> Result<Locking> {
        let lease = self.lease().await?;
        let holder = lease.text("/spec/holderIdentity");
        if !holder.is_empty() && info["ID"] != holder {
            return Ok(Locking::HeldAs(holder.to_owned()));
        }
        self.set_holder(&lease, info["ID"].clone(), info.to_string().into()).await?;
        Ok(Locking::Taken)
    }

    /// Releases the lock with this id. A lock with another id stays.
    pub async fn unlock(&self, id: &str) -> Result<()> {
        let lease = self.lease().await?;
        if lease.text("/spec/holderIdentity") == id {
            self.set_holder(&lease, Value::Null, Value::Null).await?;
        }
        Ok(())
    }

    async fn set_holder(&self, lease: &Value, id: Value, info: Value) -> Result<()> {
        let patch = json!({"metadata": {"annotations": {LOCK_INFO_ANNOTATION: info}}, "spec": {"holderIdentity": id}});
        self.leases().patch_as_read(lease, patch).await.map(drop)
    }
}

async fn get_or_create(objects: &Objects<'_>, empty: Value) -> Result<Value> {
    if let Some(live) = objects.get(empty.namespace(), empty.name()).await? {
        return Ok(live);
    }
    let raced = || Problem::new(format!("someone has just made {}", empty.id())).hint("try again").transient();
    objects.create(&empty).await?.ok_or_else(raced)
}
