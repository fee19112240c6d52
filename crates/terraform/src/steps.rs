//! The steps of a run, which are the same in a Pod and in a process.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::backend::{Access, Backend};
use super::commands::{Commands, Errors, GRACE_PERIOD, lock_id};
use super::inputs::Variables;
use super::location::OwnBackend;
use super::run::StateSummary;
use super::{FoundState, Job, Log, Operation, Outputs, Report, StateSecret, StateStore, changes};
use towpath_config::packing;
use towpath_config::{Module, SourceFile};
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_core::redact::Redactor;
use towpath_crds::ABANDON_ANNOTATION;
use towpath_git::Blob;
use towpath_io::threads::blocking;

const PLAN_FILE: &str = "towpath.tfplan";
const DATA_FOLDER: &str = ".terraform";
const LOCK_FILE: &str = ".terraform.lock.hcl";
/// The outputs and the changes have to fit the run's Secret beside the log.
const MAX_OUTPUT_BYTES: usize = 300 << 10;
const MAX_CHANGE_BYTES: usize = 300 << 10;

pub struct RunContext<'a> {
    pub job: &'a Job,
    pub state_store: StateStore<'a>,
    /// Where the run stores a saved plan, or a state that it could not write.
    pub uploads: StateStore<'a>,
    pub archive: Vec<u8>,
    pub variables: Variables,
    pub environment: BTreeMap<String, String>,
    /// The run's working folder, which is created at its start and removed at its end.
    pub folder: PathBuf,
    pub providers: PathBuf,
    pub progress: Arc<Progress>,
    pub stop: CancellationToken,
}

#[derive(Default)]
pub struct Progress {
    pub log: Arc<Mutex<Log>>,
    pub is_applying: AtomicBool,
}

struct Steps<'a> {
    work: &'a RunContext<'a>,
    commands: Commands,
    /// The `-var-file` flags to pass to `plan`.
    variable_files: Vec<String>,
    /// The default backend. It is `None` if the module names a backend of its own.
    backend: Option<Backend>,
    report: Report,
}

fn text_file(path: String, text: impl AsRef<[u8]>) -> SourceFile {
    SourceFile { path, blob: Blob::new(text.as_ref()) }
}

async fn write_files(root: &Path, files: Vec<SourceFile>) -> Result<()> {
    let root = root.to_owned();
    let write = move || -> std::io::Result<()> {
        for file in &files {
            let path = root.join(&file.path);
            let mode = if file.blob.is_executable { 0o755 } else { 0o644 };
            fs::DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(&root))?;
            fs::write(&path, &file.blob.bytes)?;
            fs::set_permissions(&path, fs::Permissions::from_mode(mode))?;
        }
        Ok(())
    };
    blocking(write).await?.map_err(|error| {
        Problem::new(format!("cannot write the module's files: {error}")).hint("check that there is room")
    })
}

impl RunContext<'_> {
    pub async fn execute(&self) -> Report {
        let _ = tokio::fs::remove_dir_all(&self.folder).await;
        let report = match self.prepare().await {
            Ok(mut steps) => {
                if let Err(Errors(errors)) = steps.run().await {
                    steps.note_failure(errors);
                }
                steps.report
            }
            Err(problem) => Report::failed(&problem),
        };
        let _ = tokio::fs::remove_dir_all(&self.folder).await;
        report
    }

    /// Writes the module and its variables into the run's folder, and starts the default backend if it is needed.
    async fn prepare(&self) -> Result<Steps<'_>> {
        let archive = self.archive.clone();
        let path = self.job.inputs.path.clone();
        let module = blocking(move || Ok::<_, Problem>(Module { path, files: packing::unpack(&archive)? })).await??;
        let has_own_backend = module.has_backend();
        let module_folder = Path::new("module").join(&module.path);
        let mut files: Vec<SourceFile> =
            module.files.into_iter().map(|file| SourceFile { path: format!("module/{}", file.path), ..file }).collect();
        let mut backend = None;
        if !has_own_backend {
            backend = Some(self.start_backend().await?);
            let path = module_folder.join("towpath_backend.tf.json").display().to_string();
            files.push(text_file(path, Backend::settings().to_string()));
        }
        let mut variable_files = Vec::new();
        for (number, (name, text)) in self.variables.files.iter().enumerate() {
            variable_files.push(format!("-var-file={}", self.folder.join(format!("{number}-{name}")).display()));
            files.push(text_file(format!("{number}-{name}"), text));
        }
        write_files(&self.folder, files).await?;
        let _ = tokio::fs::create_dir_all(&self.providers).await;

        let mut redactor = Redactor::default();
        self.variables.teach(&mut redactor);
        for text in self.environment.values() {
            redactor.learn_lines(text);
        }
        let mut environment = self.process_environment();
        if let Some(backend) = &backend {
            backend.add_to(&mut environment);
            redactor.learn(backend.url());
        }
        let commands = Commands {
            program: self.job.program.clone(),
            folder: self.folder.join(module_folder),
            environment,
            redactor,
            log: self.progress.log.clone(),
            deadline: Instant::now() + self.job.timeout,
            stop: self.stop.clone(),
        };
        Ok(Steps { work: self, commands, variable_files, backend, report: Report::default() })
    }

    /// Returns the environment variables to set for Terraform.
    fn process_environment(&self) -> BTreeMap<String, String> {
        let providers = self.providers.display().to_string();
        let defaults = [
            ("TF_IN_AUTOMATION", "1"),
            ("TF_INPUT", "0"),
            ("CHECKPOINT_DISABLE", "1"),
            ("TF_PLUGIN_CACHE_DIR", &providers),
            // Otherwise the cache serves only modules that have a lock file.
            ("TF_PLUGIN_CACHE_MAY_BREAK_DEPENDENCY_LOCK_FILE", "true"),
        ];
        let mut environment: BTreeMap<String, String> =
            defaults.iter().map(|(name, value)| ((*name).to_owned(), (*value).to_owned())).collect();
        environment.extend(self.environment.clone());
        environment.extend(self.variables.named.iter().map(|(name, value)| (format!("TF_VAR_{name}"), value.clone())));
        environment.insert("TF_DATA_DIR".to_owned(), DATA_FOLDER.to_owned());
        environment
    }

    async fn start_backend(&self) -> Result<Backend> {
        let key = StateStore::key_of(&self.job.object.0, &self.job.object.1);
        let state_store = StateStore { key: &key, ..self.state_store };
        if let Some(lineage) = &self.job.lineage
            && !StateSecret(state_store).exists().await?
        {
            let finding = format!("Secret {}/{} is gone", state_store.namespace, state_store.state_secret());
            return Err(self.wrong_state(lineage, &finding));
        }
        let access = if self.job.operation == Operation::Preview { Access::Read } else { Access::ReadAndWrite };
        Backend::start(state_store, access).await
    }

    fn wrong_state(&self, lineage: &str, finding: &str) -> Problem {
        let (namespace, name) = &self.job.object;
        Problem::new(format!("its state had resources, and {finding}, so nothing runs")).hint(format!(
            "restore the state or the old backend; to abandon those resources, run `kubectl -n {namespace} annotate terraformstate {name} {ABANDON_ANNOTATION}={lineage}`"
        ))
    }
}

impl Steps<'_> {
    async fn run(&mut self) -> Result<(), Errors> {
        let job = self.work.job;
        if let Operation::ApplySaved(plan) = &job.operation {
            write_files(&self.commands.folder, packing::unpack(&self.work.state_store.get(plan).await?)?).await?;
        }
        self.commands.run(&["init", "-no-color"]).await?;
        self.report.found = self.find_ungranted_state().await?;
        if self.report.found.is_some() {
            return Ok(());
        }
        self.recover_from_earlier_run().await?;
        self.report.state = Some(self.pull_expected_state().await?);
        let has_changes = matches!(job.operation, Operation::ApplySaved(_)) || self.plan().await?;
        if job.operation == Operation::Preview {
            return Ok(());
        }
        if job.operation == Operation::Apply && self.report.hold.is_some() {
            return self.save_plan().await;
        }
        if has_changes {
            self.apply().await?;
        }
        self.read_outputs().await
    }

    /// Returns the state in the module's own backend, if the controller has to grant it before anything is planned.
    async fn find_ungranted_state(&mut self) -> Result<Option<FoundState>, Errors> {
        let job = self.work.job;
        let Some(found) = self.check_backend().await? else { return Ok(None) };
        if job.is_granted(&found) && job.granted_lineage.is_none() {
            return Ok(None);
        }
        let state = self.pull_expected_state().await?;
        if job.is_granted(&found) && !job.must_ask_about(&state) {
            return Ok(None);
        }
        Ok(Some(FoundState { lineage: state.lineage, ..found }))
    }

    /// Releases the lock that the job names, and writes a state that an earlier run could not write.
    async fn recover_from_earlier_run(&mut self) -> Result<(), Errors> {
        let job = self.work.job;
        if let Some(id) = &job.unlock {
            match &self.backend {
                Some(backend) => backend.state().unlock(id).await?,
                None => self.commands.run(&["force-unlock", "-force", "-no-color", id]).await?,
            }
        }
        if let Some(archive) = &job.unsaved_state {
            let state = self.work.state_store.get(archive).await?;
            write_files(&self.commands.folder, vec![text_file("unsaved.tfstate".to_owned(), state)]).await?;
            self.commands.run(&["state", "push", "unsaved.tfstate"]).await?;
        }
        Ok(())
    }

    async fn read_outputs(&mut self) -> Result<(), Errors> {
        let outputs = self.commands.read(&["output", "-json"]).await?;
        if outputs.to_string().len() > MAX_OUTPUT_BYTES {
            return Err(Problem::new(format!("its outputs are over the limit of {} KiB", MAX_OUTPUT_BYTES >> 10))
                .hint("output less")
                .into());
        }
        let mut outputs: Outputs = outputs.part("");
        self.work.variables.pass_on_sensitivity(&mut outputs);
        self.report.outputs = Some(outputs);
        Ok(())
    }

    fn note_failure(&mut self, mut errors: Vec<String>) {
        match &self.backend {
            Some(backend) => {
                let refusals = backend.refusals();
                self.report.lock = refusals.lock;
                errors.extend(refusals.problem.map(|problem| problem.to_string()));
            }
            None => self.report.lock = lock_id(&errors),
        }
        self.report.errors = errors;
    }

    /// Checks the backend that `init` has settled on. Returns where it keeps the state, if it is the module's own.
    /// The caller fills in the lineage.
    async fn check_backend(&self) -> Result<Option<FoundState>> {
        let file = self.commands.folder.join(DATA_FOLDER).join("terraform.tfstate");
        let settled: Value =
            serde_json::from_slice(&tokio::fs::read(file).await.unwrap_or_default()).unwrap_or_default();
        let backend = &settled["backend"];
        if self.backend.is_some() {
            let is_redirected =
                backend.entries("/config").any(|(key, value)| key.ends_with("address") && !value.is_null());
            if backend["type"] != "http" || is_redirected {
                return Err(Problem::new("its environment sets another backend, though the module names none")
                    .hint("take `-backend-config` out of `TF_CLI_ARGS`, or give the module a `backend` block"));
            }
            return Ok(None);
        }
        // Terraform also inherits the environment of this process.
        let mut environment: BTreeMap<String, String> = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .collect();
        environment.extend(self.commands.environment.clone());
        let own = OwnBackend { recorded: backend, environment: &environment };
        if own.kind().is_empty() {
            return Err(Problem::new("it seems to name a backend, but Terraform finds none").hint("remove that block"));
        }
        own.check_outlasts_run(self.work.job.in_pod)?;
        Ok(Some(FoundState { backend: own.kind().to_owned(), location: own.location(), lineage: String::new() }))
    }

    async fn pull_expected_state(&mut self) -> Result<StateSummary, Errors> {
        let state = self.pull_state().await?;
        match &self.work.job.lineage {
            Some(lineage) if *lineage != state.lineage => {
                Err(self.work.wrong_state(lineage, "the backend now has another or none").into())
            }
            _ => Ok(state),
        }
    }

    async fn pull_state(&mut self) -> Result<StateSummary, Errors> {
        let state = self.commands.read(&["state", "pull"]).await?;
        state.part::<Outputs>("/outputs").teach(&mut self.commands.redactor);
        let managed = state.items("/resources").iter().filter(|resource| resource["mode"] == "managed");
        let resources = managed.map(|resource| resource.items("/instances").len() as u64).sum();
        Ok(StateSummary {
            lineage: state.text("/lineage").to_owned(),
            resources,
            is_in_state_store: self.backend.is_some(),
        })
    }

    /// Makes a plan, and returns whether it has changes.
    async fn plan(&mut self) -> Result<bool, Errors> {
        let job = self.work.job;
        let out = format!("-out={PLAN_FILE}");
        let mut arguments = vec!["plan", "-no-color", "-compact-warnings", "-detailed-exitcode", &out];
        arguments.extend(self.variable_files.iter().map(String::as_str));
        match job.operation {
            Operation::Destroy => arguments.push("-destroy"),
            Operation::Preview => arguments.push("-lock=false"),
            _ => {}
        }
        if !self.commands.plan(&arguments).await? {
            self.commands.log_line("No changes.");
            return Ok(false);
        }
        let plan = self.commands.read(&["show", "-json", PLAN_FILE]).await?;
        changes::teach(&plan, &mut self.commands.redactor);
        let subject = format!("{}/{} {}", job.object.0, job.object.1, job.seal);
        let (mut changes, hold) = changes::read(&plan, &self.commands.redactor, &subject, job.is_restored);
        for change in &changes {
            let mut lines = vec![change.to_string()];
            lines.extend_from_slice(&change.details);
            self.commands.log_line(&lines.join("\n    "));
        }
        if json!(changes).to_string().len() > MAX_CHANGE_BYTES {
            for change in &mut changes {
                change.details.clear();
            }
            // The changes that destroy something come first, so that they survive the cut.
            changes.sort_by_key(|change| !change.destroys());
            changes.truncate(1000);
        }
        self.report.changes = changes;
        self.report.hold = if job.operation == Operation::Destroy { None } else { hold };
        Ok(true)
    }

    /// Stores the plan with the lock file, since a plan is valid only for the provider versions that made it.
    async fn save_plan(&mut self) -> Result<(), Errors> {
        let mut files = Vec::new();
        for name in [PLAN_FILE, LOCK_FILE] {
            if let Ok(bytes) = tokio::fs::read(self.commands.folder.join(name)).await {
                files.push(text_file(name.to_owned(), bytes));
            }
        }
        self.report.saved_plan = Some(self.work.uploads.put(&blocking(move || packing::pack(&files)).await??).await?);
        self.commands.log_line("This plan is held, so it is saved, and waits to be confirmed.");
        Ok(())
    }

    async fn apply(&mut self) -> Result<(), Errors> {
        if matches!(self.work.job.operation, Operation::ApplySaved(_)) {
            changes::teach(&self.commands.read(&["show", "-json", PLAN_FILE]).await?, &mut self.commands.redactor);
        }
        self.report.has_applied = true;
        self.work.progress.is_applying.store(true, Ordering::Relaxed);
        let applied = self.commands.run(&["apply", "-no-color", "-compact-warnings", PLAN_FILE]).await;
        // What follows only reads or saves what has happened, so neither a signal nor the timeout cuts it short.
        self.commands.stop = CancellationToken::new();
        self.commands.deadline = self.commands.deadline.max(Instant::now() + GRACE_PERIOD);
        if let Ok(state) = tokio::fs::read(self.commands.folder.join("errored.tfstate")).await
            && self.commands.run(&["state", "push", "errored.tfstate"]).await.is_err()
        {
            self.report.unsaved_state = Some(self.work.uploads.put(&state).await?);
        }
        let state = self.pull_state().await;
        if let Ok(state) = &state {
            self.report.state = Some(state.clone());
        }
        applied.and(state).map(drop)
    }
}
