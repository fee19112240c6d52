//! The `history` command, which lists a server's runs and events.

use clap::Args;

use super::args::{Global, Paging, Server};
use super::output::{self, BOLD, DIM, PLAIN, paint};
use super::table::{self, Row, print_page};
use super::{Exit, Outcome, runs};
use towpath_core::wording::clipped;
use towpath_delivery::history::{Event, Run, Task, TaskState, format_time};
use towpath_server::api::records::{GetRun, ListEvents, ListRuns};

/// Show what ran where, when, by whom and why, newest first; or one run, with its tasks
#[derive(Args)]
#[command(after_help = "Examples:\n  towpath history --service carts --stage production\n  towpath history 3f9a1c07be")]
pub struct History {
    /// The run to show in full
    #[arg(value_name = "RUN", conflicts_with_all = ["stage", "service", "version", "open", "events", "before"])]
    id: Option<String>,
    /// Only this stage, which may have been removed
    #[arg(long, value_name = "NAME")]
    stage: Option<String>,
    /// Only this service
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    /// Only this version
    #[arg(long, value_name = "VERSION")]
    version: Option<String>,
    /// Only runs that have not ended
    #[arg(long)]
    open: bool,
    /// List the project's events in place of runs, moved and deleted tags among them
    #[arg(long, conflicts_with_all = ["stage", "service", "version", "open"])]
    events: bool,
    #[command(flatten)]
    paging: Paging,
    #[command(flatten)]
    server: Server,
}

impl History {
    pub async fn run(self, global: &Global) -> Outcome {
        let client = self.server.connect().await?;
        let Self { id, stage, service, version, open, events, paging: Paging { limit, before }, .. } = self;
        let project = client.project.clone();
        let limit = Some(limit);
        if let Some(id) = id {
            let run = client.call(&GetRun { project, id }).await?;
            if global.is_json() { output::json(&run) } else { print_run(&run) }
        } else if events {
            let page = client.call(&ListEvents { project, before, limit }).await?;
            let titles = ["TIME", "EVENT", "SERVICE", "VERSION", "STAGE", "MESSAGE"];
            if global.is_json() {
                output::json(&page)
            } else {
                print_page(&titles, page.events.iter().map(event_row), page.next)
            }
        } else {
            let page =
                client.call(&ListRuns { project, context: None, stage, service, version, open, before, limit }).await?;
            let titles = ["TIME", "RUN", "SERVICE", "VERSION", "STAGE", "SEQUENCE", "STATE", "BY", "WHY", "NOTE"];
            if global.is_json() {
                output::json(&page)
            } else {
                print_page(&titles, page.runs.iter().map(run_row), page.next)
            }
        }
        Ok(Exit::Success)
    }
}

fn run_row(run: &Run) -> Row {
    let decided = run.tasks.iter().filter_map(|task| match (task.actor.as_ref()?, &task.pull_request) {
        (actor, Some(pull)) => Some(format!("pull request {} merged by {actor}", pull.number)),
        _ => Some(task.message.clone()),
    });
    let skipped =
        run.tasks.iter().filter(|task| task.state == TaskState::Skipped).map(|task| format!("{} skipped", task.name));
    let note = if run.message.is_empty() {
        decided.chain(skipped).collect::<Vec<_>>().join("; ")
    } else {
        run.message.clone()
    };
    let note = match run.bypass_note() {
        Some(bypass) if note.is_empty() => bypass,
        Some(bypass) => format!("{bypass}; {note}"),
        None => note,
    };
    let names = [&run.id, &run.service, &run.version, &run.stage, &run.sequence].map(|name| (PLAIN, name.clone()));
    let rest = [
        runs::state(run),
        (PLAIN, clipped(&run.cause.actor, 30)),
        (PLAIN, clipped(&run.cause.reason, 40)),
        (DIM, clipped(&note, 90)),
    ];
    std::iter::once((DIM, format_time(run.created))).chain(names).chain(rest).collect()
}

fn event_row(event: &Event) -> Row {
    let names =
        [&event.service, &event.version, &event.stage].map(|name| name.clone().unwrap_or_else(|| "-".to_owned()));
    let cells = [event.kind.clone()].into_iter().chain(names).chain([event.message.clone()]);
    std::iter::once((DIM, format_time(event.time))).chain(cells.map(|cell| (PLAIN, cell))).collect()
}

fn print_run(run: &Run) {
    output::line(runs::one_line(run));
    let after = run.triggered_by.as_ref().map(|other| format!(", after run {other}")).unwrap_or_default();
    output::line(paint(
        PLAIN,
        format!("Started {} by {}: {}{after}", format_time(run.created), run.cause.actor, run.cause.reason),
    ));
    if let Some(bypass) = run.bypass_note() {
        output::line(paint(PLAIN, format!("It {bypass}")));
    }
    if let Some(commit) = &run.commit {
        output::line(format!("The version is commit {commit:.10}"));
    }
    output::line("");
    let row = |task: &Task| {
        let took = match (task.started, task.finished) {
            (Some(start), Some(end)) => format!("{:.1}s", (end - start).as_seconds_f64()),
            _ => String::new(),
        };
        let commit = task.commit.as_ref().map(|commit| format!(" (commit {commit:.10})")).unwrap_or_default();
        vec![
            (BOLD, task.name.clone()),
            runs::task_state(task),
            (DIM, took),
            (PLAIN, format!("{}{commit}", task.message)),
        ]
    };
    for (line, task) in table::lines(&run.tasks.iter().map(row).collect::<Vec<Row>>()).iter().zip(&run.tasks) {
        output::line(line);
        if let Some(evaluation) = &task.evaluation {
            output::line(paint(
                DIM,
                format!("    from {} to {}", format_time(evaluation.start), format_time(evaluation.end)),
            ));
            for line in runs::evaluation_lines(evaluation) {
                output::line(line);
            }
        }
    }
}
