//! The holds that stop a whole service.

use super::{Duty, Step};
use crate::index::relocation_subject;
use crate::unit::{Declaration, has_lost_its_cluster};
use towpath_core::problem::{Problem, Result};
use towpath_crds::{Hold, Status};
use towpath_kube::{Record, Records};
use towpath_plan::{ClusterCache, Replacement};

impl Step {
    /// Makes the record one about this cluster, unless its objects are on another and nobody has confirmed the move.
    pub(super) async fn settle_cluster(&mut self, live: &ClusterCache) -> Result<Option<Hold>> {
        let (around, record) = (&self.service_context, &mut self.done.record);
        let mut hold = None;
        if has_lost_its_cluster(record, &self.cluster, &live.cluster.uid) {
            record.status = Status::default();
        }
        if !record.status.inventory.is_empty() && record.spec.cluster.uid != live.cluster.uid {
            let subject = relocation_subject(record, &live.cluster.uid);
            let undecided = || Problem::new("its cluster has just changed").hint("try again");
            hold = around.unconfirmed(around.holds.relocation.as_ref().ok_or_else(undecided)?.over(&subject));
            if matches!(self.duty, Duty::Sync) {
                if hold.is_some() {
                    return Ok(hold);
                }
                let mut departed = Record::new(record.spec.clone(), record.status.clone());
                departed.spec.departed = true;
                Records(&self.context.home).save(&mut departed).await?;
                self.done.departed = Some(departed);
            }
            record.status = Status::default();
            record.spec.cluster.moves += 1;
        }
        record.spec.cluster.kubeconfig_secret = self.cluster.secret().map(str::to_owned);
        record.spec.cluster.uid.clone_from(&live.cluster.uid);
        Ok(hold)
    }

    /// The hold on a project that has a new name, or on a removed service that may have one.
    pub(super) fn rename_hold(&self) -> Option<Hold> {
        match &self.service_context.replacement {
            Some(Replacement::Held(hold)) => self.service_context.unconfirmed(hold.clone()),
            _ => self.service_context.holds.project_rename.clone(),
        }
    }

    pub(super) fn downgrade_hold(&mut self, declaration: &Declaration) -> Option<Hold> {
        let (id, status) = (self.id(), &mut self.done.record.status);
        let wanted = declaration.wanted.as_ref().filter(|wanted| wanted.inputs != status.inputs)?;
        let downgrade = declaration.rewind.as_ref()?.downgrade.as_ref()?;
        // A later commit on the rewound branch no longer precedes the applied one, and must not end the hold.
        status.remember_inputs(wanted.inputs.clone());
        self.service_context.unconfirmed(self.service_context.holds.rewind.as_ref()?.over(&format!("{id} {downgrade}")))
    }
}
