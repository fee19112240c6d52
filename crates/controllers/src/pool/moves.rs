//! The pools' next moves, as a pure function of what was seen.
//!
//! What was seen may be old by the time that a move is made, so each move is safe by itself. A member is made under the
//! name of a slot below the maximum, which the API server gives only once. It is given or retired by a write that fails
//! if it has changed since. Claims are listed after members, so a member whose claim is missing has been released.

use std::collections::HashSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemberPhase {
    Creating,
    Ready,
    Failed,
    Terminating,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub uid: String,
    pub slot: u32,
    pub phase: MemberPhase,
    /// The UID of the claim that it was given to. It is never cleared, and no other claim is given the member.
    pub claim: Option<String>,
    pub is_outdated: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Class {
    pub minimum: u32,
    pub maximum: u32,
    /// False while it backs off, or its module is unknown.
    pub may_create: bool,
    pub is_failing: bool,
    pub is_deleted: bool,
    /// Its object has gone before its members, which only an accident does. Its idle members wait for it to come back.
    pub is_missing: bool,
    /// The members, oldest first.
    pub members: Vec<Member>,
}

#[derive(Clone, Debug)]
pub struct Claim {
    pub uid: String,
    /// The indexes of the classes that may serve the claim.
    pub classes: Vec<usize>,
    /// The UID of the member in its status.
    pub member: Option<String>,
}

/// One write to the cluster. Members and claims are named by their UIDs.
#[derive(Clone, Debug, PartialEq)]
pub enum Move {
    Bind { member: String, claim: String },
    Destroy { member: String },
    Create { class: usize, slot: u32 },
}

#[derive(Default)]
pub struct Decision {
    pub moves: Vec<Move>,
    /// By class, the claims that wait for it.
    pub waiting: Vec<Vec<String>>,
}

impl Class {
    pub fn unassigned(&self, phase: MemberPhase) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(move |member| member.claim.is_none() && member.phase == phase)
    }

    fn room(&self) -> usize {
        (self.maximum as usize).saturating_sub(self.members.len())
    }
}

/// Returns the member that a claim keeps. A write that was thought lost may have given the claim a second one.
pub fn member_of<'a>(claim: &Claim, classes: &'a [Class]) -> Option<&'a Member> {
    let mut given =
        classes.iter().flat_map(|class| &class.members).filter(|member| member.claim.as_ref() == Some(&claim.uid));
    given.find(|member| {
        member.phase != MemberPhase::Terminating && claim.member.as_ref().is_none_or(|uid| *uid == member.uid)
    })
}

/// Decides which members to bind, destroy and create. `claims` must be sorted oldest first.
pub fn decide(classes: &[Class], claims: &[Claim]) -> Decision {
    let mut decision = Decision { moves: Vec::new(), waiting: vec![Vec::new(); classes.len()] };
    let mut idle: Vec<Vec<&Member>> =
        classes.iter().map(|class| class.unassigned(MemberPhase::Ready).collect()).collect();
    for members in &mut idle {
        members.sort_by_key(|member| member.is_outdated);
    }
    let mut kept = HashSet::new();
    for claim in claims {
        let member = member_of(claim, classes);
        kept.extend(member.map(|member| &member.uid));
        if member.is_some() || claim.member.is_some() {
            continue;
        }
        let open = || claim.classes.iter().copied().filter(|class| !classes[*class].is_deleted);
        // A claim waits for the class that is likely to serve it soonest, which has the smallest key.
        let prospect = |index: &usize| {
            let class = &classes[*index];
            let waiting = decision.waiting[*index].len();
            let coming = class.unassigned(MemberPhase::Creating).count();
            let needs_new_member = waiting >= coming;
            let cannot_grow = waiting >= coming + class.room() || !class.may_create;
            (class.is_failing, needs_new_member, cannot_grow, waiting)
        };
        if let Some(class) = open().find(|class| !idle[*class].is_empty()) {
            decision.moves.push(Move::Bind { member: idle[class].remove(0).uid.clone(), claim: claim.uid.clone() });
        } else if let Some(class) = open().min_by_key(prospect) {
            decision.waiting[class].push(claim.uid.clone());
        }
    }
    for (index, (class, idle)) in classes.iter().zip(idle).enumerate() {
        let released = class.members.iter().filter(|member| member.claim.is_some() && !kept.contains(&member.uid));
        let mut unwanted: Vec<&Member> = Vec::new();
        if class.is_deleted && !class.is_missing {
            unwanted.extend(class.unassigned(MemberPhase::Creating));
        }
        unwanted.extend(class.unassigned(MemberPhase::Failed));
        let (retired, to_create) = resize(class, idle, decision.waiting[index].len());
        let doomed = released.filter(|member| member.phase != MemberPhase::Terminating).chain(unwanted).chain(retired);
        decision.moves.extend(doomed.map(|member| Move::Destroy { member: member.uid.clone() }));
        let free = (0..class.maximum).filter(|slot| class.members.iter().all(|member| member.slot != *slot));
        decision.moves.extend(free.take(to_create).map(|slot| Move::Create { class: index, slot }));
    }
    decision
}

/// Returns the idle members to retire, and how many members to create. `idle` has the outdated ones last.
fn resize<'a>(class: &Class, mut idle: Vec<&'a Member>, waiting: usize) -> (Vec<&'a Member>, usize) {
    if class.is_missing {
        return (Vec::new(), 0);
    }
    if class.is_deleted {
        return (idle, 0);
    }
    let terminating = class.members.iter().filter(|member| member.phase == MemberPhase::Terminating).count();
    let over_maximum = (class.members.len() - terminating).saturating_sub(class.maximum as usize);
    let mut retired = idle.split_off(idle.len().saturating_sub(over_maximum).min(class.minimum as usize));
    let creating = class.unassigned(MemberPhase::Creating).count();
    let mut lacking = (class.minimum as usize + waiting).saturating_sub(idle.len() + creating);
    let is_calm = lacking.min(class.room()) == 0 && creating == 0 && retired.is_empty() && class.may_create;
    if is_calm && idle.last().is_some_and(|member| member.is_outdated) {
        // Where there is room, the new one comes first, and the old one is then a surplus.
        match class.room() {
            0 if terminating == 0 && class.unassigned(MemberPhase::Failed).count() == 0 => retired.extend(idle.pop()),
            _ => lacking = 1,
        }
    }
    let at_once = if class.is_failing { usize::from(creating == 0) } else { usize::MAX };
    (retired, if class.may_create { lacking.min(class.room()).min(at_once) } else { 0 })
}

#[cfg(test)]
mod simulation;
