//! Reads the outputs that a service takes from its Terraform dependencies.

use towpath_config::{Inputs, Project};
use towpath_core::object::ServiceId;
use towpath_core::problem::Result;
use towpath_kube::{Cluster, Resource};
use towpath_render::KnownOutputs;
use towpath_terraform::Outputs;

/// Also returns the first dependency that has none yet. A preview gets stand-ins for those that a module will add.
pub async fn read(
    home: &Cluster,
    project: &Project,
    inputs: &Inputs,
    is_preview: bool,
) -> Result<(KnownOutputs, Option<ServiceId>)> {
    let (mut known, mut lacking) = (KnownOutputs::new(), None);
    for (name, id) in inputs.output_sources() {
        let mut outputs = None;
        let placements = project.preview_of.as_ref().map_or(&project.placements, |preview| &preview.borrowed);
        if let Some((namespace, service)) = placements.get(id).and_then(|placement| placement.terraform()) {
            home.tenant().map_or(Ok(()), |tenant| tenant.check_namespace(namespace))?;
            let secret = home.objects(Resource::secrets()).get(namespace, &Outputs::secret_name(&service.name)).await?;
            outputs = secret.as_ref().and_then(Outputs::of_secret);
            outputs
                .iter_mut()
                .filter(|_| is_preview)
                .for_each(|outputs| outputs.add_stand_ins(service.module.outputs()));
        }
        match outputs {
            Some(outputs) => _ = known.insert(name.clone(), outputs),
            None => _ = lacking.get_or_insert_with(|| id.clone()),
        }
    }
    Ok((known, lacking))
}
