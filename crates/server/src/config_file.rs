//! Loads the server's config file: its projects, what each project may reach, and who has which role.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::ValueEnum;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use url::Url;

use super::project::ProjectSettings;
use crate::api::Grant;
use crate::api::identity::Binding;
use crate::api::oidc::{Provider, is_trustworthy};
use towpath_config::{check_label, first_problem};
use towpath_core::digest::Hasher;
use towpath_core::problem::{Location, Problem, Reason, Result};
use towpath_core::sources::AllowedSource;
use towpath_core::yaml;
use towpath_core::yaml::UnknownKeys;
use towpath_delivery::history::Role;
use towpath_forge as forge;
use towpath_git::Login;
use towpath_io::files::read_at_most;
use towpath_kube::Scope;
use towpath_kube::tenant::Tenant;
use towpath_render::Keys;

const MAX_FILE_BYTES: u64 = 4 << 20;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ServerFile<Entry: Default = ProjectEntry> {
    /// By the name that each repository gives its project.
    projects: BTreeMap<String, Entry>,
    roles: Vec<RoleEntry>,
    oidc: Option<OidcEntry>,
}

/// A file is named from the folder of this one.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ProjectEntry {
    /// A Git URL, or a folder.
    repository: String,
    /// By default, its default branch.
    rev: Option<String>,
    /// By default, the server's.
    interval: Option<String>,
    /// For Git over HTTPS, and for the forge. With neither this nor a key, a trusted project has the server's own
    /// credentials, and another has none.
    token_file: Option<PathBuf>,
    ssh_key_file: Option<PathBuf>,
    forge: Option<ForgeEntry>,
    /// For `/webhook/PROJECT`.
    webhook_secret_file: Option<PathBuf>,
    /// The only keys for its SOPS files. With none, a trusted project has the server's, and another has none.
    age_key_file: Option<PathBuf>,
    /// Requires its head and its tags to be SSH-signed by these keys.
    allowed_signers_file: Option<PathBuf>,
    /// The SSH key that signs what Towpath writes to it.
    signing_key_file: Option<PathBuf>,
    /// For its evaluations. A trusted project has the server's by default.
    prometheus_url: Option<String>,
    /// Gives it all the rights of the server, and lifts every bound.
    trusted: bool,
    /// Each a name, or the start of one and `*`. By default, `PROJECT-*`.
    namespaces: Option<Vec<String>>,
    /// The kubeconfig Secrets in towpath-system that its stages may name.
    clusters: Vec<String>,
    /// The other Secrets there that it may name, for notifications and Prometheus.
    secrets: Vec<String>,
    /// A claim must ask for all labels of one of these.
    pools: Vec<BTreeMap<String, String>>,
    /// The URLs at or below which it may name charts, bases, a Prometheus, or a repository to publish from.
    sources: Vec<String>,
    /// `NAMESPACE/NAME`, to apply as. By default it is `admin` in each of its namespaces.
    service_account: Option<String>,
    /// The cluster-scoped kinds that it may declare, as far as that account may.
    cluster_kinds: Vec<String>,
    /// The Pod security standard of its namespaces. By default, baseline.
    pod_security: Option<PodSecurity>,
}

#[derive(Clone, Copy, Default, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum PodSecurity {
    Privileged,
    #[default]
    Baseline,
    Restricted,
}

impl PodSecurity {
    /// Returns the standard's name as Kubernetes spells it in a namespace's label.
    fn label_value(self) -> &'static str {
        match self {
            Self::Privileged => "privileged",
            Self::Baseline => "baseline",
            Self::Restricted => "restricted",
        }
    }
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct ForgeEntry {
    /// github, gitlab, gitea or forgejo.
    kind: String,
    url: Option<String>,
    repository: Option<String>,
    github_app_id: Option<String>,
    github_app_key_file: Option<PathBuf>,
    /// Lets people `/towpath allow` their own commits, as a team of one has to.
    #[serde(default)]
    self_allow: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RoleEntry {
    role: Role,
    /// A project's name, or `*`.
    project: String,
    /// By default, all.
    stages: Option<Vec<String>>,
    #[serde(default)]
    groups: Vec<String>,
    /// Verified addresses, or the provider's subjects.
    #[serde(default)]
    users: Vec<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct OidcEntry {
    issuer: String,
    client_id: String,
    client_secret_file: Option<PathBuf>,
    /// By default, openid, email, profile and groups.
    scopes: Option<Vec<String>>,
    /// By default, groups.
    groups_claim: Option<String>,
}

pub struct Config {
    /// A mistake in one project's entry, or in a file that the entry names, affects only that project.
    pub projects: BTreeMap<String, Result<ProjectSettings>>,
    /// The projects' entries as they are written in the file.
    pub entries: BTreeMap<String, Value>,
    pub bindings: Vec<Binding>,
    pub provider: Option<Provider>,
}

/// Turns one entry into settings, and reads the files that the entry names.
struct Reader<'a> {
    folder: &'a Path,
    /// This hashes every secret that is read, so that a project restarts when one of its secrets changes.
    hasher: Hasher,
}

impl Reader<'_> {
    /// Reads a file. The error names the key and not the path, because people sometimes paste the secret in its place.
    fn file_at(&self, key: &str, path: &Path) -> Result<Vec<u8>> {
        read_at_most(path, MAX_FILE_BYTES).map_err(|cause| {
            Problem::new(format!("cannot read the file that `{key}` names: {cause}"))
                .hint("check its mode and its path; a relative one starts at the config file's folder")
        })
    }

    fn secret(&mut self, key: &str, path: &Option<PathBuf>) -> Result<Option<String>> {
        let Some(path) = path.as_ref().map(|path| self.folder.join(path)) else { return Ok(None) };
        let text = String::from_utf8_lossy(&self.file_at(key, &path)?)
            .trim_start_matches('\u{feff}')
            .trim()
            .replace("\r\n", "\n");
        self.hasher.part(&text);
        if text.is_empty() {
            return Err(Problem::new(format!("{} is empty", path.display())).hint("put the secret in it"));
        }
        Ok(Some(text))
    }

    /// Returns the path of a file that is read at each use. It is read here only to report a wrong path at once.
    fn key_file(&self, key: &str, path: &Option<PathBuf>) -> Result<Option<PathBuf>> {
        let Some(path) = path else { return Ok(None) };
        let path = self.folder.join(path);
        self.file_at(key, &path)?;
        Ok(Some(path))
    }

    fn project(&mut self, name: &str, entry: &ProjectEntry) -> Result<ProjectSettings> {
        check_label(name, "project name")?;
        let token = self.secret("tokenFile", &entry.token_file)?;
        let key = self.secret("sshKeyFile", &entry.ssh_key_file)?;
        let sources: Vec<AllowedSource> =
            entry.sources.iter().map(|url| url.parse()).collect::<Result<_>>().map_err(|why| why.about("sources"))?;
        let repository = match entry.repository.as_str() {
            "" => return Err(Problem::new("it names no repository").hint("add `repository`")),
            url if url.contains(':') => url.to_owned(),
            folder => self.folder.join(folder).display().to_string(),
        };
        let invalid_interval = |why| Problem::new(why).about("interval").hint("write it like 30s");
        let interval = entry.interval.as_deref().map(parse_interval).transpose().map_err(invalid_interval)?;
        let password = |password| Login::Password { user: "x-access-token".to_owned(), password };
        Ok(ProjectSettings {
            name: Some(name.to_owned()),
            revision: entry.rev.clone(),
            interval,
            forge: entry.forge.as_ref().map(|forge| self.forge(forge, &repository, token.clone())).transpose()?,
            login: key.map(|key| Login::Key(key + "\n")).or(token.map(password)),
            webhook_secret: self.secret("webhookSecretFile", &entry.webhook_secret_file)?,
            prometheus_url: entry.prometheus_url.clone(),
            tenant: tenant(name, entry, &sources)?.map(Arc::new),
            fingerprint: self.hasher.json(&json!(entry)).finish(),
            keys: match self.key_file("ageKeyFile", &entry.age_key_file)? {
                Some(file) => Keys::AgeFile(file),
                None if entry.trusted => Keys::Ambient,
                None => Keys::None,
            },
            allowed_signers: self.key_file("allowedSignersFile", &entry.allowed_signers_file)?,
            signing_key: self.key_file("signingKeyFile", &entry.signing_key_file)?,
            scope: Scope::default(),
            repository,
            sources,
        })
    }

    fn forge(&mut self, entry: &ForgeEntry, repository: &str, token: Option<String>) -> Result<forge::Settings> {
        let unknown =
            |_| Problem::new(format!("`{}` is not a forge", entry.kind)).hint("write github, gitlab, gitea or forgejo");
        let kind = forge::Kind::from_str(&entry.kind, false).map_err(unknown)?;
        self.secret("githubAppKeyFile", &entry.github_app_key_file)?;
        let credentials = if let Some(id) = &entry.github_app_id
            && let Some(key_file) = &entry.github_app_key_file
        {
            forge::Credentials::GitHubApp { id: id.clone(), key_file: self.folder.join(key_file) }
        } else if let Some(token) = token {
            forge::Credentials::Token(token)
        } else {
            return Err(Problem::new("there is no token for its forge").hint("add `tokenFile`"));
        };
        let settings =
            forge::Settings::new(kind, (entry.url.clone(), entry.repository.clone()), Some(repository), credentials)?;
        Ok(forge::Settings { may_self_allow: entry.self_allow, ..settings })
    }

    fn provider(&mut self, entry: OidcEntry, public_url: Option<&Url>) -> Result<Provider> {
        let no_way_back =
            || Problem::new("`oidc` needs the address at which people reach this server").hint("pass --public-url");
        if !is_trustworthy(&entry.issuer) {
            return Err(Problem::new("the issuer is not an https:// URL").hint("write it as the provider does"));
        }
        Ok(Provider {
            redirect: format!("{}/oidc/callback", public_url.ok_or_else(no_way_back)?.as_str().trim_end_matches('/')),
            client_secret: self.secret("clientSecretFile", &entry.client_secret_file)?,
            scopes: entry.scopes.unwrap_or_else(|| ["openid", "email", "profile", "groups"].map(str::to_owned).into()),
            groups_claim: entry.groups_claim.unwrap_or_else(|| "groups".to_owned()),
            issuer: entry.issuer,
            client_id: entry.client_id,
        })
    }
}

fn tenant(name: &str, entry: &ProjectEntry, sources: &[AllowedSource]) -> Result<Option<Tenant>> {
    let ProjectEntry { namespaces, clusters, secrets, pools, service_account, cluster_kinds, pod_security, .. } =
        entry.clone();
    let has_bounds = namespaces.is_some()
        || service_account.is_some()
        || pod_security.is_some()
        || clusters.len() + secrets.len() + pools.len() + cluster_kinds.len() > 0;
    if entry.trusted {
        let ambiguous =
            Problem::new("it is trusted, so its bounds would bind nothing").hint("remove `trusted`, or the bounds");
        return if has_bounds { Err(ambiguous) } else { Ok(None) };
    }
    let account = |text: String| match text.split_once('/') {
        Some((namespace, name)) if text.is_ascii() => Ok((namespace.to_owned(), name.to_owned())),
        _ => Err(Problem::new("`serviceAccount` is not NAMESPACE/NAME").hint("write it so")),
    };
    Ok(Some(Tenant {
        project: name.to_owned(),
        namespaces: namespaces.unwrap_or_else(|| vec![format!("{name}-*")]),
        sources: sources.to_vec(),
        service_account: service_account.map(account).transpose()?,
        pod_security: pod_security.unwrap_or_default().label_value().to_owned(),
        clusters,
        secrets,
        pools,
        cluster_kinds,
    }))
}

pub fn parse_interval(text: &str) -> Result<Duration, String> {
    let interval = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let is_sensible = (Duration::from_millis(100)..=Duration::from_secs(24 * 3600)).contains(&interval);
    if is_sensible { Ok(interval) } else { Err("it must be between 100ms and 24h".to_owned()) }
}

/// Finds projects whose namespaces overlap.
///
/// Both projects of a pair get the problem. One that is running then keeps running, and the other does not start.
fn overlaps(projects: &BTreeMap<String, Result<ProjectSettings>>) -> Vec<(String, Problem)> {
    let usable = || projects.iter().filter_map(|(name, settings)| Some((name, &settings.as_ref().ok()?.tenant)));
    let mut found = Vec::new();
    for (name, tenant) in usable().filter_map(|(name, tenant)| Some((name, tenant.as_ref()?))) {
        for (other, bounds) in usable().filter(|(other, _)| *other != name) {
            let overlap = match bounds {
                Some(bounds) => tenant.overlap(bounds).map(|(own, theirs)| (own, theirs.clone())),
                None => tenant.pattern_covering_project(other).map(|own| (own, format!("{other}-*"))),
            };
            if let Some((own, theirs)) = overlap {
                let problem = Problem::new(format!("the namespaces `{own}` of {name} overlap `{theirs}` of {other}"))
                    .hint(format!("give {name} `namespaces` that leave those out"))
                    .because(Reason::Overlap);
                found.extend([name, other].map(|project| (project.clone(), problem.clone())));
            }
        }
    }
    found
}

/// Reads the config file and the files that it names. This blocks the thread.
pub fn load(path: &Path, public_url: Option<&Url>) -> Result<Config, Vec<Problem>> {
    let name = path.display().to_string();
    let unreadable = |cause| Problem::new(format!("cannot read {name}: {cause}")).hint("check its path and its mode");
    let file = yaml::File::new(&name, &read_at_most(path, MAX_FILE_BYTES).map_err(unreadable)?)?;
    let mut problems = Vec::new();
    // An empty file is refused, because a file also looks empty while an editor is saving it.
    let empty = || Problem::new("it is empty").in_file(&name).hint("write `projects: {}` to serve none");
    let root = file.document()?.ok_or_else(empty)?;
    let ServerFile::<Value> { projects: entries, roles, oidc } =
        match file.read(&root, UnknownKeys::Refuse, &mut problems) {
            Some(content) if problems.is_empty() => content,
            _ => return Err(problems),
        };
    let place = |keys: &[&str]| Location { source: None, ..file.locate(root.closest(keys)) };
    let reader = || Reader { folder: path.parent().unwrap_or(path), hasher: Hasher::default() };
    let read_project = |name: &String| {
        let mut problems = Vec::new();
        let entry: ProjectEntry = match file.read(root.closest(&["projects", name]), UnknownKeys::Refuse, &mut problems)
        {
            Some(entry) if problems.is_empty() => entry,
            _ => return Err(first_problem(problems)),
        };
        reader().project(name, &entry).map_err(|problem| problem.at(place(&["projects", name])))
    };
    let mut projects: BTreeMap<_, _> = entries.keys().map(|name| (name.clone(), read_project(name))).collect();
    for (name, problem) in overlaps(&projects) {
        let problem = problem.at(place(&["projects", &name]));
        projects.insert(name, Err(problem));
    }
    let named = |(name, settings): (String, Result<_>)| {
        let settings = settings.map_err(|problem| problem.about(format_args!("project {name}")));
        (name, settings)
    };
    let projects = projects.into_iter().map(named).collect();
    let mut bindings = Vec::new();
    for (RoleEntry { role, project, stages, groups, users }, node) in roles.into_iter().zip(root.list("roles")) {
        if groups.is_empty() && users.is_empty() {
            problems.push(Problem::new("this role is nobody's").at(file.locate(node)).hint("add `groups` or `users`"));
        }
        bindings.push(Binding {
            groups,
            users,
            grant: Grant { role, project: Some(project).filter(|name| name != "*"), stages },
        });
    }
    let provider = oidc
        .map(|entry| reader().provider(entry, public_url))
        .transpose()
        .map_err(|problem| problem.at(place(&["oidc"])))?;
    if problems.is_empty() { Ok(Config { projects, entries, bindings, provider }) } else { Err(problems) }
}
