# shellcheck shell=sh
# What the scripts share. They source it from the top of the checkout.

weft_cache=${XDG_CACHE_HOME:-$HOME/.cache}/weft
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-$weft_cache/target}")
PATH=$PATH:$weft_cache/tools/bin:${CARGO_HOME:-$HOME/.cargo}/bin:/usr/sbin:/sbin
# A virtual environment, with weft's wheel installed. That and the other wheels are in wheels/.
WEFT_PYTHON=$weft_cache/python
# A newer UCX than Debian's, for the benchmarks.
WEFT_UCX=$weft_cache/ucx
export CARGO_TARGET_DIR PATH WEFT_PYTHON WEFT_UCX

# Cargo gives the crates of every checkout the same names in a target folder, and judges them by
# their files' times alone. So it can take another checkout's build for this one's.
claim_target() {
    [ "$(cat "$CARGO_TARGET_DIR/checkout" 2>/dev/null)" != "$(pwd -P)" ] || return 0
    if [ -d "$CARGO_TARGET_DIR" ]; then
        cargo clean --quiet --workspace && cargo clean --quiet --workspace --release || return
    else
        # Cargo marks a target folder as a cache only if it makes the folder itself.
        mkdir -p "$CARGO_TARGET_DIR"
        echo 'Signature: 8a477f597d28d172789f06886806bc55' >"$CARGO_TARGET_DIR/CACHEDIR.TAG"
    fi
    pwd -P >"$CARGO_TARGET_DIR/checkout"
}
