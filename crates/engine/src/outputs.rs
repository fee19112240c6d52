//! Reads the outputs that a service takes from its Terraform dependencies.

use towpath_config::{Inputs, Project};
use towpath_core::object::ServiceId;
use towpath_core::problem::Result;
use towpath_kube::{Cluster, Resource};
use towpath_render::KnownOutputs;
use towpath_terraform::Outputs;

/// Returns the outputs, and the first dependency that has none yet. A plan gets placeholders for the outputs that a
/// module will add.
pub async fn read(
    home: &Cluster,
    project: &Project,
    inputs: &Inputs,
    is_plan_only: bool,
) -> Result<(KnownOutputs, Option<ServiceId>)> {
    let mut known = KnownOutputs::new();
    let mut lacking = None;
    for (name, id) in inputs.output_sources() {
        let mut outputs = None;
        let placements = project.preview_of.as_ref().map_or(&project.placements, |preview| &preview.borrowed);
        if let Some((namespace, service)) = placements.get(id).and_then(|placement| placement.terraform()) {
            if let Some(tenant) = home.tenant() {
                tenant.check_namespace(namespace)?;
            }
            let secret = home.objects(Resource::secrets()).get(namespace, &Outputs::secret_name(&service.name)).await?;
            outputs = secret.as_ref().and_then(Outputs::of_secret);
            if is_plan_only && let Some(outputs) = &mut outputs {
                outputs.add_stand_ins(service.module.outputs());
            }
        }
        if let Some(outputs) = outputs {
            known.insert(name.clone(), outputs);
        } else if lacking.is_none() {
            lacking = Some(id.clone());
        }
    }
    Ok((known, lacking))
}
