//! Whose training state may be carried over, and how the outcome is recorded.

use rankwarden_protocol::{Rescue, RescueOrder};

use super::*;

fn failed(cause: Option<Cause>) -> RankEvidence {
    let frames = vec![Frame { file: "train.py".into(), line: 7, ..Frame::default() }];
    let failure = Some(Failure { message: "Error".into(), cause, frames, ..Failure::default() });
    RankEvidence { failure, ..exited(1, Exit::Code(1)) }
}

impl Sim {
    fn rescue_order(&self) -> Option<RescueOrder> {
        self.coordinator.directive(0).rescue
    }

    fn fail_with(&mut self, cause: Option<Cause>) {
        (0..2).for_each(|_| self.second([failed(cause)]));
    }

    fn resume(&mut self, reason: Option<&str>) -> Rescue {
        self.all_empty(self.state().1);
        let attempt = self.state().1;
        let rescue = Rescue {
            attempt,
            step: Some(7),
            steps_lost: Some(0),
            reason: reason.map(Into::into),
            is_discarded: false,
        };
        let launcher = Some(Launcher { attempt, ..Launcher::default() });
        self.send(0, Report { launcher, rescue: Some(rescue.clone()), ..Report::default() });
        self.settle();
        rescue
    }
}

#[test]
fn the_cause_decides_whose_state_is_trusted() {
    for (cause, distrusted, is_refused) in [
        (None, vec![], false),
        (Some(Cause::CudaError), vec![1], false),
        (Some(Cause::GpuFault), vec![1], false),
        (Some(Cause::Nan), vec![], true),
    ] {
        let mut sim = Sim::running();
        assert_eq!(sim.rescue_order(), None);
        sim.fail_with(cause);
        sim.hand_over();
        let order = sim.rescue_order().unwrap();
        assert_eq!((order.attempt, order.is_planned), (1, false), "{cause:?}");
        assert_eq!((order.distrusted_ranks, order.refusal.is_some()), (distrusted, is_refused));
    }
}

#[test]
fn nothing_is_saved_unless_another_attempt_follows() {
    let stopped = |change: fn(&mut Config)| {
        let (mut sim, mut changed) = (Sim::running(), config());
        change(&mut changed);
        sim.coordinator.configure(changed);
        sim.crash();
        assert_eq!(sim.state().0, Phase::Stopping);
        sim.rescue_order().map(|it| it.is_planned)
    };
    assert_eq!(stopped(|it| it.requests.restart = Some("now".into())), Some(true));
    assert_eq!(stopped(|it| it.suspend = true), None);
    assert_eq!(stopped(|it| it.policy.max_restarts = 0), None);
}

#[test]
fn the_outcome_is_added_to_the_incident_that_led_to_the_attempt() {
    let mut sim = Sim::running();
    sim.crash();
    let first = sim.resume(None);
    assert_eq!(sim.incident().rescue.as_ref(), Some(&first));
    let mut requested = config();
    requested.requests.restart = Some("now".into());
    sim.coordinator.configure(requested);
    sim.settle();
    let second = sim.resume(Some("no memory"));
    assert_eq!((&sim.incident().rescue, &sim.record().rescue), (&Some(first), &Some(second)));
}

#[test]
fn an_error_that_follows_a_rescued_state_does_not_fail_the_job_before_its_checkpoint_is_tried() {
    let mut sim = Sim::with(|config| config.policy.max_restarts = 9);
    let mut actions = Vec::new();
    for reason in [None, None, Some("used twice"), Some("used twice")] {
        sim.fail_with(None);
        actions.push(sim.incident().verdict.action);
        sim.resume(reason);
    }
    sim.fail_with(None);
    assert_eq!((actions, sim.incident().verdict.action), (vec![Action::Restart; 4], Action::Fail));
}

#[test]
fn a_restore_that_ends_its_attempt_uses_no_restart_and_no_rule() {
    for (is_discarded, action) in [(true, Action::Restart), (false, Action::Fail)] {
        let mut sim = Sim::with(|config| config.policy.max_restarts = 1);
        sim.crash();
        let rescue = Some(Rescue { is_discarded, ..sim.resume(None) });
        let mut strict = config();
        strict.policy.max_restarts = 1;
        strict.policy.rules = vec![Rule { action: Action::Fail, ..Rule::default() }];
        sim.coordinator.configure(strict);
        let launcher = Some(Launcher { attempt: 2, ..Launcher::default() });
        for _ in 0..2 {
            sim.seconds += 1;
            let (ranks, rescue) = (vec![failed(None)], rescue.clone());
            sim.send(1, Report { launcher, ranks, rescue, ..Report::default() });
            sim.settle();
        }
        let incident = sim.incident();
        assert_eq!((incident.attempt, incident.verdict.action), (2, action));
        assert_eq!(sim.record().history.restarts, 1);
    }
}
