//! Plays claims, failures and crashes against `decide`, with moves that land late or never, and checks the rules.

use std::collections::HashMap;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

#[derive(Default)]
struct World {
    classes: Vec<Class>,
    claims: Vec<Claim>,
    /// Each move that has been decided and not made, with its member as it was seen.
    in_flight: Vec<(Move, Option<Member>)>,
    /// By member: the claim that has had its outputs.
    told: HashMap<String, String>,
    uids: u32,
}

impl World {
    fn uid(&mut self) -> String {
        self.uids += 1;
        self.uids.to_string()
    }

    fn members(&mut self) -> impl Iterator<Item = &mut Member> {
        self.classes.iter_mut().flat_map(|class| &mut class.members)
    }

    fn decide(&mut self) {
        let decision = decide(&self.classes, &self.claims);
        let is_waiting = |claim: &&Claim| decision.waiting.iter().flatten().any(|uid| *uid == claim.uid);
        for step in &decision.moves {
            let seen = match step {
                Move::Bind { member, .. } | Move::Destroy { member } => {
                    self.classes.iter().flat_map(|class| &class.members).find(|other| other.uid == *member).cloned()
                }
                Move::Create { .. } => None,
            };
            if let Move::Bind { claim, member } = step {
                let class = self
                    .classes
                    .iter()
                    .position(|class| class.members.iter().any(|other| other.uid == *member))
                    .unwrap();
                let mut older = self.claims.iter().take_while(|other| other.uid != *claim).filter(is_waiting);
                assert!(older.all(|older| !older.classes.contains(&class)), "an older claim was passed over");
            }
            self.in_flight.push((step.clone(), seen));
        }
    }

    /// Carries a move out as the API server would: it fails if the member has changed or the slot is taken.
    fn land(&mut self, (step, seen): (Move, Option<Member>)) {
        let uid = self.uid();
        let claims = self.claims.clone();
        let is_unchanged =
            |member: &&mut Member| seen.as_ref().is_some_and(|seen| format!("{seen:?}") == format!("{member:?}"));
        let is_free = |class: usize, slot| self.classes[class].members.iter().all(|member| member.slot != slot);
        let is_free = matches!(step, Move::Create { class, slot } if is_free(class, slot));
        let member = self.classes.iter_mut().flat_map(|class| &mut class.members).find(is_unchanged);
        match (step, member) {
            (Move::Bind { claim, .. }, Some(member)) => assert_eq!(member.claim.replace(claim), None),
            (Move::Destroy { .. }, Some(member)) => {
                assert!(
                    claims.iter().all(|claim| claim.member.as_ref() != Some(&member.uid)),
                    "a claimed member was destroyed"
                );
                member.phase = MemberPhase::Terminating;
            }
            (Move::Create { class, slot }, _) if is_free => {
                self.classes[class].members.push(Member {
                    uid,
                    slot,
                    phase: MemberPhase::Creating,
                    claim: None,
                    is_outdated: false,
                });
            }
            _ => {}
        }
    }

    /// The writes of a binding after the first, which come before any move that is decided with them.
    fn tell_claims(&mut self) {
        for claim in &mut self.claims {
            if let Some(member) = member_of(claim, &self.classes) {
                assert_eq!(*self.told.entry(member.uid.clone()).or_insert(claim.uid.clone()), claim.uid, "given twice");
                claim.member = Some(member.uid.clone());
            }
        }
    }

    fn happen(&mut self, what: u8, which: usize) {
        let class = which % self.classes.len();
        let count = self.members().count().max(1);
        match what {
            0 | 1 => {
                let uid = self.uid();
                let classes = [vec![0], vec![1], vec![0, 1]][which % 3].clone();
                self.claims.push(Claim { uid, classes, member: None });
            }
            2 if !self.claims.is_empty() => {
                self.claims.remove(which % self.claims.len());
            }
            3..=5 => {
                let creating = self.members().skip(which % count).find(|member| member.phase == MemberPhase::Creating);
                if let Some(member) = creating {
                    member.phase = if what == 3 { MemberPhase::Failed } else { MemberPhase::Ready };
                }
            }
            6 => self.classes[class].members.retain(|member| member.phase != MemberPhase::Terminating),
            7 => {
                self.classes[class].may_create = !which.is_multiple_of(5);
                self.classes[class].is_failing = which.is_multiple_of(7);
            }
            8 if which.is_multiple_of(4) => {
                for member in &mut self.classes[class].members {
                    member.is_outdated = true;
                }
            }
            9 => self.tell_claims(),
            10 | 11 => {
                self.tell_claims();
                self.decide();
            }
            12 if which.is_multiple_of(3) => self.in_flight.truncate(which % 4),
            _ if !self.in_flight.is_empty() => {
                let step = self.in_flight.remove(which % self.in_flight.len());
                self.land(step);
            }
            _ => {}
        }
        assert!(self.classes.iter().all(|class| class.members.len() <= class.maximum as usize), "over the maximum");
    }

    /// Runs without further failures until nothing is left to do.
    fn settle(&mut self) {
        self.in_flight.clear();
        for _ in 0..60 {
            self.tell_claims();
            self.decide();
            for step in std::mem::take(&mut self.in_flight) {
                self.land(step);
            }
            for class in &mut self.classes {
                class.may_create = true;
                class.is_failing = false;
                class.members.retain(|member| member.phase != MemberPhase::Terminating);
                for member in class.members.iter_mut().filter(|member| member.phase == MemberPhase::Creating) {
                    member.phase = MemberPhase::Ready;
                }
            }
        }
        assert_eq!(decide(&self.classes, &self.claims).moves, []);
    }
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() })]

    #[test]
    fn pools_keep_their_rules_through_failures_crashes_and_late_writes(
        sizes in [(0..4u32, 1..6u32), (0..4u32, 1..6u32)],
        events in prop::collection::vec((0..18u8, 0..1000usize), 0..300),
    ) {
        let classes = sizes.map(|(minimum, maximum)| Class { minimum, maximum, may_create: true, ..Class::default() });
        let mut world = World { classes: classes.to_vec(), ..World::default() };
        for (what, which) in events {
            world.happen(what, which);
        }
        world.settle();
        for (index, class) in world.classes.iter().enumerate() {
            let assigned = class.members.iter().filter(|member| member.claim.is_some()).count() as u32;
            prop_assert_eq!(class.unassigned(MemberPhase::Ready).count() as u32, class.minimum.min(class.maximum - assigned));
            prop_assert!(class.unassigned(MemberPhase::Ready).all(|member| !member.is_outdated));
            let is_awaited = world.claims.iter().any(|claim| claim.member.is_none() && claim.classes.contains(&index));
            prop_assert!(!is_awaited || assigned == class.maximum);
        }
        for class in &mut world.classes {
            class.is_deleted = true;
        }
        world.settle();
        prop_assert_eq!(world.members().count(), world.claims.iter().filter(|claim| claim.member.is_some()).count());
        world.claims.clear();
        world.settle();
        prop_assert_eq!(world.members().count(), 0);
    }
}

#[test]
fn idle_members_are_replaced_one_at_a_time_and_claimed_ones_are_left() {
    for maximum in [4, 9] {
        let old = |slot: u32| Member {
            uid: format!("old {slot}"),
            slot,
            phase: MemberPhase::Ready,
            claim: (slot == 0).then(|| "claim".to_owned()),
            is_outdated: true,
        };
        let class =
            Class { minimum: 3, maximum, may_create: true, members: (0..4).map(old).collect(), ..Class::default() };
        let claims = vec![Claim { uid: "claim".to_owned(), classes: vec![0], member: Some("old 0".to_owned()) }];
        let mut world = World { classes: vec![class], claims, ..World::default() };
        for what in [10, 13, 13, 10, 13, 6, 4].into_iter().cycle().take(100) {
            world.happen(what, 0);
            let class = &world.classes[0];
            assert!(class.unassigned(MemberPhase::Creating).count() <= 1);
            assert!(class.unassigned(MemberPhase::Ready).count() >= if maximum == 4 { 2 } else { 3 });
        }
        let outdated: Vec<&str> = world.classes[0]
            .members
            .iter()
            .filter(|member| member.is_outdated)
            .map(|member| member.uid.as_str())
            .collect();
        assert_eq!(outdated, ["old 0"]);
    }
}
