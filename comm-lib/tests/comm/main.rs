//! comm-lib through its public API.
//!
//! The scenarios are written once, for any backend. `on_tcp` runs them on threads. `on_gpu` is
//! ignored: `tests/gpu/comm.py` runs it in four processes on real NCCL.

mod conformance;
mod ending;
mod failures;
mod faults;
#[cfg(feature = "nccl")]
mod gpu;
mod rendezvous;
#[cfg(feature = "nccl")]
mod stand_in;
mod support;
mod tcp;

macro_rules! scenarios {
    ($($module:ident::$name:ident,)*) => {
        mod on_tcp {
            $(#[test]
            fn $name() {
                crate::support::on_threads(4, crate::$module::$name);
            })*
        }

        #[cfg(feature = "nccl")]
        mod on_gpu {
            $(#[test]
            #[ignore = "needs a GPU and a launcher"]
            fn $name() {
                crate::$module::$name(&crate::gpu::job());
            })*
        }
    };
}

scenarios! {
    conformance::every_collective_works_on_every_type,
    conformance::every_collective_works_on_every_length,
    conformance::every_reduction_works,
    conformance::a_group_sends_and_receives_at_once,
    conformance::started_calls_run_in_order_while_the_program_goes_on,
    conformance::splits_are_ordered_by_key_and_independent,
    conformance::bad_arguments_are_refused_and_nothing_is_lost,
    conformance::the_recorder_keeps_the_latest_operations_with_their_times,
    failures::a_timeout_says_who_joined_and_all_ranks_dump,
    failures::a_rank_that_misses_the_first_collective_hangs_nobody,
    failures::a_receive_that_times_out_names_its_peer,
    failures::a_failure_ends_only_its_own_group,
    failures::the_survivors_shrink_after_an_abort,
    failures::the_survivors_shrink_without_an_abort,
    failures::an_abort_frees_the_other_ranks,
    failures::a_panic_frees_the_other_ranks,
    failures::a_nan_is_named_and_reaches_nobody,
    failures::only_what_is_sent_is_checked_for_nan,
    faults::a_delay_fires_as_often_as_asked_and_changes_no_result,
    faults::a_stall_times_out_with_every_rank_joined,
    faults::a_skipped_call_does_nothing,
    faults::an_injected_nan_travels_and_leaves_the_input_alone,
}
