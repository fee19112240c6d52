//! Keeps each class's pool filled, and gives its members to claims.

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

use self::claims::SeenClaim;
pub use self::classes::{CLAIM_ANNOTATION, CLASS_ANNOTATION};
use self::classes::{MEMBER_LABEL, SeenClass};
use self::moves::Move;
pub use self::recovery::{CLAIMANT_ANNOTATION, Claimant, serves_declared_claim};
use super::deletion::{self, Deletion};
use super::readings::Readings;
use super::{Name, Next, definitions, name_of};
use towpath_core::digest::{HashKey, Hasher};
use towpath_core::object::Object;
use towpath_core::problem::Result;
use towpath_crds::ModuleSpec;
use towpath_io::threads::lock;
use towpath_kube::{Cluster, Objects, Query, Resource};
use towpath_terraform::{Inputs, Secrets, Settings};

/// Nothing announces that a schedule's window has opened.
const LOOK_EVERY: Duration = Duration::from_secs(30);
/// In place of a claim's UID, on a member that nobody may be given any more.
const RETIRED: &str = "retired";

pub struct Pools {
    home: Cluster,
    settings: Settings,
    key: HashKey,
    /// `None` while a class's Secrets are half changed.
    modules: Readings<Result<Option<Revision>>>,
    /// The claims' Secrets that are known to be right, each with its claim's UID and the revision of its outputs.
    checked: Mutex<HashMap<Name, (String, Option<u64>)>>,
}

/// A class's module and variables at one time.
#[derive(Clone)]
struct Revision {
    hash: String,
    commit: Option<String>,
}

/// The pools at one look.
struct WatchEvent {
    classes: Vec<SeenClass>,
    claims: Vec<SeenClaim>,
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

impl Pools {
    pub fn new(home: Cluster, settings: Settings, key: HashKey) -> Self {
        Self { modules: Readings::new(settings.interval), home, settings, key, checked: Mutex::default() }
    }

    pub fn outdate_readers_of(&self, secret: &Name) -> Vec<Name> {
        self.modules.outdate_readers_of(secret)
    }

    /// Has the next look check this Secret again. Returns whether it is a claim's.
    pub fn doubt_secret(&self, secret: &Name) -> bool {
        lock(&self.checked).remove(secret).is_some()
    }

    fn members(&self) -> Objects<'_> {
        self.home.objects(Resource::terraform_states())
    }

    /// Reads a class's module. This is no part of `look`, so that no claim waits for a repository.
    pub async fn resolve(&self, name: Name) -> Result<Next> {
        let Some(class) = self.home.objects(Resource::cluster_classes()).get(&name.0, &name.1).await? else {
            self.modules.forget(&name);
            return Ok(Next::default());
        };
        let read = async {
            let (spec, secrets) =
                (class.part::<ModuleSpec>("/spec"), Secrets { home: &self.home, namespace: &name.0, coming: &[] });
            secrets.environment(&spec).await?;
            Ok(Inputs::resolve(&spec, &secrets, &self.settings).await?.map(|inputs| {
                let identity = json!([spec.environment_secrets, spec.service_account_name]);
                Revision {
                    hash: self.key.seal(Hasher::default().part(inputs.digest()).json(&identity).finish()),
                    commit: inputs.commit,
                }
            }))
        };
        Ok(Next { after: Some(self.modules.get(&class, read).await.1), ..Next::default() })
    }

    /// Lists claims after members, which `moves` relies on.
    async fn see(&self, now: DateTime<Utc>) -> Result<WatchEvent> {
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
        let see = |(class, members)| SeenClass::new(self.modules.last(&class), class, members, now);
        let mut classes: Vec<SeenClass> = pools.into_values().map(see).collect();
        for class in &mut classes {
            class.pool.may_make &= !incomplete.contains(&name_of(&class.object));
        }
        let mut claims: Vec<SeenClaim> = claims.into_iter().map(|claim| SeenClaim::new(claim, &classes)).collect();
        claims.sort_by_key(SeenClaim::seniority);
        let secrets: HashSet<Name> = claims.iter().map(SeenClaim::secret_name).collect();
        lock(&self.checked).retain(|name, _| secrets.contains(name));
        join_all(claims.iter_mut().map(|claim| self.check_before_binding(claim, now)))
            .await
            .into_iter()
            .collect::<Result<()>>()?;
        Ok(WatchEvent { classes, claims, awaited_claims, definition })
    }

    /// A class that was deleted by accident is let go here, so that its members are seen as having no class, and stay.
    async fn classes(&self) -> Result<Vec<Value>> {
        let resource = Resource::cluster_classes();
        let objects = self.home.objects(resource.clone());
        let mut classes = Vec::new();
        for class in objects.list(&Query::default()).await? {
            if class.is_terminating()
                && deletion::judge(&self.home, &resource, &class).await? == Deletion::KeepsInfrastructure
            {
                objects.set_finalizer(&class, classes::FINALIZER, false).await?;
            } else {
                classes.push(deletion::drop_unused_mark(&self.home, resource.clone(), class).await?);
            }
        }
        Ok(classes)
    }

    pub async fn look(&self) -> Result<Next> {
        let now = Utc::now();
        let WatchEvent { classes, claims, awaited_claims, definition } = self.see(now).await?;
        let pools: Vec<moves::Class> = classes.iter().map(|class| class.pool.clone()).collect();
        let mut asking: Vec<moves::Claim> = claims.iter().map(SeenClaim::asking).collect();
        // These keep the members that they have, and ask for no other.
        asking.extend(awaited_claims.into_iter().map(|uid| moves::Claim { uid, classes: Vec::new(), member: None }));
        let decision = moves::decide(&pools, &asking);
        let members: HashMap<&str, &Value> =
            classes.iter().flat_map(|class| &class.members).map(|member| (member.uid(), member)).collect();

        let (members, decision, classes) = (&members, &decision, &classes);
        let serve = async |(claim, asking): (&SeenClaim, &moves::Claim)| {
            let given = decision.moves.iter().find_map(|step| match step {
                Move::Give { member, claim } if *claim == asking.uid => members.get(member.as_str()),
                _ => None,
            });
            let member = match given {
                Some(member) => {
                    let claimant = Claimant::new(&claim.object, definition.as_deref());
                    Some(self.mark(member, &asking.uid, Some(claimant)).await?)
                }
                None => moves::member_of(asking, &pools)
                    .and_then(|member| members.get(member.uid.as_str()))
                    .map(|member| Value::clone(member)),
            };
            let awaited = decision.waiting.iter().position(|waiting| waiting.contains(&asking.uid));
            self.tell(claim, member.as_ref(), awaited.and_then(|class| classes.get(class)), now).await
        };
        let served = join_all(claims.iter().zip(&asking).map(serve)).await;
        // A failure goes on record before its member goes, so that a crash cannot skip the backoff.
        let reported =
            join_all(classes.iter().zip(&decision.waiting).map(|(class, waiting)| self.report(class, waiting.len())))
                .await;
        let carry_out = async |step: &Move| match step {
            Move::Make { class, slot } if reported[*class].is_ok() => self.make(&classes[*class], *slot).await,
            Move::Destroy { member } => match members.get(member.as_str()) {
                Some(member) => self.members().delete(&self.mark(member, RETIRED, None).await?).await,
                None => Ok(()),
            },
            _ => Ok(()),
        };
        let moved = join_all(decision.moves.iter().map(carry_out)).await;
        served.into_iter().chain(reported).chain(moved).collect::<Result<()>>()?;

        let times = claims.iter().filter_map(SeenClaim::expiry).chain(classes.iter().filter_map(SeenClass::retry_at));
        let soonest = times.filter_map(|time| (time - now).to_std().ok()).fold(LOOK_EVERY, Duration::min);
        Ok(Next { after: Some(soonest), is_busy: !decision.moves.is_empty(), is_queued: false })
    }
}
