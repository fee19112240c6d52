//! The list of all operations. Adding a new operation here gives it its route and its place in the OpenAPI document.

use super::{
    Operation, alerts, board, deliveries, holds, infrastructure, keptn, objects, openapi, outline, plans, projects,
    records, shipyard, shipyard_merge, tokens, workflows,
};

/// Something that is built from all operations, such as the router or the OpenAPI document.
pub trait Visitor {
    fn visit<O: Operation>(&mut self);
}

pub fn each_operation(visitor: &mut impl Visitor) {
    visitor.visit::<projects::ListProjects>();
    visitor.visit::<projects::GetProject>();
    visitor.visit::<projects::UpdateProject>();
    visitor.visit::<projects::Publish>();
    visitor.visit::<projects::ListVersions>();
    visitor.visit::<deliveries::Deploy>();
    visitor.visit::<deliveries::RollBack>();
    visitor.visit::<deliveries::Decide>();
    visitor.visit::<deliveries::ControlRuns>();
    visitor.visit::<outline::GetOutline>();
    visitor.visit::<outline::GetCommit>();
    visitor.visit::<board::GetBoard>();
    visitor.visit::<objects::GetObjects>();
    visitor.visit::<plans::GetPlan>();
    visitor.visit::<plans::PreviewMove>();
    visitor.visit::<plans::CompareStages>();
    visitor.visit::<holds::ConfirmHold>();
    visitor.visit::<holds::Suspend>();
    visitor.visit::<holds::Resume>();
    visitor.visit::<infrastructure::GetInfrastructure>();
    visitor.visit::<infrastructure::ReadTerraformLog>();
    visitor.visit::<shipyard::GetShipyard>();
    visitor.visit::<shipyard::PreviewShipyard>();
    visitor.visit::<shipyard::SaveShipyard>();
    visitor.visit::<shipyard_merge::MergeShipyard>();
    visitor.visit::<records::ListRuns>();
    visitor.visit::<records::GetRun>();
    visitor.visit::<records::ListEvents>();
    visitor.visit::<workflows::StartWorkflow>();
    visitor.visit::<workflows::ListWorkflows>();
    visitor.visit::<workflows::GetWorkflow>();
    visitor.visit::<workflows::CancelWorkflow>();
    visitor.visit::<workflows::ReadLog>();
    visitor.visit::<workflows::GetArtifacts>();
    visitor.visit::<alerts::ReceiveAlerts>();
    visitor.visit::<projects::Refresh>();
    visitor.visit::<tokens::WhoAmI>();
    visitor.visit::<tokens::CreateToken>();
    visitor.visit::<tokens::ListTokens>();
    visitor.visit::<tokens::RevokeToken>();
    visitor.visit::<tokens::EnableToken>();
    visitor.visit::<keptn::SendEvent>();
    visitor.visit::<keptn::ListOpenTasks>();
    visitor.visit::<keptn::UpdateKeptnProject>();
    visitor.visit::<keptn::ControlKeptnSequence>();
    visitor.visit::<openapi::GetOpenApi>();
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, Value, json};

    use super::*;
    use crate::api::Target;
    use towpath_core::object::Object;

    struct TargetCheck;

    impl Visitor for TargetCheck {
        fn visit<O: Operation>(&mut self) {
            let schema = Value::from(O::json_schema(&mut schemars::SchemaGenerator::default()));
            let mut fields = Map::new();
            for (name, _) in schema.entries("/properties") {
                let value = match name.as_str() {
                    "project" | "name" | "stage" => json!(format!("the-{name}")),
                    _ if !schema.items("/required").contains(&json!(name)) => continue,
                    "action" | "state" => json!("pause"),
                    "role" => json!("viewer"),
                    "approved" => json!(true),
                    "alerts" => json!([]),
                    "change" => json!({"text": ""}),
                    _ => json!("other"),
                };
                fields.insert(name.clone(), value);
            }
            let fields = Value::Object(fields);
            let operation: O = serde_json::from_value(fields.clone()).unwrap();
            let project = fields["project"].as_str().or(fields["name"].as_str()).unwrap_or("");
            assert_eq!(operation.target(), Target::stage(project, fields["stage"].as_str()), "{}", O::schema_name());
        }
    }

    #[test]
    fn every_operation_targets_the_project_and_the_stage_in_its_fields() {
        each_operation(&mut TargetCheck);
    }

    #[test]
    fn a_keptn_event_targets_the_project_in_its_data() {
        let event: keptn::SendEvent = serde_json::from_value(json!({"data": {"project": "shop"}})).unwrap();
        assert_eq!(event.target(), Target::project("shop"));
    }
}
