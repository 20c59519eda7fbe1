# shellcheck shell=bash
# What the two demos share. They source it from the top of the checkout.
. tests/env.sh

PATH=$CARGO_TARGET_DIR/debug:$PATH
# These would change what weftd and weftctl do. The last is tests/setup's own.
for name in "${!WEFT_@}"; do [ "$name" = WEFT_NO_INSTALL ] || unset "$name"; done
bold='' cyan='' plain=''
if [ -t 1 ] && [ -z "${NO_COLOR:-}" ]; then bold=$'\e[1m' cyan=$'\e[36m' plain=$'\e[0m'; fi

die() { echo "${0##*/}: $*" >&2; exit 1; }
step() { printf '\n%s== %s%s\n' "$bold" "$*" "$plain"; }

# prompt HOST WORD...: prints a command as it would be typed.
prompt() {
    local word line=
    for word in "${@:2}"; do
        if [[ $word == *[[:space:][]* ]]; then line+=" '$word'"; else line+=" $word"; fi
    done
    printf '%s%s$%s%s\n' "$cyan" "$1" "$line" "$plain"
}

# await WHAT COMMAND...
await() {
    local deadline=$((SECONDS + 120))
    until "${@:2}" >/dev/null 2>&1; do
        [ $SECONDS -lt $deadline ] || die "gave up waiting for $1"
        sleep "${await_interval:-0.1}"
    done
}

make_key() { (umask 077 && echo "1 $(head -c 32 /dev/urandom | base64)" >cluster.key); }

# await_diagnosis START WEFTCTL-ARGUMENT...: asks until weft names a cause, and leaves that answer in the
# file `answer`. It must be the only cause, and its first line must begin with START.
await_diagnosis() {
    local causes
    await_interval=1 await "a diagnosis" names_a_cause "${@:2}"
    cat answer
    causes=$(grep -E '^[a-z]+\.[a-z_]+: ' answer)
    [[ $causes == "$1"* && $causes != *$'\n'* ]] || die "the diagnosis should have been $1"
}

names_a_cause() {
    ! weftctl "$@" >answer 2>&1 && grep -qE '^[a-z]+\.[a-z_]+: ' answer
}

# Ends the script's background jobs, and shows the logs in $work if it has failed.
clean_up() {
    local status=$? running
    mapfile -t running < <(jobs -p)
    [ ${#running[@]} = 0 ] || kill "${running[@]}" 2>/dev/null || true
    wait
    # A signal's status is over 128, and is no failure to explain.
    if [ $status -gt 0 ] && [ $status -le 128 ]; then tail -v -n 20 "$work"/*.log >&2 || true; fi
    rm -rf "$work"
}

enter_new_folder() {
    [ -x "$CARGO_TARGET_DIR/debug/weftd" ] || die "weftd is not built: run make ${0##*/}"
    work=$(mktemp -d)
    trap clean_up EXIT
    trap 'exit 130' INT
    trap 'exit 143' TERM
    cd "$work" || exit
}
