//! The `images` command, which lists the container images that the stages need.

use clap::Args;
use serde_json::json;

use super::args::{Global, Repository, ScopeFlags};
use super::output::{PLAIN, paint};
use super::runner::RUNNER_IMAGE;
use super::{Outcome, environment, output};
use towpath_engine as engine;
use towpath_engine::offline;
use towpath_io::threads::blocking;
use towpath_render::Renderer;

/// List every image that the stages need, one on each line, as imagelist.txt has them
#[derive(Args)]
#[command(after_help = "Example:\n  towpath images --stage production > imagelist.txt")]
pub struct Images {
    #[command(flatten)]
    repository: Repository,
    #[command(flatten)]
    filter: ScopeFlags,
    /// The image that runs Terraform, script targets and steps that name none, and that has towpath-start
    #[arg(long, env = "TOWPATH_RUNNER_IMAGE", default_value = RUNNER_IMAGE, value_name = "IMAGE")]
    runner_image: String,
}

impl Images {
    pub async fn run(self, global: &Global) -> Outcome {
        let project = self.repository.load(&self.filter).await?;
        engine::check_scope(&project, &[], &self.filter.scope())?;
        let renders = offline::render(
            &Renderer::new(&environment::cache_folder(), &self.runner_image),
            &project,
            &self.filter.scope(),
        )
        .await;
        let exit = super::render::report_failures(&renders);
        let images = blocking(move || engine::images::needed(&project, &renders, &self.runner_image)).await??;
        if global.is_json() {
            output::json(&json!({"images": images}));
        } else {
            for image in &images {
                output::line(paint(PLAIN, image));
            }
        }
        Ok(exit)
    }
}
