//! The tasks whose names have a meaning to Towpath.

use towpath_config::Sequence;

/// What a task does. The kind follows from the task's name, and only the name is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskKind {
    Deployment,
    Evaluation,
    Release,
    Rollback,
    Approval,
    Test,
    /// Picks the next action of a remediation.
    GetAction,
    /// Runs the action that `GetAction` picked.
    Action,
    /// A task with any other name. A workflow or an outside executor runs it.
    Custom,
}

impl TaskKind {
    pub fn from_name(name: &str) -> Self {
        match name {
            "deployment" => Self::Deployment,
            "evaluation" => Self::Evaluation,
            "release" => Self::Release,
            "rollback" => Self::Rollback,
            "approval" => Self::Approval,
            "test" => Self::Test,
            "get-action" => Self::GetAction,
            "action" => Self::Action,
            _ => Self::Custom,
        }
    }

    /// Whether a sequence of the shipyard has a task of this kind.
    pub fn is_in(self, sequence: &Sequence) -> bool {
        sequence.tasks.iter().any(|task| Self::from_name(&task.name) == self)
    }

    /// Whether the task brings a version into a stage. A freeze delays such a task.
    pub fn promotes(self) -> bool {
        matches!(self, Self::Deployment | Self::Release)
    }

    pub fn changes_pin(self) -> bool {
        matches!(self, Self::Deployment | Self::Release | Self::Rollback)
    }
}

#[cfg(test)]
mod tests {
    use super::TaskKind::{self, *};

    #[test]
    fn the_stored_names_keep_their_kinds() {
        let names =
            ["deployment", "evaluation", "release", "rollback", "approval", "test", "get-action", "action", "x"];
        let kinds = [Deployment, Evaluation, Release, Rollback, Approval, Test, GetAction, Action, Custom];
        assert_eq!(names.map(TaskKind::from_name), kinds);
    }
}
