//! Runs `helm template` on a copy of the chart.

use std::time::Duration;

use chrono::Utc;

use super::environment::Tenancy;
use super::inspect::ChartFeatures;
use super::scratch::ScratchDir;
use super::{
    Declared, Environment, MAX_RENDER_MEMORY_BYTES, RENDER_TIMEOUT, Rendered, Renderer, clock, declared, generated,
    on_blocking_thread,
};
use towpath_config::{Chart, Inputs, SourceFile};
use towpath_core::object::each_string;
use towpath_core::problem::{Location, Problem, Result};
use towpath_core::redact::Redactor;
use towpath_core::yaml::File;
use towpath_io::process::Program;
use towpath_io::threads::blocking;
use towpath_kube::Access;
use towpath_kube::tenant::Tenant;

const CHART_ARCHIVE: &str = "chart.tgz";

/// Everything that one call of `helm template` needs.
struct HelmRun<'a> {
    chart: &'a Chart,
    namespace: &'a str,
    environment: &'a Environment,
    values: &'a str,
    scratch: &'a ScratchDir,
    tenant: Option<&'a Tenant>,
}

impl Renderer {
    /// Returns the chart's objects, and records in `rendered` what the chart reads from the cluster.
    pub(super) async fn helm(
        &self,
        chart: &Chart,
        inputs: &Inputs,
        environment: &Environment,
        rendered: &mut Rendered,
    ) -> Result<Vec<Declared>, Vec<Problem>> {
        self.helm_version().await?;
        let mut files = self.chart_files(chart, &mut rendered.warnings).await?;
        let values = towpath_core::yaml::to_string(&chart.values);
        let inspected_files = files.clone();
        let inspected_values = values.clone();
        let features = blocking(move || ChartFeatures::of(&inspected_files, &inspected_values))
            .await?
            .map_err(|problem| in_repository(chart, problem))?;

        rendered.looks_up |= features.looks_up;
        rendered.looked_up_kinds.extend(features.looked_up_kinds.iter().cloned());
        rendered.asked_groups.extend(features.api_checks.named_groups().cloned());
        let values = if features.reads_keptn_values {
            towpath_core::yaml::to_string(&chart.values_with_keptns())
        } else {
            values
        };

        // Without a cluster Helm adds the given APIs to a list of its own, so only a connection makes them exact.
        let needs_connection = features.looks_up || !features.api_checks.is_empty();
        // A connection would let `lookup` read outside a preview's namespace, and fail for a tenant with no namespace yet.
        let may_connect = inputs.fence.is_none()
            && environment.tenancy != Some(Tenancy::NamespaceMissing)
            && !environment.is_lookup_disabled;
        let access = match &environment.cluster {
            Some((_, access)) if needs_connection && may_connect => Some(access),
            _ => None,
        };
        if let Some(Access::Kubeconfig(text)) = access {
            files.push(SourceFile::new("kubeconfig", text.as_bytes()));
        }
        let _permit = self.programs.acquire().await;
        let scratch = ScratchDir::with(files.clone()).await?;
        let run = HelmRun {
            chart,
            namespace: &inputs.namespace,
            environment,
            values: &values,
            tenant: self.tenant.as_deref(),
            scratch: &scratch,
        };
        let objects = run.objects(access, files, &features, rendered).await;
        scratch.remove().await;
        objects
    }

    pub(super) async fn chart_features(&self, chart: &Chart) -> Result<ChartFeatures> {
        let files = self.chart_files(chart, &mut Vec::new()).await?;
        let values = towpath_core::yaml::to_string(&chart.values);
        blocking(move || ChartFeatures::of(&files, &values)).await?.map_err(|problem| in_repository(chart, problem))
    }

    /// Returns whether the chart calls `lookup`. A chart that cannot be inspected is assumed to call it.
    pub async fn looks_up(&self, chart: &Chart) -> bool {
        self.chart_features(chart).await.map_or(true, |features| features.looks_up)
    }

    /// Returns the files that Helm needs on disk, and downloads the remote chart or dependencies among them.
    async fn chart_files(&self, chart: &Chart, warnings: &mut Vec<Problem>) -> Result<Vec<SourceFile>> {
        if let Some(remote) = &chart.remote {
            return Ok(vec![SourceFile { path: CHART_ARCHIVE.to_owned(), blob: self.packed_chart(remote).await? }]);
        }
        let inside = |file: &SourceFile| SourceFile { path: format!("chart/{}", file.path), blob: file.blob.clone() };
        let mut files: Vec<SourceFile> = chart.files.iter().map(inside).collect();
        for (index, (folder, dependency)) in chart.dependencies.iter().enumerate() {
            if !dependency.is_exact() {
                let problem = Problem::warning(format!("Git does not say which version of {} runs", dependency.name));
                warnings
                    .push(problem.at(dependency.named_at.clone()).hint("commit Chart.lock, or name an exact version"));
            }
            files.push(SourceFile {
                path: format!("chart/{folder}/remote-{index}.tgz"),
                blob: self.packed_chart(dependency).await?,
            });
        }
        Ok(files)
    }
}

impl HelmRun<'_> {
    /// Renders the chart. If it may generate values, renders it again to find and mark them.
    async fn objects(
        &self,
        mut access: Option<&Access>,
        files: Vec<SourceFile>,
        features: &ChartFeatures,
        rendered: &mut Rendered,
    ) -> Result<Vec<Declared>, Vec<Problem>> {
        let mut output = self.template(access).await;
        // Connected, Helm refuses a kind that the cluster lacks, even one that this chart defines.
        if access.is_some() && output.as_ref().is_err_and(|problem| problem.message.contains("no matches for kind")) {
            access = None;
            rendered.is_provisional = features.looks_up;
            output = self.template(None).await;
        }
        let mut objects = self.parse(output).await?;
        if !features.differs_in_each_render() {
            return Ok(objects);
        }
        if features.may_read_clock_through_tpl {
            // Such a call cannot be replaced, so the clock itself has to reach its next second.
            let elapsed = Duration::from_nanos(Utc::now().timestamp_subsec_nanos().into());
            tokio::time::sleep(Duration::from_secs(1).saturating_sub(elapsed)).await;
        }
        let mut later = None;
        if features.reads_clock {
            later = self.render_at_another_time(access, files, features).await.ok();
        }
        // A chart may fail at another time, as for an expired licence, or render other objects then.
        let probes = match later {
            Some(probes) if probes.first.len() == objects.len() => probes,
            _ => self.probe(access, features).await?,
        };
        rendered.warnings.extend(generated::mark(&mut objects, &probes));
        Ok(objects)
    }

    async fn render_at_another_time(
        &self,
        access: Option<&Access>,
        files: Vec<SourceFile>,
        features: &ChartFeatures,
    ) -> Result<generated::Probes, Vec<Problem>> {
        let files = blocking(move || clock::at_another_time(files, Utc::now())).await??;
        let scratch = ScratchDir::with(files).await?;
        let probes = HelmRun { scratch: &scratch, ..*self }.probe(access, features).await;
        scratch.remove().await;
        probes
    }

    /// Renders the chart again, and once more if that is needed to tell what is random from what follows the clock.
    async fn probe(
        &self,
        access: Option<&Access>,
        features: &ChartFeatures,
    ) -> Result<generated::Probes, Vec<Problem>> {
        let first = self.parse(self.template(access).await).await?;
        let causes = if !features.generates {
            generated::Causes::Clock
        } else if features.reads_clock || features.may_read_clock_through_tpl {
            generated::Causes::Both { at_the_same_time: self.parse(self.template(access).await).await? }
        } else {
            generated::Causes::Randomness
        };
        Ok(generated::Probes { first, causes })
    }

    fn template_flags(&self, access: Option<&Access>) -> Vec<String> {
        let mut flags = vec![format!("--namespace={}", self.namespace), "--include-crds".into(), "--values=-".into()];
        if self.environment.is_upgrade {
            flags.push("--is-upgrade".to_owned());
        }
        if self.environment.is_untrusted || self.tenant.is_some() {
            flags.push("--skip-schema-validation".to_owned());
        }
        if self.environment.tenancy.is_some()
            && let Some(tenant) = self.tenant
        {
            flags.push(format!("--kube-as-user={}", tenant.user()));
        }
        if let Some((discovery, _)) = &self.environment.cluster {
            flags.push(format!("--kube-version={}", discovery.version));
            flags.extend(discovery.api_versions().iter().map(|api| format!("--api-versions={api}")));
        }
        match access {
            Some(Access::Home(options)) => {
                if let Some(path) = &options.kubeconfig {
                    flags.push(format!("--kubeconfig={}", path.display()));
                }
                if let Some(context) = &options.context {
                    flags.push(format!("--kube-context={context}"));
                }
            }
            Some(Access::Kubeconfig(_)) => {
                flags.push(format!("--kubeconfig={}/kubeconfig", self.scratch.path().display()))
            }
            None => {}
        }
        if access.is_some() {
            flags.extend(["--dry-run=server", "--take-ownership", "--disable-openapi-validation"].map(str::to_owned));
        }
        flags
    }

    /// Runs `helm template`, connected to the cluster if `access` is given.
    async fn template(&self, access: Option<&Access>) -> Result<Vec<u8>> {
        let chart = self.scratch.path().join(if self.chart.remote.is_some() { CHART_ARCHIVE } else { "chart" });
        let flags = self.template_flags(access);
        let helm = Program::new("helm", RENDER_TIMEOUT)
            .with_memory(MAX_RENDER_MEMORY_BYTES)
            .args(["template"])
            .args(flags)
            .args(["--", &self.chart.release])
            .args([chart]);
        helm.env("KUBECACHEDIR", self.scratch.path().join("discovery")).input(self.values).run().await
    }

    async fn parse(&self, output: Result<Vec<u8>>) -> Result<Vec<Declared>, Vec<Problem>> {
        let output = output.map_err(|problem| self.explain(problem))?;
        let origin = self.chart.origin.clone();
        let is_local = self.chart.remote.is_none();
        on_blocking_thread(move || {
            let text = String::from_utf8_lossy(&output);
            // A remote chart's templates are not in the repository, so a message cannot point to them.
            let sources = if is_local { source_comments(&text) } else { Vec::new() };
            declared::from_output(&output, |line| {
                match sources[..sources.partition_point(|(start, _)| *start <= line)].last() {
                    Some((_, template)) => format!("{origin}/{template}"),
                    None => origin.clone(),
                }
            })
        })
        .await
    }

    /// Turns Helm's error into a problem with a location, and masks the chart's values in it.
    /// Any value may be a secret, and without output there is no way to tell which ones are.
    fn explain(&self, problem: Problem) -> Problem {
        let message = self.scratch.tidy(&problem.message);
        let mut redactor = Redactor::default();
        let is_part_of_chart = |text: &str| {
            message.contains(&format!("{text}/templates/"))
                || self.chart.files.iter().any(|file| {
                    file.path.contains(text) || (file.path.contains("templates/") && file.blob.contains(text))
                })
        };
        let defaults = self.chart.files.iter().filter(|file| file.path.ends_with("values.yaml"));
        let defaults: Vec<_> =
            defaults.filter_map(|file| Some(file.text().ok()?.document().ok()??.to_json())).collect();
        for values in defaults.iter().chain([&self.chart.values]) {
            each_string(values, &mut |text| {
                if !is_part_of_chart(text) {
                    redactor.learn(text)
                }
            });
        }
        let hint = problem.hint.unwrap_or_else(|| "mend the chart, or the values that it is given".to_owned());
        let problem = Problem::new(format!("helm: {}", redactor.message(&message))).hint(hint);
        problem.at(self.mentioned_location(&message).unwrap_or_else(|| Location::file(&self.chart.origin)))
    }

    /// Finds the first of the chart's files that the message names, in the form `NAME/templates/a.yaml:12`.
    fn mentioned_location(&self, message: &str) -> Option<Location> {
        let mentions = self.chart.files.iter().filter_map(|file| Some((message.find(&file.path)?, file)));
        let (at, source) = mentions.min_by_key(|(at, _)| *at)?;
        let path = format!("{}/{}", self.chart.origin, source.path);
        let rest = message[at + source.path.len()..].strip_prefix(':').unwrap_or("");
        match rest.split(|c: char| !c.is_ascii_digit()).next().and_then(|digits| digits.parse().ok()) {
            Some(line) => Some(File::new(&path, &source.blob.bytes).ok()?.line(line)),
            None => Some(Location::file(path)),
        }
    }
}

/// Returns the line number and the template's path for each `# Source: CHART/PATH` comment in Helm's output.
fn source_comments(output: &str) -> Vec<(u32, &str)> {
    let mut sources = Vec::new();
    for (line, number) in output.lines().zip(1..) {
        if let Some(source) = line.strip_prefix("# Source: ")
            && let Some((_chart, template)) = source.split_once('/')
        {
            sources.push((number, template));
        }
    }
    sources
}

/// Rewrites a problem's path from the temporary copy of the chart to the chart's folder in the repository.
fn in_repository(chart: &Chart, mut problem: Problem) -> Problem {
    if let Some(location) = &mut problem.location {
        location.file = format!("{}/{}", chart.origin, location.file.strip_prefix("chart/").unwrap_or(&location.file));
    }
    problem.in_file(&chart.origin)
}
