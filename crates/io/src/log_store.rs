//! Archives the logs and artifacts of workflows in a folder or an S3 bucket.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::AmazonS3Builder;
use object_store::local::LocalFileSystem;
use object_store::path::Path as Key;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};

use crate::threads::blocking;
use towpath_core::problem::{Problem, Result, root_cause};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_OBJECT_BYTES: u64 = 16 << 20;

#[derive(Clone)]
pub struct LogStore {
    /// The store's URL is `file:///FOLDER` or `s3://BUCKET/PREFIX`, with no slash at the end.
    root: String,
    /// The client and the prefix of its keys are set up on first use.
    opened: Arc<tokio::sync::OnceCell<(Box<dyn ObjectStore>, String)>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operation {
    Read,
    Write,
    Delete,
}

impl LogStore {
    pub fn in_folder(folder: &Path) -> Self {
        Self::at(&format!("file://{}", std::path::absolute(folder).unwrap_or_else(|_| folder.to_owned()).display()))
    }

    fn at(root: &str) -> Self {
        Self { root: root.trim_end_matches('/').to_owned(), opened: Arc::default() }
    }

    /// Reads the value of `--log-store`.
    pub fn parse(text: &str) -> Result<Self, String> {
        match text.split_once("://") {
            None => Ok(Self::in_folder(Path::new(text))),
            Some(("file", path)) => Ok(Self::in_folder(Path::new(path))),
            Some(("s3", rest)) if !rest.is_empty() && !rest.starts_with('/') && !rest.contains('@') => {
                Ok(Self::at(text))
            }
            _ => Err("it must be a folder, or like s3://BUCKET/PREFIX".to_owned()),
        }
    }

    /// Returns the store that contains `location`, for a user who reads with their own credentials.
    pub fn holding(location: &str) -> Self {
        Self::at(location.rsplit_once('/').map_or("", |(folder, _)| folder))
    }

    /// Stores `bytes` under `name`, and returns the location to read them from.
    pub async fn put(&self, name: &str, bytes: Vec<u8>) -> Result<String> {
        let location = format!("{}/{name}", self.root);
        let (store, key) = self.locate(&location).await?;
        self.request(Operation::Write, &location, store.put(&key, bytes.into())).await?;
        Ok(location)
    }

    pub async fn get(&self, location: &str) -> Result<Vec<u8>> {
        let (store, key) = self.locate(location).await?;
        let found = self.request(Operation::Read, location, store.get(&key)).await?;
        if found.meta.size > MAX_OBJECT_BYTES {
            return Err(
                Problem::new(format!("{location} is larger than any that Towpath writes")).hint("read it yourself")
            );
        }
        Ok(self.request(Operation::Read, location, found.bytes()).await?.into())
    }

    pub async fn delete(&self, location: &str) -> Result<()> {
        let (store, key) = self.locate(location).await?;
        self.request(Operation::Delete, location, store.delete(&key)).await
    }

    /// Returns the client and the key for a location. A location comes from an object's status, so one outside this
    /// store is refused.
    async fn locate(&self, location: &str) -> Result<(&dyn ObjectStore, Key)> {
        let outside_store = || {
            Problem::new(format!("{location} is not in the log store {}", self.root))
                .hint("read it there, or change --log-store")
        };
        let name = location.strip_prefix(&self.root).filter(|name| name.starts_with('/')).ok_or_else(outside_store)?;
        let root = self.root.clone();
        let (store, prefix) = self.opened.get_or_try_init(async || blocking(move || open(&root)).await?).await?;
        Ok((store.as_ref(), Key::parse(format!("{prefix}{name}")).map_err(|_| outside_store())?))
    }

    async fn request<T>(
        &self,
        operation: Operation,
        location: &str,
        work: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T> {
        let cause = match tokio::time::timeout(REQUEST_TIMEOUT, work).await {
            Ok(Ok(done)) => return Ok(done),
            Ok(Err(object_store::Error::NotFound { .. })) if operation != Operation::Write => {
                return Err(Problem::new(format!("{location} is gone")).hint("look on the machine that archived it"));
            }
            Ok(Err(error)) => root_cause(&error),
            Err(_) => "it does not answer".to_owned(),
        };
        let hint = if self.root.starts_with("s3:") {
            "check the bucket, and the AWS_ variables"
        } else {
            "check that folder's rights and room"
        };
        let verb = match operation {
            Operation::Read => "read",
            Operation::Write => "write",
            Operation::Delete => "delete",
        };
        Err(Problem::new(format!("cannot {verb} {location}: {cause:.300}")).hint(hint).transient())
    }
}

/// Opens the store at `root`, and returns it with the prefix of its keys.
fn open(root: &str) -> Result<(Box<dyn ObjectStore>, String)> {
    match root.strip_prefix("s3://") {
        Some(bucket_and_prefix) => open_bucket(root, bucket_and_prefix),
        None => Ok((open_folder(root.strip_prefix("file://").unwrap_or(root))?, String::new())),
    }
}

fn open_folder(folder: &str) -> Result<Box<dyn ObjectStore>> {
    let unusable = |cause: String| {
        Problem::new(format!("cannot use {folder} for logs: {cause}")).hint("name another --log-store").transient()
    };
    std::fs::create_dir_all(folder).map_err(|error| unusable(error.to_string()))?;
    let store = LocalFileSystem::new_with_prefix(folder).map_err(|error| unusable(root_cause(&error)))?;
    Ok(Box::new(store.with_automatic_cleanup(true)))
}

fn open_bucket(root: &str, bucket_and_prefix: &str) -> Result<(Box<dyn ObjectStore>, String)> {
    crate::outbound::install_crypto_provider();
    let (bucket, prefix) = bucket_and_prefix.split_once('/').unwrap_or((bucket_and_prefix, ""));
    let retries = RetryConfig { max_retries: 2, ..RetryConfig::default() };
    // An `http://` endpoint is allowed by default, as it is by AWS's own tools.
    let settings = AmazonS3Builder::from_env();
    let settings = if std::env::var_os("AWS_ALLOW_HTTP").is_none() { settings.with_allow_http(true) } else { settings };
    let store = settings.with_bucket_name(bucket).with_retry(retries).build();
    let unusable = |error: object_store::Error| {
        Problem::new(format!("cannot use {root}: {}", root_cause(&error))).hint("check the AWS_ variables").transient()
    };
    Ok((Box::new(store.map_err(unusable)?), prefix.to_owned()))
}
