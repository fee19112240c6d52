//! Turns a ClusterClass and its members into input for `moves`, writes the class's status, and creates members.

use std::time::Duration;

use chrono::{DateTime, SecondsFormat, Utc};
use serde_json::{Value, json};

use super::moves::{Class, Member, MemberPhase};
use super::{PoolController, Revision, created_at, time_of};
use towpath_config::Window;
use towpath_core::backoff::Backoff;
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::count;
use towpath_crds::{
    API_VERSION, ClassStatus, ClusterClassSpec, Condition, Failures, ModuleSpec, Phase, TerraformStatus, compact,
};
use towpath_kube::Resource;

/// This label marks a pool's member, and its value is the member's slot.
pub const MEMBER_LABEL: &str = "towpath.dev/pool-slot";
pub const CLASS_ANNOTATION: &str = "towpath.dev/class";
pub const CLAIM_ANNOTATION: &str = "towpath.dev/claim";
const REVISION_ANNOTATION: &str = "towpath.dev/module-revision";
pub const FINALIZER: &str = "towpath.dev/members";
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(900));

pub struct ObservedClass {
    /// The ClusterClass. It is null for members whose class is gone.
    pub object: Value,
    pub spec: ClusterClassSpec,
    pub members: Vec<Value>,
    pub pool: Class,
    revision: Option<Revision>,
    /// Why the class cannot create members.
    trouble: Option<Problem>,
    failures: Option<Failures>,
}

fn member(object: &Value, revision: Option<&Revision>) -> Member {
    let status: TerraformStatus = object.part("/status");
    let phase = match status.status {
        _ if object.is_terminating() => MemberPhase::Terminating,
        Phase::Completed => MemberPhase::Ready,
        _ if status.status == Phase::Failed || status.hold.is_some() => MemberPhase::Failed,
        _ => MemberPhase::Creating,
    };
    Member {
        uid: object.uid().to_owned(),
        slot: object.label(MEMBER_LABEL).and_then(|slot| slot.parse().ok()).unwrap_or(u32::MAX),
        claim: object.annotation(CLAIM_ANNOTATION).map(str::to_owned),
        is_outdated: revision.is_some_and(|revision| object.annotation(REVISION_ANNOTATION) != Some(&revision.hash)),
        phase,
    }
}

fn minimum(spec: &ClusterClassSpec, now: DateTime<Utc>) -> Result<u32> {
    let mut first = None;
    for entry in &spec.schedule {
        let window = Window::new(&entry.from, &entry.until, &entry.time_zone)
            .map_err(|problem| problem.about("its schedule"))?;
        first = first.or(window.end(now).map(|_| entry.minimum_available));
    }
    Ok(first.unwrap_or(spec.minimum_available))
}

fn message_of(state: &Value) -> String {
    format!("{}: {}", state.name(), state.ready_message())
}

impl ObservedClass {
    pub(super) fn new(
        module: Option<Result<Option<Revision>>>,
        object: Value,
        members: Vec<Value>,
        now: DateTime<Utc>,
    ) -> Self {
        let spec: ClusterClassSpec = object.part("/spec");
        let before: ClassStatus = object.part("/status");
        let minimum = minimum(&spec, now);
        let trouble = module.clone().and_then(Result::err).or(minimum.clone().err());
        let revision = module.and_then(Result::ok).flatten();
        let mut pool = Class {
            // An invalid schedule must not shrink the pool.
            minimum: minimum.unwrap_or(before.minimum_available),
            maximum: spec.maximum,
            is_deleted: object.is_null() || object.is_terminating(),
            is_missing: object.is_null(),
            members: members.iter().map(|object| member(object, revision.as_ref())).collect(),
            ..Class::default()
        };
        let current = || members.iter().zip(&pool.members).filter(|(_, member)| !member.is_outdated);
        let has_recovered = |failures: &Failures| {
            let is_later = |object: &Value| time_of(&failures.retry_at).is_none_or(|time| created_at(object) >= time);
            let is_content = before.waiting == 0
                && pool.unassigned(MemberPhase::Ready).filter(|member| !member.is_outdated).count()
                    >= pool.minimum as usize;
            let is_another = revision.as_ref().is_some_and(|revision| before.revision.as_ref() != Some(&revision.hash));
            is_another
                || is_content
                || current().any(|(object, member)| member.phase == MemberPhase::Ready && is_later(object))
        };
        let mut failures = before.failures.clone().filter(|failures| !has_recovered(failures));
        // Members that were made together count as one failure.
        let counted = failures.as_ref().and_then(|failures| time_of(&failures.retry_at)).unwrap_or_default();
        let mut failed = current().filter(|(_, member)| member.phase == MemberPhase::Failed && member.claim.is_none());
        if let Some((failed, _)) = failed.find(|(object, _)| created_at(object) >= counted) {
            let earlier = failures.map_or(0, |failures| failures.count);
            let retry_at = now + RETRY_BACKOFF.delay(earlier);
            failures = Some(Failures {
                count: earlier + 1,
                error: message_of(failed),
                retry_at: retry_at.to_rfc3339_opts(SecondsFormat::Secs, true),
            });
        }
        let is_backing_off =
            failures.as_ref().and_then(|failures| time_of(&failures.retry_at)).is_some_and(|time| time > now);
        pool.is_failing = failures.is_some();
        pool.may_create = revision.is_some() && trouble.is_none() && !is_backing_off;
        Self { object, spec, members, pool, revision, trouble, failures }
    }

    pub fn retry_at(&self) -> Option<DateTime<Utc>> {
        time_of(&self.failures.as_ref()?.retry_at)
    }

    /// Returns what keeps the class from creating members, if that needs a person.
    pub fn failure(&self) -> Option<String> {
        let is_stuck = |member: &&Value| {
            member.is_terminating()
                && !member.items("/status/errors").is_empty()
                && member.at("/status/observedGeneration") == member.generation()
        };
        let failed = self.failures.as_ref().map(|failures| {
            format!("a member failed, {} in a row: {}", count(failures.count as usize, "time"), failures.error)
        });
        let stuck = self
            .members
            .iter()
            .find(is_stuck)
            .map(|member| format!("a member cannot be destroyed: {}", message_of(member)));
        self.trouble.as_ref().map(ToString::to_string).or(stuck).or(failed)
    }

    fn status(&self, waiting: usize) -> ClassStatus {
        let pool = &self.pool;
        let before: ClassStatus = self.object.part("/status");
        let assigned = pool
            .members
            .iter()
            .filter(|member| member.claim.is_some() && member.phase != MemberPhase::Terminating)
            .count();
        let available = pool.unassigned(MemberPhase::Ready).count();
        let (is_ready, reason, message) = match self.failure() {
            _ if pool.is_deleted => (
                false,
                "Deleting",
                format!(
                    "waiting for {} and {} to end",
                    count(assigned, "claim"),
                    count(pool.members.len() - assigned, "destroy")
                ),
            ),
            Some(failure) => (false, "Failed", failure),
            None if available >= pool.minimum as usize => (true, "Available", String::new()),
            None if assigned + available >= pool.maximum as usize => {
                (true, "AtMaximum", "it is at its maximum".to_owned())
            }
            None => (false, "Filling", format!("{available} of {} are available", pool.minimum)),
        };
        let is_read = self.revision.is_some() || self.trouble.is_some();
        ClassStatus {
            existing: pool.members.len() as u32,
            assigned: assigned as u32,
            available: available as u32,
            waiting: waiting as u32,
            minimum_available: pool.minimum,
            revision: self.revision.as_ref().map(|revision| revision.hash.clone()).or(before.revision),
            failures: self.failures.clone(),
            observed_generation: if is_read { self.object.generation() } else { before.observed_generation },
            conditions: Condition::ready(&before.conditions, is_ready, reason, &message),
        }
    }
}

impl PoolController {
    pub(super) async fn report(&self, class: &ObservedClass, waiting: usize) -> Result<()> {
        let classes = self.home.objects(Resource::cluster_classes());
        if class.object.is_null() {
            return Ok(());
        } else if class.pool.is_deleted && class.members.is_empty() {
            return classes.set_finalizer(&class.object, FINALIZER, false).await.map(drop);
        }
        let object = if class.pool.is_deleted {
            class.object.clone()
        } else {
            classes.set_finalizer(&class.object, FINALIZER, true).await?
        };
        classes.set_status(&object, compact(&class.status(waiting))).await.map(drop)
    }

    /// Creates a member. It has no owner reference, since the garbage collector would not spare a claimed member.
    pub(super) async fn create_member(&self, class: &ObservedClass, slot: u32) -> Result<()> {
        let Some(revision) = &class.revision else { return Ok(()) };
        let object = &class.object;
        let module = class.spec.module.clone();
        let spec = ModuleSpec {
            terraform_module_git_branch: revision.commit.clone(),
            drift_interval: module.drift_interval.clone().or(Some("0".to_owned())),
            ..module
        };
        let annotations = json!({CLASS_ANNOTATION: object.name(), REVISION_ANNOTATION: revision.hash});
        let name = format!("{}-member-{slot}", object.name());
        let metadata = json!({"namespace": object.namespace(), "name": name, "labels": {MEMBER_LABEL: slot.to_string()}, "annotations": annotations});
        let member =
            json!({"apiVersion": API_VERSION, "kind": "TerraformState", "metadata": metadata, "spec": compact(&spec)});
        let taken = || {
            Problem::new(format!("{} needs the name of {}", object.id(), member.id()))
                .hint("rename one of them")
                .transient()
        };
        self.members().create(&member).await?.map(drop).ok_or_else(taken)
    }
}
