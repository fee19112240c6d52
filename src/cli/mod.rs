//! The command line, which is the only part of Towpath that prints.
//!
//! This file parses the arguments and dispatches them. Each command has a file of its own, `args.rs` holds the flags
//! that commands share, and `output.rs` does the printing.

mod approve;
mod args;
mod backup;
mod claim;
mod compare;
mod confirm;
mod deploy;
mod doctor;
mod environment;
#[cfg(test)]
mod examples;
mod forge;
mod forget;
mod history;
mod images;
mod import;
mod init;
mod logging;
mod login;
mod logs;
mod output;
mod plan;
mod publish;
mod render;
mod retry;
mod runner;
mod runs;
mod secret_file;
mod serve;
mod stage;
mod status;
mod suspend;
mod sync;
mod table;
mod target;
mod token;
mod unlock;
mod validate;
mod workflow;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use futures::FutureExt;
use serde_json::json;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

use self::args::Global;
use towpath_core::problem::{Problem, Result};

/// What to do when the process cannot get threads or file descriptors.
const LIMITS_HINT: &str = "raise the limits on open files and processes, which `ulimit -a` shows";

/// Keeps Kubernetes clusters equal to a .keptn folder in Git.
#[derive(Parser)]
#[command(name = "towpath", version, max_term_width = 110)]
#[command(after_help = "Start with:\n  towpath init\n  towpath plan\n  towpath sync --wait")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

#[derive(Subcommand)]
enum Command {
    Init(init::Init),
    Validate(validate::Validate),
    Render(render::Render),
    Compare(compare::Compare),
    #[command(subcommand)]
    Import(import::Import),
    Plan(plan::Plan),
    Sync(sync::Sync),
    Serve(Box<serve::Serve>),
    Status(status::Status),
    Confirm(confirm::Confirm),
    Suspend(suspend::Suspend),
    Resume(suspend::Resume),
    Forget(forget::Forget),
    Publish(publish::Publish),
    Deploy(deploy::Deploy),
    /// Let a version that waits for an approval go on
    #[command(after_help = "Example:\n  towpath approve carts 1.4.2 --stage production --reason CHG-1042")]
    Approve(approve::Decision),
    /// Fail the sequence of a version that waits for an approval
    #[command(after_help = "Example:\n  towpath reject carts 1.4.2 --stage production --reason 'not before Monday'")]
    Reject(approve::Decision),
    Rollback(deploy::Rollback),
    #[command(subcommand)]
    Sequence(approve::Sequence),
    History(history::History),
    #[command(subcommand)]
    Stage(stage::Stage),
    #[command(subcommand)]
    Project(stage::Project),
    Login(login::Login),
    Whoami(login::Whoami),
    #[command(subcommand)]
    Token(token::Token),
    Claim(claim::Claim),
    #[command(subcommand)]
    Workflow(workflow::Workflow),
    Logs(logs::Logs),
    Target(target::RunTargets),
    Images(images::Images),
    Unlock(unlock::Unlock),
    Backup(backup::Backup),
    Restore(backup::Restore),
    /// What a runner Pod or process runs
    #[command(hide = true, after_help = "Example:\n  towpath terraform-run run.database-3f9a1c07be52d4x.1")]
    TerraformRun {
        /// The Secret that holds the run
        name: String,
        /// That Secret's namespace
        #[arg(default_value = towpath_terraform::STATE_STORE_NAMESPACE)]
        vault: String,
    },
    Doctor(doctor::Doctor),
    /// Print Towpath's CustomResourceDefinitions
    #[command(after_help = "Example:\n  towpath crds | kubectl apply --server-side -f -")]
    Crds,
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(towpath completions bash)")]
    Completions {
        /// The shell to print it for
        shell: clap_complete::Shell,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Exit {
    Success,
    Failure,
    /// `plan --exit-code` found changes.
    Changes,
    /// The exit code of a program that the command ran.
    Of(u8),
}

impl Exit {
    /// This and `KILLED` are the codes with which a shell reports SIGINT and SIGKILL.
    const INTERRUPTED: Self = Self::Of(130);
    const KILLED: Self = Self::Of(137);

    fn code(self) -> u8 {
        match self {
            Self::Success => 0,
            Self::Failure => 1,
            Self::Changes => 3,
            Self::Of(code) => code,
        }
    }

    /// Converts a child's status as a shell does, so a signal becomes 128 plus its number.
    fn of_child(status: std::process::ExitStatus) -> Self {
        let code = status.code().or(std::os::unix::process::ExitStatusExt::signal(&status).map(|signal| 128 + signal));
        Self::Of(code.and_then(|code| code.try_into().ok()).unwrap_or(1))
    }

    fn failure_if(has_failed: bool) -> Self {
        if has_failed { Self::Failure } else { Self::Success }
    }
}

/// The result of a command. [`run`] prints the problems of a command that fails.
type Outcome = Result<Exit, Vec<Problem>>;

/// Runs the `towpath` command with the process's arguments. Call it from `main`, before any thread is started.
pub fn run() -> ExitCode {
    let Cli { command, global } = Cli::parse();
    if global.is_markdown() && !matches!(command, Command::Plan(_)) {
        Cli::command().error(clap::error::ErrorKind::InvalidValue, "only `plan` prints Markdown").exit();
    }
    if !matches!(command, Command::Serve(_)) {
        logging::for_a_command();
    }
    towpath_git::start_library();
    let outcome = match tokio::runtime::Runtime::new() {
        Ok(runtime) => {
            let outcome = runtime.block_on(command.run(&global));
            // A fetch that hangs on its own thread must not keep the process from ending.
            runtime.shutdown_timeout(std::time::Duration::from_millis(500));
            outcome
        }
        Err(error) => Err(Problem::new(format!("cannot start: {error}")).hint(LIMITS_HINT).into()),
    };
    let exit = outcome.unwrap_or_else(|problems| {
        for problem in &problems {
            output::problem(problem);
        }
        Exit::Failure
    });
    if output::has_failed() {
        return ExitCode::from(Exit::Failure.code());
    }
    ExitCode::from(exit.code())
}

impl Command {
    async fn run(self, global: &Global) -> Outcome {
        let stop = cancel_on_signal()?;
        let work = match self {
            // These end by themselves: at once, or when they have released what they hold.
            Self::Claim(command) => return command.run(global, stop).await,
            Self::Target(command) => return command.run(global).await,
            Self::Workflow(command) => return command.run(global, stop).await,
            Self::TerraformRun { name, vault } => {
                towpath_terraform::runner::run(
                    &global.home_options(),
                    &vault,
                    &name,
                    &environment::cache_folder(),
                    stop,
                )
                .await?;
                return Ok(Exit::Success);
            }
            Self::Sync(command) => return command.run(global, stop).await,
            Self::Serve(command) => return command.run(global, stop).await,
            Self::Restore(command) => return command.run(global, stop).await,
            Self::Init(command) => return command.run(global),
            Self::Crds => return Ok(print_definitions(global)),
            Self::Completions { shell } => return Ok(print_completions(shell)),
            Self::Validate(command) => command.run(global).boxed_local(),
            Self::Render(command) => command.run(global).boxed_local(),
            Self::Compare(command) => command.run(global).boxed_local(),
            Self::Import(command) => command.run(global).boxed_local(),
            Self::Plan(command) => command.run(global).boxed_local(),
            Self::Status(command) => command.run(global).boxed_local(),
            Self::Confirm(command) => command.run(global).boxed_local(),
            Self::Suspend(command) => command.run(global).boxed_local(),
            Self::Resume(command) => command.run(global).boxed_local(),
            Self::Forget(command) => command.run(global).boxed_local(),
            Self::Publish(command) => command.run(global).boxed_local(),
            Self::Deploy(command) => command.run(global).boxed_local(),
            Self::Approve(command) => command.run(true, global).boxed_local(),
            Self::Reject(command) => command.run(false, global).boxed_local(),
            Self::Rollback(command) => command.run(global).boxed_local(),
            Self::Sequence(command) => command.run(global).boxed_local(),
            Self::History(command) => command.run(global).boxed_local(),
            Self::Stage(command) => command.run(global).boxed_local(),
            Self::Project(command) => command.run(global).boxed_local(),
            Self::Images(command) => command.run(global).boxed_local(),
            Self::Login(command) => command.run(global).boxed_local(),
            Self::Whoami(command) => command.run(global).boxed_local(),
            Self::Token(command) => command.run(global).boxed_local(),
            Self::Logs(command) => command.run(global).boxed_local(),
            Self::Unlock(command) => command.run(global).boxed_local(),
            Self::Backup(command) => command.run(global).boxed_local(),
            Self::Doctor(command) => command.run(global).boxed_local(),
        };
        // Dropping the work ends the programs that it started, and removes their files.
        stop.run_until_cancelled(work).await.unwrap_or(Ok(Exit::Failure))
    }
}

fn print_definitions(global: &Global) -> Exit {
    let definitions = towpath_crds::definitions();
    if global.is_json() {
        output::json(&json!({"apiVersion": "v1", "kind": "List", "items": definitions}));
    } else {
        for definition in &definitions {
            output::raw(&format!("---\n{}", towpath_core::yaml::to_string(definition)));
        }
    }
    Exit::Success
}

fn print_completions(shell: clap_complete::Shell) -> Exit {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "towpath", &mut script);
    output::raw(&String::from_utf8_lossy(&script));
    Exit::Success
}

fn listen(kind: SignalKind) -> Result<Signal> {
    signal(kind).map_err(|error| Problem::new(format!("cannot listen for signals: {error}")).hint(LIMITS_HINT))
}

/// Returns a token that Ctrl-C or SIGTERM cancels.
fn cancel_on_signal() -> Result<CancellationToken> {
    let mut interrupt = listen(SignalKind::interrupt())?;
    let mut terminate = listen(SignalKind::terminate())?;
    let token = CancellationToken::new();
    let cancel_on_drop = token.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
        drop(cancel_on_drop);
    });
    Ok(token)
}
