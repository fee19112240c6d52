//! Authenticates callers. A caller presents the admin token, a named token, or a pass that a server has signed.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use chrono::Utc;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::database_health::DatabaseHealth;
use super::home::Home;
use super::session_key::SessionKey;
use super::{Caller, Grant, token_copy};
use towpath_config::check_label;
use towpath_core::digest::{Digest, random_hex};
use towpath_core::problem::{Problem, Result};
use towpath_core::signing::{Signer, are_equal};
use towpath_delivery::history::{Database, History, Role, StoredToken, Time, format_time};
use towpath_io::threads::lock;

const NAMED_TOKEN_PREFIX: &str = "towpath.";
const PASS_PREFIX: &str = "pass.";
/// Tokens must work while the cluster is unreachable, so a request waits only this long for the cluster's revocations.
const REVOCATION_CHECK_TIMEOUT: Duration = Duration::from_secs(1);
/// A caller who holds a named token goes by the token's name with this suffix.
const TOKEN_NAME_SUFFIX: &str = " (token)";

/// Gives a role to the OIDC users and groups that it names.
#[derive(Clone, Debug, PartialEq)]
pub struct Binding {
    pub groups: Vec<String>,
    pub users: Vec<String>,
    pub grant: Grant,
}

/// A person, as the OIDC provider has described them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Person {
    pub subject: String,
    pub email: Option<String>,
    /// People can choose these names for themselves, so the names grant nothing.
    pub names: Vec<String>,
    pub groups: Vec<String>,
}

/// The content of a pass, which is a short-lived signed token. Each variant is accepted only for its own purpose.
#[derive(Serialize, Deserialize)]
pub enum Claim {
    SignedIn(Person),
    /// One replica passes a request on to another.
    Forwarded(Caller),
    /// `towpath login` exchanges this code for a sign-in, by showing the verifier of this challenge.
    Code(Person, String),
    /// A sign-in that is under way.
    Pending(super::oidc::Pending),
}

pub struct Identities {
    admin_token: String,
    database: Database,
    pub database_health: Arc<DatabaseHealth>,
    pub home: Arc<Home>,
    pub session_key: SessionKey,
    pub bindings: Mutex<Vec<Binding>>,
}

#[derive(Clone)]
pub struct Identity {
    pub caller: Caller,
    pub proof: Proof,
    /// When the caller's named token expires, if that is soon.
    pub expires_soon: Option<Time>,
}

impl Identity {
    pub fn new(caller: Caller, proof: Proof) -> Self {
        Self { caller, proof, expires_soon: None }
    }

    /// Identifies the holder of a genuine token. They may be told why the token no longer works.
    fn of_token(project: &str, stored: StoredToken, proof: Proof) -> Result<Self> {
        let StoredToken { view, makers, .. } = stored;
        let now = Utc::now();
        if let Some(end) = view.expires.filter(|end| *end <= now) {
            let problem = Problem::new(format!("the token {} expired at {}", view.name, format_time(end)));
            return Err(problem.hint("ask an admin of the project for a new one"));
        }
        if view.disabled {
            let problem =
                Problem::new(format!("the token {} has been disabled since a backup was restored", view.name));
            return Err(
                problem.hint(format!("ask an admin of the project to run `towpath token enable {}`", view.name))
            );
        }
        let expires_soon = view.expires_soon(now);
        let name = format!("{}{TOKEN_NAME_SUFFIX}", view.name);
        let grant = Grant { role: view.role, project: Some(project.to_owned()), stages: view.stages };
        let identities = makers.into_iter().chain([name.clone()]).collect();
        Ok(Self { caller: Caller { name, identities, grants: vec![grant] }, proof, expires_soon })
    }
}

/// How the caller was authenticated.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Proof {
    /// This server has checked their token or their pass.
    Checked,
    /// Another replica has checked it, and has passed the request on.
    Forwarded,
    /// The database is away, and their named token is in the cluster's copy.
    TokenCopy,
}

/// Refuses a token that neither the database nor the cluster's copy can confirm. The caller may be anyone, so the
/// database's own error is left out.
fn unconfirmed_token() -> Problem {
    Problem::new("the token cannot be checked now")
        .hint("it may be revoked or mistyped; use another token, or try again when the database is back")
        .transient()
}

fn revoked_token(name: &str) -> Problem {
    Problem::new(format!("the token {name} has been revoked")).hint("ask an admin of the project for a new one")
}

/// Refuses an operation that a valid named token may not request while the database is down.
pub fn not_allowed_in_outage() -> Problem {
    Problem::new("the token cannot be checked now")
        .hint("try again; while the database is away, a named token can only read, suspend, resume and confirm")
        .transient()
}

pub fn new_token(project: &str, name: &str) -> Result<String> {
    Ok(format!("{NAMED_TOKEN_PREFIX}{project}.{name}.{}", random_hex(24)?))
}

pub fn hash_of(token: &str) -> String {
    Digest::of(token).short(64)
}

impl Identities {
    pub fn new(admin_token: String, database: Database, home: Arc<Home>) -> Self {
        Self {
            admin_token,
            database,
            database_health: Arc::default(),
            session_key: SessionKey::new(home.clone()),
            home,
            bindings: Mutex::default(),
        }
    }

    /// Derives a secret for one purpose, which is the same on all replicas. Its strength comes from the session key.
    ///
    /// The admin token is mixed in. That keeps two installations on one cluster apart, and a new token ends all sessions.
    pub fn secret(&self, purpose: &str) -> Result<String> {
        let mut signer = Signer::plain(&self.session_key.get()?);
        signer.add(Digest::of(&self.admin_token).as_ref());
        signer.add(purpose.as_bytes());
        Ok(signer.hex())
    }

    pub fn sign(&self, claim: &Claim, lifetime: Duration) -> Result<String> {
        let body =
            format!("{PASS_PREFIX}{}", URL_SAFE_NO_PAD.encode(json!([claim, Utc::now() + lifetime]).to_string()));
        Ok(format!("{body}.{}", self.secret(&body)?))
    }

    pub fn verify(&self, pass: &str) -> Option<Claim> {
        let (body, signature) = pass.rsplit_once('.')?;
        if !are_equal(&self.secret(body).ok()?, signature) {
            return None;
        }
        let (claim, expires): (Claim, Time) =
            serde_json::from_slice(&URL_SAFE_NO_PAD.decode(body.strip_prefix(PASS_PREFIX)?).ok()?).ok()?;
        if Utc::now() < expires { Some(claim) } else { None }
    }

    /// Returns who holds the token, if anyone does. `user` is the name that a holder of the admin token goes by.
    ///
    /// A transient problem means that the token cannot be checked now. Any other says why a real token is refused.
    pub async fn identify(&self, token: &str, user: &str) -> Result<Option<Identity>> {
        let token = token.trim();
        if are_equal(token, &self.admin_token) {
            let user: String = user.trim().chars().filter(|c| !c.is_control()).take(100).collect();
            let name = if user.is_empty() { Caller::ADMIN.to_owned() } else { format!("{user} (admin)") };
            return Ok(Some(Identity::new(Caller::admin(name), Proof::Checked)));
        }
        if !token.starts_with(PASS_PREFIX) {
            return self.named(token).await;
        }
        // If the session key is not loaded yet, a good pass must get a transient error, and not count as invalid.
        self.session_key.get()?;
        Ok(match self.verify(token) {
            Some(Claim::SignedIn(person)) => Some(Identity::new(self.caller_for(person), Proof::Checked)),
            Some(Claim::Forwarded(caller)) => Some(Identity::new(caller, Proof::Forwarded)),
            _ => None,
        })
    }

    async fn named(&self, token: &str) -> Result<Option<Identity>> {
        let parts: Vec<&str> = token.strip_prefix(NAMED_TOKEN_PREFIX).unwrap_or("").splitn(3, '.').collect();
        let [project, name, _] = parts[..] else { return Ok(None) };
        if [project, name].iter().any(|label| check_label(label, "").is_err()) {
            return Ok(None);
        }
        let hash = hash_of(token);
        let is_genuine = |stored: &StoredToken| are_equal(&stored.hash, &hash);
        let history = History::new(&self.database, project);
        if let Ok(stored) = self.database_health.query_briefly(history.token(name)).await {
            let Some(stored) = stored.filter(is_genuine) else { return Ok(None) };
            // A database that has just come back, or whose disk is full, still has the tokens that were revoked meanwhile.
            let copy = tokio::time::timeout(REVOCATION_CHECK_TIMEOUT, token_copy::read(&self.home, project)).await;
            if let Ok(Ok(copy)) = copy
                && copy.is_revoked(&hash)
            {
                return Err(revoked_token(name));
            }
            return Identity::of_token(project, stored, Proof::Checked).map(Some);
        }
        let copy = token_copy::read(&self.home, project).await.map_err(|_| unconfirmed_token())?;
        if copy.is_revoked(&hash) {
            return Err(revoked_token(name));
        }
        match copy.find(name) {
            Some(stored) if is_genuine(stored) => {
                Identity::of_token(project, stored.clone(), Proof::TokenCopy).map(Some)
            }
            _ => Err(unconfirmed_token()),
        }
    }

    /// Gives a person their roles. The bindings are the current ones, but the groups are those from the sign-in.
    pub fn caller_for(&self, Person { subject, email, names, groups }: Person) -> Caller {
        let proven: Vec<String> = email.into_iter().chain([subject]).collect();
        let applies = |binding: &&Binding| {
            binding.groups.iter().any(|group| groups.contains(group))
                || binding.users.iter().any(|user| proven.contains(user))
        };
        let grants = lock(&self.bindings).iter().filter(applies).map(|binding| binding.grant.clone()).collect();
        Caller { name: proven[0].clone(), identities: proven.into_iter().chain(names).collect(), grants }
    }

    /// Drops the groups that give no role, because a person may be in more groups than fit in a cookie.
    pub fn drop_unbound_groups(&self, person: &mut Person) {
        let bindings = lock(&self.bindings);
        person.groups.retain(|group| bindings.iter().any(|binding| binding.groups.contains(group)));
    }
}

impl Caller {
    /// This name stands for whoever holds the admin token, among a token's makers and a version's publishers.
    pub const ADMIN: &str = "admin";

    pub fn is_admins_name(name: &str) -> bool {
        name == Self::ADMIN || name.ends_with(" (admin)")
    }

    /// Returns the name of the caller's token, if the caller holds a named token.
    pub fn token_name(&self) -> Option<&str> {
        self.name.strip_suffix(TOKEN_NAME_SUFFIX)
    }

    pub fn admin(name: String) -> Self {
        Self { name, identities: Vec::new(), grants: vec![Grant { role: Role::Admin, project: None, stages: None }] }
    }
}
