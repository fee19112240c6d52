//! Keeps a member's environment through the accidental deletion of the member, or of its claim.
//!
//! A member notes which claim it serves. If that claim goes without meaning to release it, the member waits for a claim
//! of the same name. A member whose own object goes in that way is created again, and takes its state up.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::classes::{CLAIM_ANNOTATION, CLASS_ANNOTATION};
use super::{PoolController, is_member};
use crate::deletion::{self, CLAIM_FINALIZER};
use crate::{Name, definitions, name_of, service_of, state};
use towpath_core::object::Object;
use towpath_core::problem::Result;
use towpath_kube::Resource;

pub const CLAIMANT_ANNOTATION: &str = "towpath.dev/claimant";

/// What a member notes about its claim.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claimant {
    pub namespace: String,
    pub name: String,
    origin: Origin,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Origin {
    /// Git declares the claim. Only the engine releases its member, which removes the member's note.
    Git,
    /// The claim was made by hand. Deleting it releases its member, unless the custom resource definition with this UID
    /// is deleted too.
    Definition(String),
}

impl Claimant {
    /// `definition` is the UID that the claims' definition had before the claim was read.
    pub fn new(claim: &Value, definition: Option<&str>) -> Self {
        let origin = match service_of(claim) {
            Some(_) => Origin::Git,
            None => Origin::Definition(definition.unwrap_or_default().to_owned()),
        };
        Self { namespace: claim.namespace().to_owned(), name: claim.name().to_owned(), origin }
    }

    pub fn of(member: &Value) -> Option<Self> {
        serde_json::from_str(member.annotation(CLAIMANT_ANNOTATION)?).ok()
    }
}

pub fn serves_declared_claim(member: &Value) -> bool {
    Claimant::of(member).is_some_and(|claimant| claimant.origin == Origin::Git)
}

/// Whether a member whose claim is gone waits for another. `definition` is the UID of the claims' definition now.
fn awaits_claim(claimant: Option<&Claimant>, definition: Option<&str>) -> bool {
    match claimant.map(|claimant| &claimant.origin) {
        Some(Origin::Git) => true,
        Some(Origin::Definition(then)) => definition != Some(then),
        None => definition.is_none(),
    }
}

impl PoolController {
    /// Adds the members that it creates again. Returns the classes that still lack one, and must not reuse its slot.
    pub(super) async fn recreate_members(&self, members: &mut Vec<Value>) -> Result<HashSet<Name>> {
        let mut incomplete = HashSet::new();
        for kept in state::kept_states(&self.home, members).await? {
            let member = kept.object;
            if !is_member(&member) {
                continue;
            }
            match self.recreate(&member).await {
                Ok(Some(created)) => members.push(created),
                failed => {
                    if let Err(problem) = failed {
                        tracing::warn!("{problem}");
                    }
                    let class = member.annotation(CLASS_ANNOTATION).unwrap_or_default();
                    incomplete.insert((member.namespace().to_owned(), class.to_owned()));
                }
            }
        }
        Ok(incomplete)
    }

    async fn recreate(&self, member: &Value) -> Result<Option<Value>> {
        let made = self.home.ensure_namespace(member.namespace()).await;
        made.map_err(|error| error.while_trying(format_args!("create the namespace of {}", member.id())))?;
        self.members().create(member).await
    }

    /// Brings each member's note up to date, and binds waiting members to the claims that have come back. Returns the
    /// UIDs of the claims that are gone and whose members still wait. `definition` was read before the claims.
    pub(super) async fn rebind_members(
        &self,
        members: &mut [Value],
        claims: &[Value],
        definition: Option<&str>,
    ) -> Result<Vec<String>> {
        let mut awaited = Vec::new();
        for member in members {
            let Some(uid) = member.annotation(CLAIM_ANNOTATION).map(str::to_owned) else { continue };
            let claimant = Claimant::of(member);
            if let Some(claim) = claims.iter().find(|claim| claim.uid() == uid) {
                let is_released = claim.is_terminating() && deletion::is_marked_to_destroy(claim);
                let wanted = if is_released { None } else { Some(Claimant::new(claim, definition)) };
                if claimant != wanted {
                    *member = self.assign(member, &uid, wanted).await?;
                }
                continue;
            }
            if uid == super::RETIRED {
                continue;
            }
            let definition_now = definitions::uid(&self.home, &Resource::cluster_claims()).await?;
            if !awaits_claim(claimant.as_ref(), definition_now.as_deref()) {
                continue;
            }
            let name = claimant.map(|claimant| (claimant.namespace, claimant.name));
            let is_successor = |claim: &&Value| {
                Some(name_of(claim)) == name && !claim.is_terminating() && claim["status"]["terraformState"].is_null()
            };
            match claims.iter().find(is_successor) {
                Some(claim) => {
                    *member = self.assign(member, claim.uid(), Some(Claimant::new(claim, definition))).await?
                }
                None => awaited.push(uid),
            }
        }
        Ok(awaited)
    }

    /// Lets the claims go that the engine has deleted, and returns the others. It must come after `rebind_members`,
    /// which releases their members.
    pub(super) async fn finish_releases(&self, claims: Vec<Value>) -> Result<Vec<Value>> {
        let mut remaining = Vec::new();
        for claim in claims {
            if claim.is_terminating() && claim.has_finalizer(CLAIM_FINALIZER) {
                self.home.objects(Resource::cluster_claims()).set_finalizer(&claim, CLAIM_FINALIZER, false).await?;
            } else {
                remaining.push(deletion::drop_unused_mark(&self.home, Resource::cluster_claims(), claim).await?);
            }
        }
        Ok(remaining)
    }

    /// Assigns a member to a claim. This one write decides whose the member is, and fails if the member has changed.
    pub(super) async fn assign(&self, member: &Value, claim: &str, claimant: Option<Claimant>) -> Result<Value> {
        let claimant = claimant.map(|claimant| json!(claimant).to_string());
        let annotations = json!({CLAIM_ANNOTATION: claim, CLAIMANT_ANNOTATION: claimant});
        self.members().patch_as_read(member, json!({"metadata": {"annotations": annotations}})).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use towpath_core::object::{PROJECT_LABEL, SERVICE_LABEL, STAGE_LABEL};

    #[test]
    fn a_member_waits_for_a_stages_claim_and_for_one_that_went_with_its_definition() {
        let labels = json!({PROJECT_LABEL: "shop", STAGE_LABEL: "dev", SERVICE_LABEL: "cluster-claim"});
        let of_stage = Claimant::new(&json!({"metadata": {"labels": labels}}), Some("first"));
        let by_hand = Claimant::new(&json!({}), Some("first"));

        assert!(awaits_claim(Some(&of_stage), Some("first")));
        assert!(!awaits_claim(Some(&by_hand), Some("first")));
        assert!(awaits_claim(Some(&by_hand), None));
        assert!(awaits_claim(Some(&by_hand), Some("second")));
        assert!(!awaits_claim(None, Some("first")));
        assert!(awaits_claim(None, None));
    }
}
