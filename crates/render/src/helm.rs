//! Runs `helm template` on a copy of the chart.

use std::time::Duration;

use chrono::Utc;

use super::environment::Tenancy;
use super::inspect::ChartFeatures;
use super::scratch::Scratch;
use super::{
    Declared, Environment, MAX_RENDER_MEMORY, RENDER_DEADLINE, Rendered, Renderer, clock, declared, generated,
    off_runtime,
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

const PACKED: &str = "chart.tgz";

struct Run<'a> {
    chart: &'a Chart,
    namespace: &'a str,
    environment: &'a Environment,
    values: &'a str,
    scratch: &'a Scratch,
    tenant: Option<&'a Tenant>,
}

impl Renderer {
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
        let (inspected, text) = (files.clone(), values.clone());
        let traits = blocking(move || ChartFeatures::of(&inspected, &text))
            .await?
            .map_err(|problem| in_repository(chart, problem))?;

        rendered.looks_up |= traits.looks_up;
        rendered.looked_up_kinds.extend(traits.looked_up_kinds.iter().cloned());
        rendered.asked_groups.extend(traits.api_questions.named_groups().cloned());
        let values =
            if traits.reads_keptn_values { towpath_core::yaml::to_string(&chart.values_with_keptns()) } else { values };

        // Without a cluster Helm adds the given APIs to a list of its own, so only a connection makes them exact.
        let needs_connection = traits.looks_up || !traits.api_questions.is_empty();
        // A connection would let `lookup` read beyond a preview's fence, and fail for a tenant with no namespace yet.
        let may_connect =
            inputs.fence.is_none() && environment.tenancy != Some(Tenancy::Awaited) && !environment.finds_nothing;
        let access = match &environment.cluster {
            Some((_, access)) if needs_connection && may_connect => Some(access),
            _ => None,
        };
        if let Some(Access::Kubeconfig(text)) = access {
            files.push(SourceFile::new("kubeconfig", text.as_bytes()));
        }
        let _permit = self.programs.acquire().await;
        let scratch = Scratch::with(files.clone()).await?;
        let run = Run {
            chart,
            namespace: &inputs.namespace,
            environment,
            values: &values,
            tenant: self.tenant.as_deref(),
            scratch: &scratch,
        };
        let objects = run.objects(access, files, &traits, rendered).await;
        scratch.remove().await;
        objects
    }

    pub(super) async fn traits(&self, chart: &Chart) -> Result<ChartFeatures> {
        let files = self.chart_files(chart, &mut Vec::new()).await?;
        let values = towpath_core::yaml::to_string(&chart.values);
        blocking(move || ChartFeatures::of(&files, &values)).await?.map_err(|problem| in_repository(chart, problem))
    }

    /// Whether the chart calls `lookup`. Also true if that cannot be told.
    pub async fn looks_up(&self, chart: &Chart) -> bool {
        self.traits(chart).await.map_or(true, |traits| traits.looks_up)
    }

    async fn chart_files(&self, chart: &Chart, warnings: &mut Vec<Problem>) -> Result<Vec<SourceFile>> {
        if let Some(remote) = &chart.remote {
            return Ok(vec![SourceFile { path: PACKED.to_owned(), blob: self.packed_chart(remote).await? }]);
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

impl Run<'_> {
    async fn objects(
        &self,
        mut access: Option<&Access>,
        files: Vec<SourceFile>,
        traits: &ChartFeatures,
        rendered: &mut Rendered,
    ) -> Result<Vec<Declared>, Vec<Problem>> {
        let mut output = self.template(access).await;
        // Connected, Helm refuses a kind that the cluster lacks, even one that this chart defines.
        if access.is_some() && output.as_ref().is_err_and(|problem| problem.message.contains("no matches for kind")) {
            (access, rendered.is_provisional) = (None, traits.looks_up);
            output = self.template(None).await;
        }
        let mut objects = self.parse(output).await?;
        if !traits.differs_in_each_render() {
            return Ok(objects);
        }
        if traits.may_read_clock_through_tpl {
            // Such a call cannot be replaced, so the clock itself has to reach its next second.
            let elapsed = Duration::from_nanos(Utc::now().timestamp_subsec_nanos().into());
            tokio::time::sleep(Duration::from_secs(1).saturating_sub(elapsed)).await;
        }
        let mut later = None;
        if traits.reads_clock {
            later = self.render_at_another_time(access, files, traits).await.ok();
        }
        // A chart may fail at another time, as for an expired licence, or render other objects then.
        let probes = match later {
            Some(probes) if probes.first.len() == objects.len() => probes,
            _ => self.probe(access, traits).await?,
        };
        rendered.warnings.extend(generated::mark(&mut objects, &probes));
        Ok(objects)
    }

    async fn render_at_another_time(
        &self,
        access: Option<&Access>,
        files: Vec<SourceFile>,
        traits: &ChartFeatures,
    ) -> Result<generated::Probes, Vec<Problem>> {
        let files = blocking(move || clock::at_another_time(files, Utc::now())).await??;
        let scratch = Scratch::with(files).await?;
        let probes = Run { scratch: &scratch, ..*self }.probe(access, traits).await;
        scratch.remove().await;
        probes
    }

    /// Renders the chart again, and once more if that is needed to tell what is random from what follows the clock.
    async fn probe(&self, access: Option<&Access>, traits: &ChartFeatures) -> Result<generated::Probes, Vec<Problem>> {
        let first = self.parse(self.template(access).await).await?;
        let causes = if !traits.generates {
            generated::Causes::Clock
        } else if traits.reads_clock || traits.may_read_clock_through_tpl {
            generated::Causes::Both { at_the_same_time: self.parse(self.template(access).await).await? }
        } else {
            generated::Causes::Chance
        };
        Ok(generated::Probes { first, causes })
    }

    async fn template(&self, access: Option<&Access>) -> Result<Vec<u8>> {
        let chart = self.scratch.path().join(if self.chart.remote.is_some() { PACKED } else { "chart" });
        let mut flags = vec![format!("--namespace={}", self.namespace), "--include-crds".into(), "--values=-".into()];
        flags.extend(self.environment.is_upgrade.then(|| "--is-upgrade".to_owned()));
        flags.extend(
            (self.environment.is_untrusted || self.tenant.is_some()).then(|| "--skip-schema-validation".to_owned()),
        );
        flags.extend(
            self.tenant
                .filter(|_| self.environment.tenancy.is_some())
                .map(|tenant| format!("--kube-as-user={}", tenant.user())),
        );
        if let Some((discovery, _)) = &self.environment.cluster {
            flags.push(format!("--kube-version={}", discovery.version));
            flags.extend(discovery.api_versions().iter().map(|api| format!("--api-versions={api}")));
        }
        match access {
            Some(Access::Home(options)) => {
                flags.extend(options.kubeconfig.iter().map(|path| format!("--kubeconfig={}", path.display())));
                flags.extend(options.context.iter().map(|context| format!("--kube-context={context}")));
            }
            Some(Access::Kubeconfig(_)) => {
                flags.push(format!("--kubeconfig={}/kubeconfig", self.scratch.path().display()))
            }
            None => {}
        }
        let connected = ["--dry-run=server", "--take-ownership", "--disable-openapi-validation"];
        flags.extend(connected.iter().filter(|_| access.is_some()).map(|flag| flag.to_string()));
        let helm = Program::new("helm", RENDER_DEADLINE)
            .with_memory(MAX_RENDER_MEMORY)
            .args(["template"])
            .args(flags)
            .args(["--", &self.chart.release])
            .args([chart]);
        helm.env("KUBECACHEDIR", self.scratch.path().join("discovery")).input(self.values).run().await
    }

    async fn parse(&self, output: Result<Vec<u8>>) -> Result<Vec<Declared>, Vec<Problem>> {
        let output = output.map_err(|problem| self.explain(problem))?;
        let (origin, is_local) = (self.chart.origin.clone(), self.chart.remote.is_none());
        off_runtime(move || {
            let text = String::from_utf8_lossy(&output);
            let sources = text
                .lines()
                .zip(1..)
                .filter_map(|(line, number)| Some((number, line.strip_prefix("# Source: ")?.split_once('/')?.1)));
            let sources: Vec<(u32, &str)> = sources.filter(|_| is_local).collect();
            declared::from_output(&output, |line| {
                match sources[..sources.partition_point(|(start, _)| *start <= line)].last() {
                    Some((_, template)) => format!("{origin}/{template}"),
                    None => origin.clone(),
                }
            })
        })
        .await
    }

    /// Any value may be a secret, and with no output there is no telling which.
    fn explain(&self, problem: Problem) -> Problem {
        let message = self.scratch.tidy(&problem.message);
        let mut redactor = Redactor::default();
        let is_the_charts_own_word = |text: &str| {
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
                if !is_the_charts_own_word(text) {
                    redactor.learn(text)
                }
            });
        }
        let hint = problem.hint.unwrap_or_else(|| "mend the chart, or the values that it is given".to_owned());
        let problem = Problem::new(format!("helm: {}", redactor.message(&message))).hint(hint);
        problem.at(self.culprit(&message).unwrap_or_else(|| Location::file(&self.chart.origin)))
    }

    /// The first of the chart's files that the message names, as `NAME/templates/a.yaml:12`.
    fn culprit(&self, message: &str) -> Option<Location> {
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

fn in_repository(chart: &Chart, mut problem: Problem) -> Problem {
    if let Some(location) = &mut problem.location {
        location.file = format!("{}/{}", chart.origin, location.file.strip_prefix("chart/").unwrap_or(&location.file));
    }
    problem.in_file(&chart.origin)
}
