//! Writes the Secrets that hold outputs, and never over one that is somebody else's.

use serde_json::{Value, json};

use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_crds::API_VERSION;
use towpath_kube::{Cluster, Resource};

const OWNER: &str = "/metadata/ownerReferences/0";

pub fn owned_by(mut secret: Value, owner: &Value) -> Value {
    let reference = json!({"apiVersion": API_VERSION, "kind": owner["kind"], "name": owner.name(), "uid": owner.uid(), "controller": true});
    secret.set("/metadata/ownerReferences", json!([reference]));
    secret
}

/// Returns the live Secret of this name if it has the same owner. Deletes a Secret that a deleted owner has left behind,
/// and refuses any other.
pub async fn make_room(home: &Cluster, secret: &Value) -> Result<Option<Value>> {
    let secrets = home.objects(Resource::secrets());
    let Some(live) = secrets.get(secret.namespace(), secret.name()).await? else { return Ok(None) };
    let theirs = live.at(OWNER);
    let mine = secret.at(OWNER);
    if theirs["uid"] == mine["uid"] {
        return Ok(Some(live));
    }
    if theirs.api_version() == API_VERSION && theirs["kind"] == mine["kind"] {
        let kind =
            if mine["kind"] == "ClusterClaim" { Resource::cluster_claims() } else { Resource::terraform_states() };
        let owner = home.objects(kind).get(live.namespace(), theirs.text("/name")).await?;
        if owner.is_none_or(|owner| theirs["uid"] != owner.uid()) {
            return secrets.delete(&live).await.map(|()| None);
        }
    }
    Err(Problem::new(format!("{} exists, and is somebody else's", live.id())).hint("remove it, or use another name"))
}

pub async fn write(home: &Cluster, secret: Value) -> Result<()> {
    let secrets = home.objects(Resource::secrets());
    match make_room(home, &secret).await? {
        Some(live)
            if live.secret_data() == secret.secret_data()
                && secret
                    .entries("/metadata/annotations")
                    .all(|(key, value)| live["metadata"]["annotations"][key] == *value) =>
        {
            Ok(())
        }
        Some(live) => secrets.replace(&live, secret).await.map(drop),
        None => secrets.create(&secret).await?.map(drop).ok_or_else(|| {
            Problem::new(format!("someone has just made {}", secret.id())).hint("try again").transient()
        }),
    }
}
