//! Works out which classes may serve a ClusterClaim, and writes the claim's status and its Secret of outputs.

use std::time::Duration;

use chrono::{DateTime, SecondsFormat, Utc};
use serde_json::Value;

use super::classes::{CLAIM_ANNOTATION, ObservedClass};
use super::moves::{Claim, MemberPhase};
use super::{PoolController, created_at, time_of};
use crate::Name;
use crate::secrets::{self, owned_by};
use towpath_config::parse_duration;
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::list;
use towpath_crds::{API_VERSION, ClaimStatus, ClusterClaimSpec, Condition, Reference, compact};
use towpath_io::threads::lock;
use towpath_kube::Resource;
use towpath_terraform::Outputs;

pub struct ObservedClaim {
    pub object: Value,
    spec: ClusterClaimSpec,
    status: ClaimStatus,
    lifetime: Option<Duration>,
    classes: Vec<usize>,
    /// Why the claim is given no member, with the message for its status.
    obstacle: Option<(Reason, String)>,
}

/// The reason in a claim's `Ready` condition.
#[derive(Clone, Copy, PartialEq)]
enum Reason {
    Bound,
    Waiting,
    Failed,
    Lost,
    Ended,
}

impl Reason {
    fn as_str(self) -> &'static str {
        match self {
            Self::Bound => "Bound",
            Self::Waiting => "Waiting",
            Self::Failed => "Failed",
            Self::Lost => "Lost",
            Self::Ended => "Ended",
        }
    }
}

impl ObservedClaim {
    pub fn new(object: Value, all: &[ObservedClass]) -> Self {
        let spec: ClusterClaimSpec = object.part("/spec");
        let mut status: ClaimStatus = object.part("/status");
        status.position = status.position.or(object.resource_version().parse().ok());
        if let Some(given) = &mut status.terraform_state {
            // A member that was created again after an accident has a new UID.
            let is_given = |member: &&Value| {
                member.annotation(CLAIM_ANNOTATION) == Some(object.uid())
                    && member.namespace() == given.namespace
                    && member.name() == given.name
            };
            if let Some(member) = all.iter().flat_map(|class| &class.members).find(is_given) {
                given.uid = member.uid().to_owned();
            }
        }
        let lifetime = spec.lifetime.as_deref().map(parse_duration).transpose();
        let matches = |class: &ObservedClass| {
            !class.pool.is_deleted && spec.cluster_labels.matches(&class.object.part("/metadata/labels"))
        };
        let serves = |class: &ObservedClass| {
            class.object.namespace() == object.namespace()
                || class.spec.allowed_namespaces.iter().any(|name| name == "*" || name == object.namespace())
        };
        let classes: Vec<usize> =
            (0..all.len()).filter(|index| matches(&all[*index]) && serves(&all[*index])).collect();
        let closed: Vec<String> =
            all.iter().filter(|class| matches(class)).map(|class| class.object.id().to_string()).collect();
        let obstacle = match &lifetime {
            Err(problem) => Some((Reason::Failed, problem.clone().about("its lifetime").to_string())),
            _ if closed.is_empty() => {
                Some((Reason::Waiting, "no ClusterClass has the labels that it asks for".to_owned()))
            }
            _ if classes.is_empty() => Some((
                Reason::Waiting,
                format!("namespace {} is not in the `allowedNamespaces` of {}", object.namespace(), list(&closed, 3)),
            )),
            _ => None,
        };
        Self {
            lifetime: lifetime.unwrap_or_default().filter(|lifetime| !lifetime.is_zero()),
            object,
            spec,
            status,
            classes,
            obstacle,
        }
    }

    pub fn seniority(&self) -> (DateTime<Utc>, Option<u64>) {
        (created_at(&self.object), self.status.position)
    }

    pub fn secret_name(&self) -> Name {
        (self.object.namespace().to_owned(), self.spec.secret.clone())
    }

    pub fn expiry(&self) -> Option<DateTime<Utc>> {
        let start = self.status.bound_at.as_deref().and_then(time_of).unwrap_or_else(|| created_at(&self.object));
        start.checked_add_signed(chrono::Duration::from_std(self.lifetime?).ok()?)
    }

    fn has_ended(&self, now: DateTime<Utc>) -> bool {
        self.object.is_terminating() || self.expiry().is_some_and(|time| time <= now)
    }

    pub fn demand(&self) -> Claim {
        let member = self.status.terraform_state.as_ref().map(|member| member.uid.clone());
        let classes = if self.obstacle.is_none() { self.classes.clone() } else { Vec::new() };
        Claim { uid: self.object.uid().to_owned(), classes, member }
    }

    fn secret(&self, outputs: &Outputs) -> Value {
        owned_by(outputs.to_secret(self.object.namespace(), &self.spec.secret), &self.object)
    }
}

fn why_it_waits(class: &ObservedClass) -> String {
    let id = class.object.id();
    let pool = &class.pool;
    match class.failure() {
        Some(failure) => format!("{id}: {failure}"),
        None if pool.members.len() >= pool.maximum as usize && pool.unassigned(MemberPhase::Creating).count() == 0 => {
            format!("{id} is at its maximum of {}", pool.maximum)
        }
        None => format!("{id} is making a member"),
    }
}

impl PoolController {
    fn is_checked(&self, claim: &ObservedClaim, revision: Option<u64>) -> bool {
        lock(&self.checked)
            .get(&claim.secret_name())
            .is_some_and(|checked| *checked == (claim.object.uid().to_owned(), revision))
    }

    fn note_checked(&self, claim: &ObservedClaim, revision: Option<u64>) {
        lock(&self.checked).insert(claim.secret_name(), (claim.object.uid().to_owned(), revision));
    }

    /// Checks that the claim's Secret can be written, so that no member is spent on a claim that cannot get its outputs.
    pub(super) async fn check_before_binding(&self, claim: &mut ObservedClaim, now: DateTime<Utc>) -> Result<()> {
        if claim.has_ended(now) {
            claim.obstacle = Some((Reason::Ended, String::new()));
        } else if claim.status.terraform_state.is_none() && !self.is_checked(claim, None) {
            match secrets::make_room(&self.home, &claim.secret(&Outputs::default())).await {
                Ok(_) => self.note_checked(claim, None),
                Err(problem) if problem.is_transient => return Err(problem),
                Err(problem) => claim.obstacle = Some((Reason::Failed, problem.to_string())),
            }
        }
        if claim.obstacle.as_ref().is_some_and(|(reason, _)| *reason == Reason::Failed) {
            // The entry has a UID that no claim has, so the Secret counts as unchecked, and its removal is still noticed.
            lock(&self.checked).entry(claim.secret_name()).or_default();
        }
        Ok(())
    }

    /// Writes the claim's status, or deletes a claim that has expired. The claim's Secret is written first, so that
    /// whoever sees the status finds that Secret.
    pub(super) async fn update_claim(
        &self,
        claim: &ObservedClaim,
        member: Option<&Value>,
        awaited: Option<&ObservedClass>,
        now: DateTime<Utc>,
    ) -> Result<()> {
        let claims = self.home.objects(Resource::cluster_claims());
        let mut status = claim.status.clone();
        if claim.has_ended(now) {
            return if claim.object.is_terminating() { Ok(()) } else { claims.delete(&claim.object).await };
        }
        let (reason, message) = match (member, &claim.obstacle) {
            (Some(member), _) => {
                let [kind, namespace, name, uid] =
                    ["TerraformState", member.namespace(), member.name(), member.uid()].map(str::to_owned);
                status.terraform_state =
                    Some(Reference { api_version: API_VERSION.to_owned(), kind, namespace, name, uid });
                status.bound_at.get_or_insert_with(|| now.to_rfc3339_opts(SecondsFormat::Millis, true));
                status.outputs_revision = member.part("/status/outputsRevision");
                match self.copy_outputs(claim, member, status.outputs_revision).await {
                    Ok(()) => (Reason::Bound, String::new()),
                    Err(problem) if problem.is_transient => return Err(problem),
                    Err(problem) => (Reason::Failed, problem.to_string()),
                }
            }
            _ if status.terraform_state.is_some() => {
                (Reason::Lost, "its member was deleted; delete the claim, and make another".to_owned())
            }
            (_, Some(obstacle)) => obstacle.clone(),
            _ => (Reason::Waiting, awaited.map(why_it_waits).unwrap_or_default()),
        };
        status.observed_generation = claim.object.generation();
        status.conditions = Condition::ready(&status.conditions, reason == Reason::Bound, reason.as_str(), &message);
        claims.set_status(&claim.object, compact(&status)).await.map(drop)
    }

    async fn copy_outputs(&self, claim: &ObservedClaim, member: &Value, revision: Option<u64>) -> Result<()> {
        // A member that was just restored has no revision yet, and neither has the check made before binding.
        if revision.is_some() && self.is_checked(claim, revision) {
            return Ok(());
        }
        let source = self
            .home
            .objects(Resource::secrets())
            .get(member.namespace(), &Outputs::secret_name(member.name()))
            .await?;
        let is_its_own = |source: &Value| source.text("/metadata/ownerReferences/0/uid") == member.uid();
        let absent = || Problem::new(format!("the outputs of {} are not there yet", member.id())).transient();
        let outputs = source.filter(is_its_own).as_ref().and_then(Outputs::of_secret).ok_or_else(absent)?;
        secrets::write(&self.home, claim.secret(&outputs)).await?;
        self.note_checked(claim, revision);
        Ok(())
    }
}
