//! Stores the status of a record that would pass etcd's limit of 1.5 MiB for one object.
//!
//! Such a status is compressed. Whatever still does not fit goes into ConfigMaps, which are named after their content
//! and written before the record. A crash therefore leaves either the old record or the new one whole.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde_json::json;

use super::{Cluster, Query, Record, Resource};
use towpath_core::digest::Digest;
use towpath_core::object::{Object, PROJECT_LABEL};
use towpath_core::problem::{Problem, Result};
use towpath_crds::{CompressedStatus, Hold, SYSTEM_NAMESPACE, Status};
use towpath_io::threads::blocking;

/// A ConfigMap holds at most 1 MiB, and a record needs room for its summary.
const MAX_PART_BYTES: usize = 1_000_000;
const MAX_HOLDS_IN_SUMMARY: usize = 100;
/// This label on each ConfigMap holds a hash of the name of the record that it continues.
const RECORD_LABEL: &str = "towpath.dev/record";

/// Returns the status as it goes into the record, after writing the ConfigMaps that it needs.
pub(super) async fn store(home: &Cluster, record: &Record) -> Result<Status> {
    let status = record.status.clone();
    if serde_json::to_vec(&status).is_ok_and(|json| json.len() <= MAX_PART_BYTES) {
        return Ok(status);
    }
    let mut summary = summarize(&status);
    let mut parts = blocking(move || compress(&status)).await??.into_iter();
    let mut compressed = CompressedStatus { text: parts.next().unwrap_or_default(), continued_in: Vec::new() };
    let project = &record.spec.project;
    let owner = label_of(record);
    for part in parts {
        // A backup takes the ConfigMaps whose names start in this way.
        let name = format!("project.{project}.{owner}.{}", Digest::of(&part).short(16));
        let labels = json!({PROJECT_LABEL: project, RECORD_LABEL: owner});
        let metadata = json!({"name": name, "namespace": SYSTEM_NAMESPACE, "labels": labels});
        let config_map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"text": part}});
        home.objects(Resource::config_maps()).create(&config_map).await?;
        compressed.continued_in.push(name);
    }
    summary.compressed = Some(compressed);
    Ok(summary)
}

/// Returns the whole status that a record holds in compressed form.
pub(super) async fn load(home: &Cluster, compressed: CompressedStatus) -> Result<Status> {
    let mut text = compressed.text;
    for name in &compressed.continued_in {
        let Some(part) = home.objects(Resource::config_maps()).get(SYSTEM_NAMESPACE, name).await? else {
            let problem = Problem::new(format!("ConfigMap {name}, which holds a part of it, does not exist"));
            return Err(problem.hint("try again, and if that lasts, delete the StagedService").transient());
        };
        text.push_str(part.text("/data/text"));
    }
    blocking(move || decompress(&text)).await?
}

/// Deletes the record's ConfigMaps, except those in `in_use`.
pub(super) async fn delete_parts(home: &Cluster, record: &Record, in_use: &[String]) -> Result<()> {
    let query = Query::within(SYSTEM_NAMESPACE).labelled(format!("{RECORD_LABEL}={}", label_of(record)));
    let config_maps = home.objects(Resource::config_maps());
    for part in config_maps.list(&Query { metadata_only: true, ..query }).await? {
        if !in_use.iter().any(|name| name == part.name()) {
            config_maps.delete(&part).await?;
        }
    }
    Ok(())
}

fn label_of(record: &Record) -> String {
    Digest::of(record.name()).short(16)
}

/// Returns what kubectl and the console's board show: everything but the lists that grow with the service.
fn summarize(status: &Status) -> Status {
    let without_steps = |hold: &Hold| Hold { id: hold.id.clone(), reason: hold.reason.clone(), steps: Vec::new() };
    Status {
        inventory: Vec::new(),
        actions: Default::default(),
        holds: status.holds.iter().take(MAX_HOLDS_IN_SUMMARY).map(without_steps).collect(),
        ..status.clone()
    }
}

fn compress(status: &Status) -> Result<Vec<String>> {
    let gzip = || -> std::io::Result<Vec<u8>> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        std::io::Write::write_all(&mut encoder, &serde_json::to_vec(status)?)?;
        encoder.finish()
    };
    let bytes = gzip().map_err(|error| Problem::new(format!("cannot compress it: {error}")).hint("report this"))?;
    // Three bytes become four characters, so the parts can be encoded one by one and joined again.
    Ok(bytes.chunks(MAX_PART_BYTES / 4 * 3).map(|part| STANDARD.encode(part)).collect())
}

fn decompress(text: &str) -> Result<Status> {
    let damaged = |cause: String| {
        Problem::new(format!("its compressed status is damaged: {cause}")).hint("delete the StagedService")
    };
    let bytes = STANDARD.decode(text).map_err(|error| damaged(error.to_string()))?;
    let json = std::io::BufReader::new(GzDecoder::new(bytes.as_slice()));
    serde_json::from_reader(json).map_err(|error| damaged(error.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use towpath_crds::InventoryEntry;

    #[test]
    fn ten_thousand_objects_with_long_names_fit_their_parts_and_come_back_whole() {
        let entry = |number: usize| {
            let hash = |salt: usize, length: usize| Digest::of(format!("{number} {salt}")).short(length);
            let name = (0..4).map(|salt| hash(salt, 62)).collect();
            InventoryEntry { name, uid: hash(4, 32), sent: hash(5, 24), live: hash(6, 24), ..Default::default() }
        };
        let status = Status { inventory: (0..10_000).map(entry).collect(), ..Status::default() };
        let parts = compress(&status).unwrap();
        assert!(parts.len() > 1 && parts.iter().all(|part| part.len() <= MAX_PART_BYTES));
        assert_eq!(decompress(&parts.concat()).unwrap(), status);
        assert!(decompress(&parts[0]).is_err());
    }
}
