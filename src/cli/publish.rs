//! The `publish` command, which makes a version of a service, directly in Git or through a server.

use base64::Engine;
use clap::Args;

use super::args::{Global, Repository, Server, SigningKey};
use super::{Exit, Outcome, environment, output};
use towpath_config::{View, service_folder};
use towpath_core::problem::Problem;
use towpath_delivery::authoring::{Bundle, Image, Publication, Published, Setting, source_path};
use towpath_git::{Author, CONFIG_FOLDER, Origin};
use towpath_io::threads::blocking;
use towpath_server::api::projects;

/// Make a version of a service: check it, commit its folder, tag it and push
#[derive(Args)]
#[command(after_help = "Examples:\n  towpath publish carts 1.4.2\n  \
    towpath publish carts 1.4.2 --image example.com/carts:1.4.2 --server https://towpath.example.com")]
pub struct Publish {
    /// The service to make a version of
    service: String,
    /// The new version's name; its tag is SERVICE-VERSION
    version: String,
    #[command(flatten)]
    repository: Repository,
    #[command(flatten)]
    key: SigningKey,
    /// Take the service's files from this folder, ZIP file or Git URL (URL#REV)
    #[arg(long, value_name = "PLACE")]
    from: Option<String>,
    /// First change this image's tag wherever the service names it; may be repeated
    #[arg(long, value_name = "NAME:TAG")]
    image: Vec<Image>,
    /// First set this value of the service's chart; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Only make the version; `towpath deploy` delivers it later
    #[arg(long)]
    no_deliver: bool,
    #[command(flatten)]
    server: Server,
}

impl Publish {
    pub async fn run(self, global: &Global) -> Outcome {
        let settings: Vec<Setting> = self.set.iter().map(|text| text.parse()).collect::<Result<_, Problem>>()?;
        let published = if self.server.should_use_server(&self.repository) {
            self.through_server().await?
        } else {
            let origin = self.server.origin(&self.repository).await?;
            let publication = Publication {
                service: self.service.clone(),
                version: self.version.clone(),
                bundle: self.bundle(self.from.clone()).await?,
                images: self.image.clone(),
                delivers: !self.no_deliver,
                author: blocking(Author::of_user).await?,
                follows_remote: true,
                lineage: Vec::new(),
                settings,
            };
            publication.publish(&self.key.bind(origin), &environment::renderer()).await?
        };
        if global.is_json() {
            output::json(&published);
            return Ok(Exit::Success);
        }
        for warning in &published.warnings {
            output::problem(warning);
        }
        let Published { service, version, tag, commit, created, pushed, .. } = published;
        if !created {
            output::line(format!(
                "{service} {version} is published already, with this content: tag {tag} at {commit:.10}."
            ));
        } else if pushed {
            output::line(format!("Published {service} {version}: tag {tag} at {commit:.10}."));
        } else {
            output::line(format!(
                "Published {service} {version}: tag {tag} at {commit:.10}. There is no remote to push to."
            ));
        }
        if created && self.no_deliver {
            output::stderr_line(format!("To deliver it: towpath deploy {service} {version}"));
        }
        Ok(Exit::Success)
    }

    async fn bundle(&self, place: Option<String>) -> Result<Option<Bundle>, Problem> {
        let service = self.service.clone();
        let origin = self.repository.origin();
        blocking(move || place.map(|place| Bundle::read(&place, &service, &origin)).transpose()).await?
    }

    /// With no `--from`, it uploads the service's folder if that is here. Otherwise the server uses its own.
    async fn through_server(&self) -> Result<Published, Vec<Problem>> {
        let client = self.server.connect().await?;
        let here = Some(self.repository.repo.clone())
            .filter(|repo| std::path::Path::new(repo).join(service_folder(&self.service)).is_dir());
        let service = self.service.clone();
        let origin = self.repository.origin();
        let is_here = here.is_some() && self.from.is_none();
        let based_on = if is_here { blocking(move || lineage_of_clone(&origin, &service)).await?? } else { Vec::new() };
        let (config, warning) = match self.from.clone() {
            Some(url) if url.contains("://") => (Some(url), None),
            from => {
                let bundle = self.bundle(from.clone().or(here)).await?;
                let zip = bundle.as_ref().map(|bundle| bundle.to_zip(&self.service)).transpose()?;
                (
                    zip.map(|zip| base64::engine::general_purpose::STANDARD.encode(zip)),
                    from.and(bundle).and_then(|bundle| bundle.warning()),
                )
            }
        };
        let request = projects::Publish {
            project: client.project.clone(),
            service: self.service.clone(),
            version: self.version.clone(),
            images: self.image.iter().map(|image| image.as_str().to_owned()).collect(),
            set: self.set.clone(),
            no_deliver: self.no_deliver,
            config,
            based_on,
        };
        let mut published = client.call(&request).await?;
        published.warnings.extend(warning);
        Ok(Published { pushed: true, ..published })
    }
}

/// Returns the commits that an upload is based on, since a clone's files may be behind the server's. The list is empty
/// unless the folder is a clone of the config repository.
fn lineage_of_clone(origin: &Origin, service: &str) -> Result<Vec<String>, Problem> {
    let snapshot = origin.unchecked_snapshot()?;
    if source_path(&snapshot, service)?.is_some() {
        return Err(Problem::new("the service's files are under `source.path`, which an upload cannot carry")
            .hint("publish without --server; or push them, and run this outside the clone"));
    }
    let has_shipyard = View::new(&snapshot, None).yaml_file(CONFIG_FOLDER, "shipyard")?.is_some();
    Ok(if has_shipyard { snapshot.lineage() } else { Vec::new() })
}
