"""The cases that are meant to end in the kernel, by reason, and those that are promoted afresh before they end.

Each word is a shell pattern for case names, which may end in `:tcp` or `:unix`. Every other case must still be promoted
at its end. A listed case that stays promoted fails, and so does a pattern that matches no case, so the list holds only
what is true.
"""

from fnmatch import fnmatchcase

DEMOTIONS = {
    "the peer does not answer the handshake, or cannot be checked":
        "peer_without_launcher peer_without_a_user_map peer_in_a_network_namespace privileges_dropped_before "
        "promoter_killed_*_after_setuid",
    "only the kernel has the feature":
        "signal_driven* urgent_* peek_offset credentials_* low_water_* io_uring_* read_by_getsockopt "
        "filter_attached_* zero_copy_receive_*",
    "the kernel splices faster than a ring":
        "splice_by_habit",
    "a seccomp filter could kill the process for the library's calls":
        "seccomp_*",
    "the program needs the library's descriptors":
        "limit_before_promotion table_filled_by_* highest_numbers",
    "rings may take only a share of the address space":
        "rings_leave_address_space",
    "a second process uses the socket at the same time, or has shut it down":
        "fork_with_the_child_alive* clone_without_thread_storage shutdown_by_a_child shared_log "
        "forked_holder_with_a_full_table* mishap_second_copy_*",
    "a program that is not launched gets the socket":
        "exec_static* exec_cleared_* many_arguments_through_execle relayed_* [ib]*_peer_to_static* "
        "mishap_bytes_read_* mishap_two_* mishap_many_* mishap_spawned_* mishap_receiver_* "
        "unlaunched_with_* static_by_system_* one_shot_stays_spent_after_*handing_over privileges_dropped_after:tcp",
    "an idle socket left its family while relatives that nobody counts could hold it":
        "dormant_passed_on_by_a_child",
    "the socket becomes standard error, which the loader and libc's fatal errors write to unseen":
        "standard_streams*",
    "a thread was cancelled in a send to the kernel, which leaves the count of bytes unknown":
        "cancelled_in_send*",
    "only the kernel can keep this use of epoll":
        "epoll_in_a_child epoll_nested epoll_outlives_the_number close_races_epoll_ctl exclusive* many_sets "
        "epoll_between_fork_and_exec_* epoll_passed_to_a_program* null_event_list bad_event_list_* "
        "epoll_changed_for_a_child daemon* one_shot_stays_spent_after_child",
}

# These may end in the kernel as well, when their peer is on another host.
BETWEEN_HOSTS = {
    "the end of either direction takes both off the gateway":
        "remaining_bytes_asked_* shut_for_reading shutdown_wakes_writer splice_between_sockets many_readers "
        "wait_all send_many",
    "two waiters need the doorbell":
        "dormant_through_* dormant_made_inheritable_* epoll_two_sets handler_switches_context_for_good_* "
        "mishap_limit_reached_* helper_started_by_* cancelled_* moved_to_a_high_number_* one_signal_ends_*",
    "hundreds of writes in a row take the kernel":
        "cork_set_before",
}

# The image finishes its part of a call before any signal handler runs, so it loses no count.
ONLY_IF_PRELOADED = "cancelled_in_send*"

# Another holder takes its turn in these, so the last proof follows a new warm-up.
AFRESH = (
    "fork_before_promotion* fork_after_promotion* forked_holder_* fork_handlers_* handler_forks_* "
    "mishap_exec_fails_* mode_is_shared exec_dynamic* shell_by_* many_arguments_through_* pass_the_socket* "
    "[ib]*_peer_to_dynamic* [ib]*_peer_to_entered* [ib]*_peer_to_rights* "
    "epoll_added_for_a_child")


def is_afresh(name: str, transport: str) -> bool:
    return any(matches(pattern, name, transport) for pattern in AFRESH.split())


def reason(name: str, transport: str, is_preloaded: bool) -> str | None:
    """Why a case is meant to end in the kernel, if it is."""
    if not is_preloaded and any(matches(pattern, name, transport) for pattern in ONLY_IF_PRELOADED.split()):
        return None
    return next((why for why, patterns in DEMOTIONS.items() for pattern in patterns.split()
                 if matches(pattern, name, transport)), None)


def may_stay_between_hosts(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for patterns in BETWEEN_HOSTS.values() for pattern in patterns.split())


def stale(runs: list[tuple[str, str]]) -> list[str]:
    """The patterns that match none of these names and transports."""
    return [pattern for patterns in (*DEMOTIONS.values(), *BETWEEN_HOSTS.values(), AFRESH)
            for pattern in patterns.split()
            if not any(matches(pattern, *run) for run in runs)]


def matches(pattern: str, name: str, transport: str) -> bool:
    return fnmatchcase(f"{name}:{transport}" if ":" in pattern else name, pattern)
