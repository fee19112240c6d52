//! This is a bare client of the API server. The benchmark uses it to observe the cluster and to measure the floor.

use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use futures::{AsyncBufReadExt, StreamExt};
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::Result;

const TIMEOUT: Duration = Duration::from_secs(60);
pub const JSON: &str = "application/json";

pub struct Api {
    client: kube::Client,
    pub runtime: Runtime,
}

/// This receives objects as they change, each with the time at which it arrived.
pub struct Changes(mpsc::Receiver<(Instant, Value)>);

impl Api {
    pub fn new(kubeconfig: &Path) -> Result<Self> {
        #[allow(deprecated, reason = "kube uses this provider")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let runtime = Runtime::new()?;
        let options = KubeConfigOptions::default();
        let config =
            runtime.block_on(kube::Config::from_custom_kubeconfig(Kubeconfig::read_from(kubeconfig)?, &options))?;
        Ok(Self { client: runtime.block_on(async { kube::Client::try_from(config) })?, runtime })
    }

    pub async fn send(&self, method: &str, path: &str, media: &str, body: String) -> Result<String> {
        let request = http::Request::builder().method(method).uri(path).header("content-type", media);
        Ok(tokio::time::timeout(TIMEOUT, self.client.request_text(request.body(body.into_bytes())?)).await??)
    }

    pub fn get(&self, path: &str) -> Result<String> {
        self.runtime.block_on(self.send("GET", path, JSON, String::new()))
    }

    /// Watches a collection for changes from now on.
    pub fn watch(&self, collection: &str) -> Result<Changes> {
        let list: Value = serde_json::from_str(&self.get(&format!("{collection}?limit=1"))?)?;
        let version = list["metadata"]["resourceVersion"].as_str().ok_or("the list has no version")?;
        let request =
            http::Request::get(format!("{collection}?watch=true&resourceVersion={version}")).body(Vec::new())?;
        let client = self.client.clone();
        let (sender, receiver) = mpsc::channel();
        self.runtime.spawn(async move {
            let mut lines = Box::pin(client.request_stream(request).await.ok()?).lines();
            loop {
                let mut event: Value = serde_json::from_str(&lines.next().await?.ok()?).ok()?;
                if sender.send((Instant::now(), event["object"].take())).is_err() {
                    return Some(());
                }
            }
        });
        Ok(Changes(receiver))
    }

    /// Returns the API server's own count of writes, from all its clients, to anything but Leases.
    pub fn writes(&self) -> Result<f64> {
        let is_write = |line: &&str| {
            line.starts_with("apiserver_request_total{")
                && ["APPLY", "POST", "PUT", "PATCH", "DELETE"]
                    .iter()
                    .any(|verb| line.contains(&format!("verb=\"{verb}")))
                && !line.contains("resource=\"leases\"")
        };
        Ok(self
            .get("/metrics")?
            .lines()
            .filter(is_write)
            .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
            .sum())
    }

    /// Waits until writes stop. What controllers do after an apply would otherwise be charged to the next measurement.
    pub fn await_quiet(&self) -> Result<()> {
        let mut before = self.writes()?;
        for _ in 0..600 {
            std::thread::sleep(Duration::from_secs(3));
            if std::mem::replace(&mut before, self.writes()?) == before {
                return Ok(());
            }
        }
        Err("the cluster does not come to rest".into())
    }
}

impl Changes {
    /// Returns the time at which the first object that passes the test arrived.
    pub fn arrival(&self, test: impl Fn(&Value) -> bool) -> Result<Instant> {
        let mut changes = std::iter::from_fn(|| self.0.recv_timeout(TIMEOUT).ok());
        Ok(changes.find(|(_, object)| test(object)).ok_or("the change did not arrive")?.0)
    }
}
