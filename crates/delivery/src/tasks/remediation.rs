//! The `get-action` task picks the next thing to try against a problem, as Keptn's remediation does.

use serde_json::{Value, json};

use super::workflow::commit_of;
use super::{Stop, TaskWorker, stop};
use crate::history::Verdict;
use crate::machine::{End, Outcome};
use towpath_config::{Remediation, first_problem};
use towpath_core::object::Object;
use towpath_io::threads::blocking;

impl TaskWorker {
    pub(super) async fn choose_action(&self) -> Result<Outcome, Stop> {
        let project = self.project()?;
        let run = self.run.clone();
        let read = blocking(move || {
            let commit = commit_of(&project, &run);
            let Some(file) = Remediation::file(&project.snapshot, &run.service_id(), commit.as_deref())? else {
                return Ok(Remediation::default());
            };
            let mut problems = Vec::new();
            Remediation::read(&file, &mut problems).ok_or_else(|| first_problem(problems))
        });
        let remediation = read.await??;
        let data = Value::from(self.run.data.clone());
        let title = data.text("/problem/problemTitle");
        let index = data["get-action"]["actionIndex"].as_u64().unwrap_or(0);
        let Some(remedy) = remediation.remedy(&data["problem"]) else {
            return stop(
                End::With(Verdict::Fail),
                format!("remediation.yaml has nothing for the problem `{title}`, and no `default`"),
            );
        };
        let Some(action) = remedy.actions_on_open.get(index as usize) else {
            return stop(
                End::With(Verdict::Fail),
                format!("every action for `{}` has been tried", remedy.problem_type),
            );
        };
        let message = format!("action {} of {}: {}", index + 1, remedy.actions_on_open.len(), action.action);
        Ok(Outcome {
            data: json!({"actionIndex": index + 1, "action": action}),
            ..Outcome::new(End::With(Verdict::Pass), message)
        })
    }
}
