//! Permissions and grants, and the checks that decide what a caller may do in a project and a stage.

mod visibility;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Answer, Refusal};
use towpath_core::problem::Problem;
use towpath_delivery::Impact;
use towpath_delivery::history::Role;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Permission {
    View,
    Deploy,
    Approve,
    Admin,
}

impl Permission {
    pub fn least_role(self) -> Role {
        match self {
            Self::View => Role::Viewer,
            Self::Deploy => Role::Deployer,
            Self::Approve => Role::Approver,
            Self::Admin => Role::Admin,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Grant {
    pub role: Role,
    /// Absent for all.
    pub project: Option<String>,
    /// Absent for all.
    pub stages: Option<Vec<String>>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Caller {
    /// As the history has it.
    pub name: String,
    /// The names and addresses of the person behind it. The shared admin token has none that anything checks.
    pub identities: Vec<String>,
    pub grants: Vec<Grant>,
}

impl Grant {
    fn gives(&self, permission: Permission) -> bool {
        permission == Permission::View || [Role::Admin, permission.least_role()].contains(&self.role)
    }

    pub fn is_for(&self, project: &str) -> bool {
        self.project.as_ref().is_none_or(|own| own == project)
    }
}

/// These checks ignore the project, because an operation gets a caller who has only the grants for its project.
impl Caller {
    pub(super) fn within(mut self, project: &str) -> Self {
        self.grants.retain(|grant| grant.is_for(project));
        self
    }

    fn refusal(&self, permission: Permission, place: &str) -> Refusal {
        let problem = Problem::new(format!(
            "this needs the role {} in {place}, which {} lacks",
            permission.least_role(),
            self.name
        ));
        Refusal::new(403, problem.hint("ask an admin of the project for it; `towpath whoami` shows what you have"))
    }

    /// Requires the permission in at least one stage.
    pub fn require_somewhere(&self, permission: Permission) -> Answer<()> {
        if self.grants.iter().any(|grant| grant.gives(permission)) {
            return Ok(());
        }
        Err(self.refusal(permission, "this project"))
    }

    /// Requires the permission in a stage. With no stage, it requires the permission in every stage.
    pub fn require(&self, permission: Permission, stage: Option<&str>) -> Answer<()> {
        let covers = |grant: &Grant| {
            grant.stages.as_ref().is_none_or(|stages| stages.iter().any(|own| Some(own.as_str()) == stage))
        };
        if self.grants.iter().any(|grant| grant.gives(permission) && covers(grant)) {
            return Ok(());
        }
        let place = match stage {
            Some(stage) => format!("stage {stage:.100}"),
            None => "every stage".to_owned(),
        };
        Err(self.refusal(permission, &place))
    }

    /// Requires the role deployer in each other stage that a request would affect. `way_out` is the refusal's hint.
    pub fn require_for(&self, impacts: &[Impact], way_out: &str) -> Answer<()> {
        for Impact { stage, effect } in impacts {
            if self.require(Permission::Deploy, Some(stage)).is_err() {
                let message = format!(
                    "it would {effect}, and that needs the role deployer in stage {stage}, which {} lacks",
                    self.name
                );
                return Err(Refusal::new(403, Problem::new(message).hint(way_out)));
            }
        }
        Ok(())
    }

    /// Returns the stages where the caller has the permission, or `None` if they have it in all stages.
    pub fn stages_with(&self, permission: Permission) -> Option<Vec<String>> {
        let mut stages = Vec::new();
        for grant in self.grants.iter().filter(|grant| grant.gives(permission)) {
            stages.extend(grant.stages.clone()?);
        }
        Some(stages)
    }

    pub fn require_in<'a>(&self, permission: Permission, stages: impl IntoIterator<Item = &'a str>) -> Answer<()> {
        for stage in stages {
            self.require(permission, Some(stage))?;
        }
        Ok(())
    }
}
