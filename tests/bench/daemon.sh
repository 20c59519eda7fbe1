# shellcheck shell=bash
# What the benchmarks share: one weftd at a time, and figures against budgets. $1 holds the programs.
export LC_ALL=C
unset "${!WEFT_@}"

PATIENCE_SECONDS=30

programs=$(realpath "$1")
# Not /tmp, which is often in memory, where a commit costs nothing.
work=$(mktemp -d -p "${TMPDIR:-/var/tmp}" weft-bench.XXXXXX)
pid=
trap '[ -z "$pid" ] || { kill -KILL "$pid" && wait "$pid"; } 2>/dev/null || true; rm -rf "$work"' EXIT
mkfifo "$work/log"

fail() {
    echo "${0##*/}: $1" >&2
    exit 1
}

weftctl() {
    "$programs/weftctl" --server "unix:$work/weftd.sock" "$@"
}

# get PATH: prints the HTTP response. Builtins alone, so that starting a client is not measured.
get() {
    local http line
    exec {http}<>"/dev/tcp/127.0.0.1/$http_port"
    printf 'GET %s HTTP/1.0\r\n\r\n' "$1" >&"$http"
    while read -r -t "$PATIENCE_SECONDS" line <&"$http"; do echo "$line"; done
    exec {http}<&-
}

is_ready() {
    local status
    get /readyz >"$work/response"
    read -r _ status _ <"$work/response"
    [ "$status" = 200 ]
}

# start STATE [FLAG...]: sets `pid`, and `ready_us` to how long /readyz took.
start() {
    local began=${EPOCHREALTIME/./} deadline=$((SECONDS + PATIENCE_SECONDS)) line='' said=''
    "$programs/weftd" --state-dir "$work/$1" --grpc "unix:$work/weftd.sock" --http 127.0.0.1:0 \
        "${@:2}" 2>"$work/log" &
    pid=$!
    exec {log}<"$work/log"
    until [[ $line =~ HTTP\ on\ 127\.0\.0\.1:([0-9]+) ]]; do
        read -r -t "$PATIENCE_SECONDS" line <&"$log" || fail "weftd did not start:$said"
        said+=$'\n'$line
    done
    http_port=${BASH_REMATCH[1]}
    until is_ready; do
        [ "$SECONDS" -lt "$deadline" ] || fail "weftd did not become ready"
    done
    # shellcheck disable=SC2034 # for the benchmarks
    ready_us=$((${EPOCHREALTIME/./} - began))
}

stop() {
    kill -TERM "$pid"
    wait "$pid" || fail "weftd exited with status $?"
    pid=
    exec {log}<&-
}

# memory_mib FIELD: VmRSS for now, VmHWM for the peak.
memory_mib() {
    awk -v field="$1:" '$1 == field { print $2 / 1024 }' "/proc/$pid/status"
}

median() {
    printf '%s\n' "$@" | sort -n | awk '{ v[NR] = $1 } END { print v[int((NR + 1) / 2)] }'
}

verdict=0
# report WHAT VALUE UNIT [BUDGET]
report() {
    awk -v what="$1" -v value="$2" -v unit="$3" -v budget="${4:-}" 'BEGIN {
        printf "%-48s %7.2f %-4s", what, value, unit
        over = budget != "" && value > budget
        print budget == "" ? "" : sprintf(" budget %4s  %s", budget, over ? "OVER" : "ok")
        exit over
    }' || verdict=1
}

finish() {
    exit "$verdict"
}
