//! Adds Terraform's own plan to a preview.

use super::Step;
use crate::engine::unit::Declaration;
use crate::object::Object;
use crate::plan::{ServicePlan, holds};
use crate::problem::{Problem, Result};
use crate::render::Rendered;
use crate::terraform;

impl Step {
    pub(super) async fn preview_terraform(
        &self,
        declaration: &Declaration,
        rendered: &Rendered,
        plan: &mut ServicePlan,
    ) -> Result<()> {
        if let Some(other) = &declaration.lacks_outputs_of {
            plan.notes.push(format!("the outputs of {other} are not known yet, so this has stand-ins for them"));
            return Ok(());
        } else if plan.has_errors() || !self.is_terraform() {
            return Ok(());
        }
        let objects: Vec<_> = rendered.objects.iter().map(|object| object.value.clone()).collect();
        for state in objects.iter().filter(|object| object.group_kind().is_terraform_state()) {
            let report = terraform::preview(&self.context.home, &self.context.terraform, state, &objects).await?;
            let problem = |error: &String| {
                Problem::new(rendered.redactor.text(error))
                    .about("Terraform")
                    .hint("mend the module, or what it is given")
            };
            plan.problems.extend(report.errors.iter().map(problem));
            plan.holds = holds::merged(plan.holds.iter().chain(&report.hold));
            plan.resources.extend(report.changes);
        }
        Ok(())
    }

    pub(super) fn is_terraform(&self) -> bool {
        self.placement.as_ref().is_some_and(|placement| placement.terraform().is_some())
    }
}
