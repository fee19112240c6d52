//! Measures the floor, which is the least time that a first sync could take. A client makes the same writes and does
//! nothing else: no read, no plan, no watch and no health check.

use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use crate::api::{Api, JSON};
use crate::repository::objects;
use crate::{NAMESPACE, Result};

const MAX_CONCURRENT_WRITES: usize = 32;
const APPLY: &str = "application/apply-patch+yaml";
const RECORDS: &str = "/apis/towpath.dev/v1alpha1/namespaces/towpath-system/stagedservices";
const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
/// These are the API paths and resources of a service's objects, in the order in which `objects` returns them.
const KINDS: [(&str, &str); 4] = [
    ("apis/apps/v1", "deployments"),
    ("api/v1", "serviceaccounts"),
    ("api/v1", "services"),
    ("apis/networking.k8s.io/v1", "ingresses"),
];

/// This holds Towpath's records and their custom resource definition, as a sync left them.
pub struct Floor {
    definition: Value,
    records: Vec<Value>,
}

fn as_new(object: &Value) -> Value {
    let metadata =
        json!({"name": object["metadata"]["name"], "labels": object["metadata"]["labels"], "managedFields": [{}]});
    let mut object = object.clone();
    object["metadata"] = metadata;
    object
}

impl Floor {
    pub fn copy_from(api: &Api) -> Result<Self> {
        let definition = serde_json::from_str(&api.get(&format!("{CRDS}/stagedservices.towpath.dev"))?)?;
        let list: Value = serde_json::from_str(&api.get(RECORDS)?)?;
        let records = list["items"].as_array().into_iter().flatten().filter(|record| !service_of(record).is_empty());
        Ok(Self { definition: as_new(&definition), records: records.map(as_new).collect() })
    }

    /// Makes the writes on an empty cluster, and returns the seconds that they took.
    pub fn time(&self, api: &Api) -> Result<f64> {
        eprintln!("bench: the floor");
        let started = Instant::now();
        api.runtime.block_on(async {
            api.send("POST", CRDS, JSON, self.definition.to_string()).await?;
            for name in ["towpath-system", NAMESPACE] {
                api.send("POST", "/api/v1/namespaces", JSON, json!({"metadata": {"name": name}}).to_string()).await?;
            }
            while api.send("GET", RECORDS, JSON, String::new()).await.is_err() && started.elapsed().as_secs() < 60 {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            stream::iter(&self.records)
                .map(Ok)
                .try_for_each_concurrent(MAX_CONCURRENT_WRITES, |record| write_service(api, record))
                .await
        })?;
        Ok(started.elapsed().as_secs_f64())
    }
}

fn service_of(record: &Value) -> &str {
    record["spec"]["service"].as_str().unwrap_or("")
}

/// Writes the record with the objects' names, then the objects, then the record with their hashes.
async fn write_service(api: &Api, record: &Value) -> Result<()> {
    let name = service_of(record);
    let mut first = record.clone();
    let mut last = record.clone();
    for entry in first["status"]["inventory"].as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
        entry.retain(|key, _| !["uid", "sent", "live"].contains(&key.as_str()));
    }
    let stored: Value = serde_json::from_str(&api.send("POST", RECORDS, JSON, first.to_string()).await?)?;
    let labelled = format!("metadata: {{name: {name}, labels: {}}}", record["metadata"]["labels"]);
    let text = objects(name).replace(&format!("metadata: {{name: {name}}}"), &labelled);
    for (object, (group, plural)) in text.split("---\n").zip(KINDS) {
        let path = format!("/{group}/namespaces/{NAMESPACE}/{plural}/{name}?fieldManager=floor&fieldValidation=Strict");
        api.send("PATCH", &path, APPLY, object.to_owned()).await?;
    }
    last["metadata"]["resourceVersion"] = stored["metadata"]["resourceVersion"].clone();
    let path = format!("{RECORDS}/{}", record["metadata"]["name"].as_str().unwrap_or(""));
    api.send("PUT", &path, JSON, last.to_string()).await.map(drop)
}
