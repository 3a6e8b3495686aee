"""The cases that are meant to end in the kernel, by reason.

Each word is a shell pattern for case names, which may end in `:tcp` or `:unix`. Every other case must still be promoted
at its end. A listed case that stays promoted fails, and so does a pattern that matches no case, so the list holds only
what is true.
"""

from fnmatch import fnmatchcase

DEMOTIONS = {
    "the peer does not answer the handshake, or cannot be checked":
        "peer_without_launcher peer_without_a_user_map peer_in_a_network_namespace privileges_dropped_before",
    "only the kernel has the feature":
        "signal_driven* urgent_* peek_offset credentials_* low_water_* io_uring_* read_by_getsockopt",
    "a seccomp filter could kill the process for the library's calls":
        "seccomp_*",
    "the program needs the library's descriptors":
        "limit_before_promotion table_filled_by_* poll_at_the_descriptor_limit highest_numbers",
    "a second process uses the socket":
        "fork_before_promotion* fork_after_promotion* fork_with_the_child_alive* forked_holder_* fork_handlers_* "
        "clone_without_thread_storage shutdown_by_a_child shared_log daemon* one_shot_stays_spent_after_child "
        "handler_forks_*",
    "another program gets the socket":
        "exec_* shell_by_* many_arguments_through_* pass_the_socket* relayed_* [ib]*_peer_to_dynamic* "
        "[ib]*_peer_to_static* [ib]*_peer_to_rights* "
        "one_shot_stays_spent_after_*handing_over privileges_dropped_after:tcp",
    "the socket becomes standard error, which the loader and libc's fatal errors write to unseen":
        "standard_streams*",
    "a thread was cancelled in a send to the kernel, which leaves the count of bytes unknown":
        "cancelled_in_send*",
    "only the kernel can keep this use of epoll":
        "epoll_in_a_child epoll_nested epoll_outlives_the_number close_races_epoll_ctl exclusive* many_sets "
        "epoll_between_fork_and_exec_* epoll_*_for_a_child epoll_passed_to_a_program* null_event_list "
        "bad_event_list_*",
}


def reason(name: str, transport: str) -> str | None:
    """Why a case is meant to end in the kernel, if it is."""
    return next((why for why, patterns in DEMOTIONS.items() for pattern in patterns.split()
                 if matches(pattern, name, transport)), None)


def stale(runs: list[tuple[str, str]]) -> list[str]:
    """The patterns that match none of these names and transports."""
    return [pattern for patterns in DEMOTIONS.values() for pattern in patterns.split()
            if not any(matches(pattern, *run) for run in runs)]


def matches(pattern: str, name: str, transport: str) -> bool:
    return fnmatchcase(f"{name}:{transport}" if ":" in pattern else name, pattern)
