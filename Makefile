# Each target first installs what it lacks, and says so; WEFT_NO_INSTALL=1 lists it instead.
# Builds go to ${XDG_CACHE_HOME:-~/.cache}/weft/target, unless CARGO_TARGET_DIR is set.
# `make demo CARGO_FLAGS=--no-default-features` does without the RDMA libraries.

.PHONY: build demo test lint bench dashboards

build:
	@tests/build $(CARGO_FLAGS)

demo: build
	@tests/demo

test:
	@tests/run

lint:
	@tests/lint

dashboards:
	@tests/setup npm
	@npm --prefix dashboards/src run --silent build

bench:
	@tests/build --release
	@. tests/env.sh && tests/bench/footprint "$$CARGO_TARGET_DIR/release"
	@. tests/env.sh && tests/bench/paths "$$CARGO_TARGET_DIR/release"
	@. tests/env.sh && tests/bench/connections "$$CARGO_TARGET_DIR/release" sockets
	@. tests/env.sh && tests/setup roce && tests/bench/connections "$$CARGO_TARGET_DIR/release" verbs
	@. tests/env.sh && tests/bench/telemetry "$$CARGO_TARGET_DIR/release"
	@. tests/env.sh && cargo bench --quiet --locked -p weft-protocol --bench messaging
