//! Where logs and artifacts are archived: a folder, or a bucket of S3.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::AmazonS3Builder;
use object_store::local::LocalFileSystem;
use object_store::path::Path as Key;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};

use crate::threads::blocking;
use towpath_core::problem::{Problem, Result, root_cause};

const DEADLINE: Duration = Duration::from_secs(60);
const LARGEST_OBJECT: u64 = 16 << 20;

#[derive(Clone)]
pub struct LogStore {
    /// `file:///FOLDER` or `s3://BUCKET/PREFIX`, with no slash at the end.
    root: String,
    opened: Arc<tokio::sync::OnceCell<(Box<dyn ObjectStore>, String)>>,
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

    /// The store that a location is in, for a user who reads with their own rights.
    pub fn holding(location: &str) -> Self {
        Self::at(location.rsplit_once('/').map_or("", |(folder, _)| folder))
    }

    /// Returns its location.
    pub async fn put(&self, name: &str, bytes: Vec<u8>) -> Result<String> {
        let location = format!("{}/{name}", self.root);
        let (store, key) = self.find(&location).await?;
        self.attempt("write", &location, store.put(&key, bytes.into())).await?;
        Ok(location)
    }

    pub async fn get(&self, location: &str) -> Result<Vec<u8>> {
        let (store, key) = self.find(location).await?;
        let found = self.attempt("read", location, store.get(&key)).await?;
        if found.meta.size > LARGEST_OBJECT {
            return Err(
                Problem::new(format!("{location} is larger than any that Towpath writes")).hint("read it yourself")
            );
        }
        Ok(self.attempt("read", location, found.bytes()).await?.into())
    }

    pub async fn delete(&self, location: &str) -> Result<()> {
        let (store, key) = self.find(location).await?;
        self.attempt("delete", location, store.delete(&key)).await
    }

    /// A location comes from a status, so one outside this store is not followed.
    async fn find(&self, location: &str) -> Result<(&dyn ObjectStore, Key)> {
        let elsewhere = || {
            Problem::new(format!("{location} is not in the log store {}", self.root))
                .hint("read it there, or change --log-store")
        };
        let name = location.strip_prefix(&self.root).filter(|name| name.starts_with('/')).ok_or_else(elsewhere)?;
        let root = self.root.clone();
        let (store, prefix) = self.opened.get_or_try_init(async || blocking(move || open(&root)).await?).await?;
        Ok((store.as_ref(), Key::parse(format!("{prefix}{name}")).map_err(|_| elsewhere())?))
    }

    async fn attempt<T>(
        &self,
        verb: &str,
        location: &str,
        work: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T> {
        let cause = match tokio::time::timeout(DEADLINE, work).await {
            Ok(Ok(done)) => return Ok(done),
            Ok(Err(object_store::Error::NotFound { .. })) if verb != "write" => {
                return Err(Problem::new(format!("{location} is gone")).hint("look on the machine that archived it"));
            }
            Ok(Err(error)) => root_cause(&error),
            Err(_) => "it does not answer".to_owned(),
        };
        let hint = match self.root.starts_with("s3:") {
            true => "check the bucket, and the AWS_ variables",
            false => "check that folder's rights and room",
        };
        Err(Problem::new(format!("cannot {verb} {location}: {cause:.300}")).hint(hint).transient())
    }
}

/// With the prefix of its keys.
fn open(root: &str) -> Result<(Box<dyn ObjectStore>, String)> {
    let Some(rest) = root.strip_prefix("s3://") else {
        let folder = root.strip_prefix("file://").unwrap_or(root);
        let unusable = |cause: String| {
            Problem::new(format!("cannot use {folder} for logs: {cause}")).hint("name another --log-store").transient()
        };
        std::fs::create_dir_all(folder).map_err(|error| unusable(error.to_string()))?;
        let store = LocalFileSystem::new_with_prefix(folder).map_err(|error| unusable(root_cause(&error)))?;
        return Ok((Box::new(store.with_automatic_cleanup(true)), String::new()));
    };
    crate::outbound::choose_cryptography();
    let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    let retries = RetryConfig { max_retries: 2, ..RetryConfig::default() };
    // As for AWS's own tools, an endpoint that is given as `http://` is meant so.
    let settings = AmazonS3Builder::from_env();
    let settings = if std::env::var_os("AWS_ALLOW_HTTP").is_none() { settings.with_allow_http(true) } else { settings };
    let store = settings.with_bucket_name(bucket).with_retry(retries).build();
    let unusable = |error: object_store::Error| {
        Problem::new(format!("cannot use {root}: {}", root_cause(&error))).hint("check the AWS_ variables").transient()
    };
    Ok((Box::new(store.map_err(unusable)?), prefix.to_owned()))
}
