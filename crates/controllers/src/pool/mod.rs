//! Keeps each ClusterClass's pool of TerraformStates filled, and binds these members to ClusterClaims.
//!
//! One reconcile observes all pools and claims, asks `moves::decide` what to do, and does that.

mod claims;
mod classes;
mod moves;
mod recovery;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Mutex;
use std::time::Duration;

use chrono::{DateTime, Utc};
use futures::future::join_all;
use serde_json::{Value, json};

use self::claims::ObservedClaim;
pub use self::classes::{CLAIM_ANNOTATION, CLASS_ANNOTATION};
use self::classes::{MEMBER_LABEL, ObservedClass};
use self::moves::Move;
pub use self::recovery::{CLAIMANT_ANNOTATION, Claimant, serves_declared_claim};
use super::deletion::{self, Deletion};
use super::spec_cache::SpecCache;
use super::{Name, Requeue, definitions, name_of};
use towpath_core::digest::{HashKey, Hasher};
use towpath_core::object::Object;
use towpath_core::problem::Result;
use towpath_crds::ModuleSpec;
use towpath_io::threads::lock;
use towpath_kube::{Cluster, Objects, Query, Resource};
use towpath_terraform::{Inputs, Secrets, Settings};

/// The pools are also reconciled at this interval, since no event announces that a schedule's window has opened.
const RECONCILE_INTERVAL: Duration = Duration::from_secs(30);
/// This stands in place of a claim's UID on a member that no claim may be given any more.
const RETIRED: &str = "retired";

pub struct PoolController {
    home: Cluster,
    settings: Settings,
    key: HashKey,
    /// Each class's revision. It is `None` while the class's Secrets are half changed.
    modules: SpecCache<Result<Option<Revision>>>,
    /// The claims' Secrets that are known to be right, each with its claim's UID and the revision of its outputs.
    checked: Mutex<HashMap<Name, (String, Option<u64>)>>,
}

/// A class's module and variables at one time.
#[derive(Clone)]
struct Revision {
    hash: String,
    commit: Option<String>,
}

/// The pools and claims as one reconcile has observed them.
struct Observation {
    classes: Vec<ObservedClass>,
    claims: Vec<ObservedClaim>,
    /// The UIDs of the claims that went by accident, and whose members wait for them to come back.
    awaited_claims: Vec<String>,
    /// The UID of the claims' custom resource definition.
    definition: Option<String>,
}

pub fn is_member(state: &Value) -> bool {
    state.label(MEMBER_LABEL).is_some()
}

fn time_of(text: &str) -> Option<DateTime<Utc>> {
    DateTime::parse_from_rfc3339(text).ok().map(|time| time.to_utc())
}

fn created_at(object: &Value) -> DateTime<Utc> {
    object.created_at().unwrap_or_default()
}

impl PoolController {
    pub fn new(home: Cluster, settings: Settings, key: HashKey) -> Self {
        Self { modules: SpecCache::new(settings.interval), home, settings, key, checked: Mutex::default() }
    }

    pub fn invalidate_readers_of(&self, secret: &Name) -> Vec<Name> {
        self.modules.invalidate_readers_of(secret)
    }

    /// Makes the next reconcile check this Secret again. Returns whether it is a claim's Secret.
    pub fn invalidate_secret(&self, secret: &Name) -> bool {
        lock(&self.checked).remove(secret).is_some()
    }

    fn members(&self) -> Objects<'_> {
        self.home.objects(Resource::terraform_states())
    }

    /// Reads a class's module. This is separate from `reconcile`, so that no claim waits for a repository.
    pub async fn resolve(&self, name: Name) -> Result<Requeue> {
        let Some(class) = self.home.objects(Resource::cluster_classes()).get(&name.0, &name.1).await? else {
            self.modules.forget(&name);
            return Ok(Requeue::default());
        };
        let read = async {
            let spec: ModuleSpec = class.part("/spec");
            let secrets = Secrets { home: &self.home, namespace: &name.0, coming: &[] };
            secrets.environment(&spec).await?;
            Ok(Inputs::resolve(&spec, &secrets, &self.settings).await?.map(|inputs| {
                let identity = json!([spec.environment_secrets, spec.service_account_name]);
                Revision {
                    hash: self.key.seal(Hasher::default().part(inputs.digest()).json(&identity).finish()),
                    commit: inputs.commit,
                }
            }))
        };
        Ok(Requeue { after: Some(self.modules.get(&class, read).await.1), ..Requeue::default() })
    }

    /// Lists claims after members, which `moves` relies on.
    async fn observe(&self, now: DateTime<Utc>) -> Result<Observation> {
        let (classes, definition) = tokio::try_join!(self.classes(), async {
            definitions::uid(&self.home, &Resource::cluster_claims()).await
        })?;
        let mut members = self.members().list(&Query::default().labelled(MEMBER_LABEL)).await?;
        let incomplete = self.recreate_members(&mut members).await?;
        let claims = self.home.objects(Resource::cluster_claims()).list(&Query::default()).await?;
        let awaited_claims = self.rebind_members(&mut members, &claims, definition.as_deref()).await?;
        let claims = self.finish_releases(claims).await?;
        members.sort_by_cached_key(created_at);
        let mut pools: BTreeMap<Name, (Value, Vec<Value>)> =
            classes.into_iter().map(|class| (name_of(&class), (class, Vec::new()))).collect();
        for member in members {
            let class =
                (member.namespace().to_owned(), member.annotation(CLASS_ANNOTATION).unwrap_or_default().to_owned());
            pools.entry(class).or_default().1.push(member);
        }
        let observe = |(class, members)| ObservedClass::new(self.modules.last(&class), class, members, now);
        let mut classes: Vec<ObservedClass> = pools.into_values().map(observe).collect();
        for class in &mut classes {
            class.pool.may_create &= !incomplete.contains(&name_of(&class.object));
        }
        let mut claims: Vec<ObservedClaim> =
            claims.into_iter().map(|claim| ObservedClaim::new(claim, &classes)).collect();
        claims.sort_by_key(ObservedClaim::seniority);
        let secrets: HashSet<Name> = claims.iter().map(ObservedClaim::secret_name).collect();
        lock(&self.checked).retain(|name, _| secrets.contains(name));
        join_all(claims.iter_mut().map(|claim| self.check_before_binding(claim, now)))
            .await
            .into_iter()
            .collect::<Result<()>>()?;
        Ok(Observation { classes, claims, awaited_claims, definition })
    }

    /// A class that was deleted by accident is let go here, so that its members are seen as having no class, and stay.
    async fn classes(&self) -> Result<Vec<Value>> {
        let resource = Resource::cluster_classes();
        let objects = self.home.objects(resource.clone());
        let mut classes = Vec::new();
        for class in objects.list(&Query::default()).await? {
            if class.is_terminating()
                && deletion::classify(&self.home, &resource, &class).await? == Deletion::KeepsInfrastructure
            {
                objects.set_finalizer(&class, classes::FINALIZER, false).await?;
            } else {
                classes.push(deletion::drop_unused_mark(&self.home, resource.clone(), class).await?);
            }
        }
        Ok(classes)
    }

    pub async fn reconcile(&self) -> Result<Requeue> {
        let now = Utc::now();
        let Observation { classes, claims, awaited_claims, definition } = self.observe(now).await?;
        let pools: Vec<moves::Class> = classes.iter().map(|class| class.pool.clone()).collect();
        let mut demand: Vec<moves::Claim> = claims.iter().map(ObservedClaim::demand).collect();
        // Claims that went by accident keep the members that they have, and ask for no other.
        demand.extend(awaited_claims.into_iter().map(|uid| moves::Claim { uid, classes: Vec::new(), member: None }));
        let decision = moves::decide(&pools, &demand);
        let members: HashMap<&str, &Value> =
            classes.iter().flat_map(|class| &class.members).map(|member| (member.uid(), member)).collect();

        let members = &members;
        let decision = &decision;
        let classes = &classes;
        let serve = async |(claim, demand): (&ObservedClaim, &moves::Claim)| {
            let given = decision.moves.iter().find_map(|step| match step {
                Move::Bind { member, claim } if *claim == demand.uid => members.get(member.as_str()),
                _ => None,
            });
            let member = match given {
                Some(member) => {
                    let claimant = Claimant::new(&claim.object, definition.as_deref());
                    Some(self.assign(member, &demand.uid, Some(claimant)).await?)
                }
                None => moves::member_of(demand, &pools)
                    .and_then(|member| members.get(member.uid.as_str()))
                    .map(|member| Value::clone(member)),
            };
            let awaited = decision.waiting.iter().position(|waiting| waiting.contains(&demand.uid));
            self.update_claim(claim, member.as_ref(), awaited.and_then(|class| classes.get(class)), now).await
        };
        let served = join_all(claims.iter().zip(&demand).map(serve)).await;
        // A failure goes on record before its member goes, so that a crash cannot skip the backoff.
        let reported =
            join_all(classes.iter().zip(&decision.waiting).map(|(class, waiting)| self.report(class, waiting.len())))
                .await;
        let carry_out = async |step: &Move| match step {
            Move::Create { class, slot } if reported[*class].is_ok() => {
                self.create_member(&classes[*class], *slot).await
            }
            Move::Destroy { member } => match members.get(member.as_str()) {
                Some(member) => self.members().delete(&self.assign(member, RETIRED, None).await?).await,
                None => Ok(()),
            },
            _ => Ok(()),
        };
        let moved = join_all(decision.moves.iter().map(carry_out)).await;
        served.into_iter().chain(reported).chain(moved).collect::<Result<()>>()?;

        let times =
            claims.iter().filter_map(ObservedClaim::expiry).chain(classes.iter().filter_map(ObservedClass::retry_at));
        let soonest = times.filter_map(|time| (time - now).to_std().ok()).fold(RECONCILE_INTERVAL, Duration::min);
        Ok(Requeue { after: Some(soonest), is_busy: !decision.moves.is_empty(), is_queued: false })
    }
}
