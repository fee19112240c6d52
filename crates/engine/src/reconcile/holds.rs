//! The holds that stop a whole service.

use super::{Reconcile, ReconcileMode};
use crate::index::relocation_subject;
use crate::unit::{Declaration, has_lost_its_cluster};
use towpath_core::problem::{Problem, Result};
use towpath_crds::{Hold, Status};
use towpath_kube::{Record, Records};
use towpath_plan::{ClusterCache, Replacement};

impl Reconcile {
    /// Returns the first unconfirmed hold that stops every change of the service.
    pub(super) async fn hold_on_whole_service(
        &mut self,
        live: &ClusterCache,
        declaration: &Declaration,
    ) -> Result<Option<Hold>, Vec<Problem>> {
        if let Some(hold) = self.move_record_to_cluster(live).await? {
            return Ok(Some(hold));
        }
        if let Some(hold) = self.downgrade_hold(declaration) {
            return Ok(Some(hold));
        }
        if let Some(hold) = self.rename_hold() {
            return Ok(Some(hold));
        }
        let hold = self.pinned_module_hold(declaration).await?;
        Ok(hold)
    }

    /// Points the record at this cluster. If the service's objects are on another cluster and nobody has confirmed
    /// the move, it returns a hold, and a sync leaves the record as it is.
    async fn move_record_to_cluster(&mut self, live: &ClusterCache) -> Result<Option<Hold>> {
        let context = &self.service_context;
        let record = &mut self.result.record;
        let mut hold = None;
        if has_lost_its_cluster(record, &self.cluster, &live.cluster.uid) {
            record.status = Status::default();
        }
        if !record.status.inventory.is_empty() && record.spec.cluster.uid != live.cluster.uid {
            let subject = relocation_subject(record, &live.cluster.uid);
            let undecided = || Problem::new("its cluster has just changed").hint("try again");
            let relocation = context.holds.relocation.as_ref().ok_or_else(undecided)?;
            hold = context.unconfirmed(relocation.over(&subject));
            if matches!(self.mode, ReconcileMode::Sync) {
                if hold.is_some() {
                    return Ok(hold);
                }
                let mut departed = Record::new(record.spec.clone(), record.status.clone());
                departed.spec.departed = true;
                Records(&self.context.home).save(&mut departed).await?;
                self.result.departed = Some(departed);
            }
            record.status = Status::default();
            record.spec.cluster.moves += 1;
        }
        record.spec.cluster.kubeconfig_secret = self.cluster.secret().map(str::to_owned);
        record.spec.cluster.uid.clone_from(&live.cluster.uid);
        Ok(hold)
    }

    /// The hold on a project that has a new name, or on a removed service that may have one.
    fn rename_hold(&self) -> Option<Hold> {
        match &self.service_context.replacement {
            Some(Replacement::Held(hold)) => self.service_context.unconfirmed(hold.clone()),
            _ => self.service_context.holds.project_rename.clone(),
        }
    }

    /// Returns the hold on a service that a rewound branch would take back to an older version.
    fn downgrade_hold(&mut self, declaration: &Declaration) -> Option<Hold> {
        let id = self.id();
        let status = &mut self.result.record.status;
        let wanted = declaration.wanted.as_ref().filter(|wanted| wanted.inputs != status.inputs)?;
        let downgrade = declaration.rewind.as_ref()?.downgrade.as_ref()?;
        // A later commit on the rewound branch no longer precedes the applied one, and must not end the hold.
        status.remember_inputs(wanted.inputs.clone());
        self.service_context.unconfirmed(self.service_context.holds.rewind.as_ref()?.over(&format!("{id} {downgrade}")))
    }
}
