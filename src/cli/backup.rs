//! The `backup` and `restore` commands, which save and restore the history and Towpath's objects in the cluster.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::args::Global;
use super::{Exit, Outcome, output, secret_file};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::count;
use towpath_delivery::backup::{self, BackupObjects, Contents, Header, Restored, Writer};
use towpath_delivery::history::{Database, Restoring, format_time};
use towpath_io::threads::blocking;
use towpath_server::DataFolder;

/// Save the history, Towpath's records and Terraform's state to a file, which holds secrets
#[derive(Args)]
#[command(after_help = "Example:\n  towpath backup towpath.backup --data-dir /data")]
pub struct Backup {
    /// The file to write, or - for stdout
    file: PathBuf,
    #[command(flatten)]
    parts: Parts,
}

/// Put back what a backup has and the cluster lacks, and its history, while no server runs
#[derive(Args)]
#[command(after_help = "Example:\n  towpath restore towpath.backup --data-dir /data")]
pub struct Restore {
    /// The file to read, or - for stdin
    file: PathBuf,
    #[command(flatten)]
    parts: Parts,
    /// Drop the history that the database has
    #[arg(long)]
    replace_history: bool,
    /// No server has run since the backup: go on with its open runs, and deliver the tags that have come since
    #[arg(long)]
    resume: bool,
    /// Let the backup's tokens work at once, even those revoked since [default: each waits for `towpath token enable`]
    #[arg(long)]
    keep_tokens: bool,
}

#[derive(Args)]
struct Parts {
    /// The server's data folder, where SQLite keeps the history
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The server's Postgres, which is used in place of the data folder
    #[arg(long, env = "TOWPATH_DATABASE_URL", hide_env_values = true, value_name = "URL")]
    database_url: Option<String>,
    /// Leave the other part out
    #[arg(long, value_enum, value_name = "PART")]
    only: Option<Part>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    History,
    /// Records, Terraform states and pools
    Cluster,
}

enum HistoryLocation<'a> {
    Postgres(&'a str),
    Folder(&'a Path),
}

impl Parts {
    fn has(&self, part: Part) -> bool {
        self.only.is_none_or(|only| only == part)
    }

    fn history_location(&self) -> Result<HistoryLocation<'_>> {
        let url = self.database_url.as_deref().filter(|url| !url.is_empty());
        url.map(HistoryLocation::Postgres).or(self.data_dir.as_deref().map(HistoryLocation::Folder)).ok_or_else(|| {
            Problem::new("nothing says where the history is")
                .hint("name the server's --data-dir or --database-url, or leave the history out with `--only cluster`")
        })
    }
}

fn is_stream(file: &Path) -> bool {
    file == Path::new("-")
}

fn save(file: &Path, bytes: &[u8]) -> io::Result<()> {
    if is_stream(file) {
        return io::stdout().write_all(bytes).and_then(|()| io::stdout().flush());
    }
    if fs::metadata(file).is_ok_and(|found| !found.is_file()) {
        return Err(io::Error::other("it is not a plain file"));
    }
    secret_file::write(file, bytes)
}

impl Backup {
    pub async fn run(self, global: &Global) -> Outcome {
        let name = self.file.display().to_string();
        let to_stdout = is_stream(&self.file);
        if to_stdout && io::stdout().is_terminal() {
            return Err(Problem::new("a backup is not for a terminal").hint("name a file, or redirect stdout").into());
        }
        let mut writer = Writer::start();
        let mut rows = None;
        let mut counts = None;
        if self.parts.has(Part::History) {
            let database = match self.parts.history_location()? {
                HistoryLocation::Postgres(url) => Database::as_it_is_at(url)?,
                HistoryLocation::Folder(folder) if folder.join(Database::FILE).is_file() => {
                    Database::as_it_is_in(folder)?
                }
                HistoryLocation::Folder(folder) => {
                    return Err(Problem::new(format!("there is no history.db in {}", folder.display()))
                        .hint("name the server's --data-dir, or its --database-url")
                        .into());
                }
            };
            rows = Some(database.export(|piece| writer.history(piece)).await?);
        }
        if self.parts.has(Part::Cluster) {
            let objects = BackupObjects::read(&*global.home().await?).await?;
            for warning in objects.warnings() {
                output::problem(&warning);
            }
            counts = Some(objects.counts());
            writer.cluster(objects);
        }
        blocking(move || save(&self.file, &writer.finish()?)).await?.map_err(|error| {
            Problem::new(format!("cannot write {name}: {error}")).hint("name a file in a folder that has room")
        })?;

        let history = rows.map(|rows| format!("{} of history", count(rows, "row")));
        let cluster =
            counts.map(|(all, states)| format!("{} with {}", count(all, "object"), count(states, "Terraform state")));
        let saved = history.into_iter().chain(cluster).collect::<Vec<_>>().join(" and ");
        let (objects, states) = counts.unzip();
        if to_stdout {
            output::stderr_line(format!("Saved {saved}. Keep it secret."));
        } else if global.is_json() {
            output::json(&json!({"file": name, "rows": rows, "objects": objects, "terraformStates": states}));
        } else {
            output::line(format!("Saved {saved} to {name}. Keep it secret."));
        }
        Ok(Exit::Success)
    }
}

fn load(file: &Path) -> Result<Contents> {
    let read = if is_stream(file) {
        Contents::read(io::stdin().lock())
    } else {
        File::open(file)
            .map_err(|error| Problem::new(error.to_string()).hint("name a file that `towpath backup` wrote"))
            .and_then(Contents::read)
    };
    read.map_err(|problem| problem.about(format_args!("cannot restore {}", file.display())))
}

impl Restore {
    pub async fn run(self, global: &Global, stop: CancellationToken) -> Outcome {
        let file = self.file.clone();
        let Some(contents) = stop.run_until_cancelled(blocking(move || load(&file))).await else {
            return Ok(Exit::Failure);
        };
        let Contents { header: Header { taken, release, .. }, history, cluster } = contents??;
        let history = if self.parts.has(Part::History) { history } else { None };
        let cluster = if self.parts.has(Part::Cluster) { cluster } else { None };
        if history.is_none() && cluster.is_none() {
            return Err(Problem::new("the backup lacks that part").hint("drop --only, or use another backup").into());
        }

        let home = global.home().await?;
        let projects =
            history.iter().flat_map(|dump| dump.projects()).chain(cluster.iter().flat_map(BackupObjects::projects));
        backup::refuse_if_served(&home, &projects.collect()).await?;
        let location = if history.is_some() { Some(self.parts.history_location()?) } else { None };
        let (database, _folder) = match location {
            Some(HistoryLocation::Postgres(url)) => (Some(Database::as_it_is_at(url)?), None),
            Some(HistoryLocation::Folder(folder)) => {
                (Some(Database::as_it_is_in(folder)?), Some(DataFolder::open(folder)?))
            }
            None => (None, None),
        };
        let target = database.zip(history);
        let how = Restoring { replaces: self.replace_history, resumes: self.resume, keeps_tokens: self.keep_tokens };
        if let Some((database, dump)) = &target {
            database.check_import(dump, how).await?;
        }

        // The history goes last, so that a restore that fails can be run again as it was.
        let Restored { added, warnings } = match &cluster {
            Some(saved) => backup::restore(&home, saved, &stop).await?,
            None => Restored::default(),
        };
        for warning in &warnings {
            output::problem(warning);
        }
        let mut disabled_tokens = 0;
        if let Some((database, dump)) = &target {
            let interrupted = || Problem::new("the history was not restored").hint("restore again");
            disabled_tokens = stop.run_until_cancelled(database.import(dump, how)).await.ok_or_else(interrupted)??;
            database.close().await;
        }

        let rows = target.map(|(_, dump)| dump.rows());
        let taken = format_time(taken);
        if global.is_json() {
            let added: Vec<String> = added.iter().map(ToString::to_string).collect();
            output::json(&json!({
                "taken": taken,
                "release": release,
                "rows": rows,
                "added": added,
                "disabledTokens": disabled_tokens,
                "warnings": warnings,
            }));
            return Ok(Exit::Success);
        }
        let mut restored = Vec::new();
        if let Some(rows) = rows {
            restored.push(format!("{} of history", count(rows, "row")));
        }
        if cluster.is_some() {
            restored.push(count(added.len(), "missing object"));
        }
        output::line(format!("Restored {} from the backup of {taken}.", restored.join(" and ")));
        if rows.is_some() && !self.resume {
            output::line("The server will abort the runs that were open, and deliver no tag from before its start.");
        }
        if disabled_tokens > 0 {
            output::line(format!(
                "Disabled {}, since the backup cannot know which were revoked later. Once the server runs, review \
                 them with `towpath token list`, and then run `towpath token enable` or `towpath token revoke`.",
                count(disabled_tokens, "token")
            ));
        }
        Ok(Exit::Success)
    }
}
