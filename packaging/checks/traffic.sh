# shellcheck shell=sh
# Loads whose replies are known, and the kernel's count of what they sent over loopback.
# Source this in a network namespace of your own, from a folder for its files.

fail() {
    printf 'FAILED: %s\n' "$*" >&2
    exit 1
}

# eventually COMMAND...: waits until it succeeds.
eventually() {
    for _ in $(seq 600); do
        if "$@" >/dev/null 2>&1; then return; fi
        sleep 0.1
    done
    fail "this never succeeded: $*"
}

# Writes 4,000 lines of about 1 KB, each after its number.
values() {
    awk 'BEGIN { for (n = 1; n <= 4000; n++) { printf "%d ", n; for (i = 0; i < 125; i++) printf "%08d", n * i; print "" } }'
}

# Writes the files `requests` and `expected` for redis-cli.
redis_load() {
    values | awk '{ print "SET key" $1, $2 } END { for (n = 1; n <= NR; n++) print "GET key" n }' >requests
    { values | sed 's/.*/OK/' && values | cut -d' ' -f2; } >expected
}

# Counts in the namespace of the process `network_of`, if that is set.
loopback_bytes() {
    awk -F'[: ]+' '$2 == "lo" { print $3 }' "/proc/${network_of:-self}/net/dev"
}

# expect promoted|kernel WHAT CLIENT...: the client turns `requests` into `expected`, and its bytes go that way.
expect() {
    way=$1 what=$2
    shift 2
    before=$(loopback_bytes)
    timeout 120 "$@" <requests >replies || fail "$what: the client failed"
    carried=$(($(loopback_bytes) - before))
    cmp replies expected || fail "$what: the replies are wrong"
    payload=$(cat requests expected | wc -c)
    echo "$way: $what: $carried bytes on loopback for a payload of $payload"
    case $way in
    promoted) [ "$carried" -lt $((payload / 4)) ] ;;
    kernel) [ "$carried" -ge "$payload" ] ;;
    *) false ;;
    esac || fail "$what: expected '$way'"
}
