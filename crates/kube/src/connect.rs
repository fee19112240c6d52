//! Opens a connection from the user's kubeconfig, or from one in a Secret.

use std::error::Error;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use kube::Config;
use kube::client::AuthError;
use kube::config::{ExecInteractiveMode, KubeConfigOptions, Kubeconfig};

use super::{ApiError, Cluster, Resource};
use towpath_core::object::{Object, ObjectId};
use towpath_core::problem::{Problem, Result, root_cause};
use towpath_core::redact;
use towpath_crds::SYSTEM_NAMESPACE;
use towpath_io::threads::blocking;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Default, PartialEq, Eq)]
pub struct HomeOptions {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
}

/// How another program, such as Helm, reaches the same cluster.
#[derive(Clone, PartialEq, Eq)]
pub enum Access {
    Home(HomeOptions),
    Kubeconfig(Arc<str>),
}

impl Cluster {
    pub async fn home(options: &HomeOptions) -> Result<Arc<Self>> {
        let options = options.clone();
        Self::connect(Access::Home(options.clone()), move || home_config(&options)).await
    }

    /// Connects without reading the cluster's UID or its discovery, for an account that may not read those.
    pub async fn home_without_discovery(options: &HomeOptions) -> Result<Self> {
        let options = options.clone();
        Self::load(Access::Home(options.clone()), move || home_config(&options)).await
    }

    /// Connects with a kubeconfig from a Secret. Whoever can write that Secret could run programs or read files on this
    /// machine, so such a kubeconfig is refused unless the operator allows it.
    pub async fn from_kubeconfig(text: Arc<str>, allow_exec_plugins: bool) -> Result<Arc<Self>> {
        let config = {
            let text = text.clone();
            move || {
                let kubeconfig = Kubeconfig::from_yaml(&text).map_err(|_| unusable("it is not valid"))?;
                if !allow_exec_plugins && let Some(what) = local_access(&kubeconfig) {
                    return Err(Problem::new(format!("the kubeconfig {what}"))
                        .hint("put the credentials in it, or start Towpath with --allow-exec-plugins"));
                }
                let context = match kubeconfig.contexts.as_slice() {
                    [only] => Some(only.name.clone()),
                    _ => None,
                };
                select_context(kubeconfig, context)
            }
        };
        Self::connect(Access::Kubeconfig(text), config).await
    }

    /// Builds the client on a blocking thread, because that reads files and may run a credential plugin.
    async fn load(access: Access, config: impl FnOnce() -> Result<Config> + Send + 'static) -> Result<Self> {
        blocking(move || {
            let mut config = config()?;
            // A plugin that may ask questions writes straight to this process's stderr, which is a server's log.
            let is_interactive = matches!(access, Access::Home(_)) && std::io::stdin().is_terminal();
            if let Some(plugin) = &mut config.auth_info.exec
                && !is_interactive
            {
                plugin.interactive_mode = Some(ExecInteractiveMode::Never);
            }
            config.default_retry = false;
            config.connect_timeout = Some(Duration::from_secs(5));
            let url = redact::url(config.cluster_url.to_string().trim_end_matches('/'));
            let client = kube::Client::try_from(config).map_err(|error| unusable(&safe_cause(&error)))?;
            Ok(Cluster::new(client, access, url))
        })
        .await?
    }

    async fn connect(access: Access, config: impl FnOnce() -> Result<Config> + Send + 'static) -> Result<Arc<Self>> {
        let open = async {
            let mut cluster = Self::load(access, config).await?;
            let namespaces = Resource::namespaces();
            let system = ObjectId::namespace("kube-system");
            let (system, _) = tokio::try_join!(cluster.get(&namespaces, &system), cluster.discover())
                .map_err(|error| error.while_trying("reach the cluster"))?;
            let starting =
                || ApiError::unanswered("it has no kube-system Namespace yet").while_trying("use the cluster");
            cluster.uid = system.ok_or_else(starting)?.uid().to_owned();
            Ok(Arc::new(cluster))
        };
        tokio::time::timeout(CONNECT_TIMEOUT, open).await.map_err(|_| {
            ApiError::unanswered(format!("no answer within {} s", CONNECT_TIMEOUT.as_secs()))
                .while_trying("reach the cluster")
        })?
    }
}

/// Returns the cause of a client's error. An error about credentials is replaced, because it quotes what an exec plugin
/// printed, which may be a token.
pub(super) fn safe_cause(error: &kube::Error) -> String {
    let mut causes = std::iter::successors(Some(error as &dyn Error), |&cause| cause.source());
    if matches!(error, kube::Error::Auth(_)) || causes.any(|cause| cause.is::<AuthError>()) {
        return "its credentials did not load, or its exec plugin failed".to_owned();
    }
    root_cause(error)
}

fn unusable(cause: &str) -> Problem {
    Problem::new(format!("cannot use the kubeconfig: {cause}")).hint("try the same one with `kubectl version`")
}

impl HomeOptions {
    /// Returns the kubeconfig files to merge. As with kubectl, only a file named by the flag has to exist.
    pub fn files(&self) -> Vec<PathBuf> {
        let mut paths: Vec<PathBuf> = match (&self.kubeconfig, listed_files()) {
            (Some(path), _) => vec![path.clone()],
            (None, Some(list)) => std::env::split_paths(&list).collect(),
            (None, None) => std::env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
        };
        paths.retain(|path| self.kubeconfig.is_some() || path.exists());
        paths
    }
}

fn listed_files() -> Option<std::ffi::OsString> {
    std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty())
}

fn home_config(options: &HomeOptions) -> Result<Config> {
    let paths = options.files();
    let listed = listed_files();
    if paths.is_empty() {
        let none = || Problem::new("there is no kubeconfig").hint("set KUBECONFIG, or pass --kubeconfig");
        if listed.is_some() || options.context.is_some() {
            return Err(none());
        }
        return Config::incluster().map_err(|_| none());
    }
    let mut merged = Kubeconfig::default();
    for path in &paths {
        // A parser's message would quote the file, credentials and all.
        let invalid =
            |_| unusable(&format!("{} is {}", path.display(), if path.exists() { "not valid" } else { "missing" }));
        merged = Kubeconfig::read_from(path).and_then(|next| merged.merge(next)).map_err(invalid)?;
    }
    select_context(merged, options.context.clone())
}

fn select_context(kubeconfig: Kubeconfig, context: Option<String>) -> Result<Config> {
    let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
    futures::executor::block_on(Config::from_custom_kubeconfig(kubeconfig, &options))
        .map_err(|error| unusable(&error.to_string()))
}

/// Says how a kubeconfig would use this machine's programs or files, if it would.
fn local_access(kubeconfig: &Kubeconfig) -> Option<&'static str> {
    let mut users = kubeconfig.auth_infos.iter().filter_map(|user| user.auth_info.as_ref());
    let mut clusters = kubeconfig.clusters.iter().filter_map(|cluster| cluster.cluster.as_ref());
    if users.clone().any(|user| user.exec.is_some() || user.auth_provider.is_some()) {
        return Some("runs an exec plugin");
    }
    let names_a_file = users
        .any(|user| user.token_file.is_some() || user.client_key.is_some() || user.client_certificate.is_some())
        || clusters.any(|cluster| cluster.certificate_authority.is_some());
    names_a_file.then_some("refers to a file")
}

pub async fn read_kubeconfig(home: &Cluster, secret: &str) -> Result<Arc<str>> {
    read_secret(home, secret, "kubeconfig").await
}

/// Reads one key of a Secret in Towpath's own namespace.
pub async fn read_secret(home: &Cluster, secret: &str, key: &str) -> Result<Arc<str>> {
    if let Some(tenant) = home.tenant() {
        tenant.check_secret(secret, key)?;
    }
    let id = Resource::secrets().id(SYSTEM_NAMESPACE, secret);
    let bytes = home
        .objects(Resource::secrets())
        .get(SYSTEM_NAMESPACE, secret)
        .await?
        .and_then(|found| found.secret_data().remove(key));
    let text = bytes.as_deref().and_then(|bytes| towpath_core::yaml::normalise(bytes).ok());
    text.map(Arc::from).ok_or_else(|| {
        Problem::new(format!("there is no {id} with the key `{key}`"))
            .hint(format!("make that namespace if it is missing, and run `kubectl -n {SYSTEM_NAMESPACE} create secret generic {secret} --from-file={key}=FILE`"))
    })
}
