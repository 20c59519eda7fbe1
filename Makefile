# Each target first installs what it lacks, and says so; WEFT_NO_INSTALL=1 lists it instead.
# Builds go to ${XDG_CACHE_HOME:-~/.cache}/weft/target, unless CARGO_TARGET_DIR is set.
# `make demo CARGO_FLAGS=--no-default-features` does without the RDMA libraries.

.PHONY: build demo demo-job test crashes soak lint memcheck bench scorecard fuzz dashboards reference deb fleet image

build:
	@tests/build $(CARGO_FLAGS)

demo: build
	@tests/demo

demo-job: build
	@tests/demo-job

test:
	@tests/run

# WEFT_CRASH_SEED gives other moments.
crashes:
	@WEFT_CRASH_ROUNDS=200 RUST_TEST_NOCAPTURE=1 tests/run cargo store::crashes::
	@WEFT_CRASH_ROUNDS=200 RUST_TEST_NOCAPTURE=1 tests/run cargo store::messages::

# Ten minutes on sockets and the fabric, then a shorter run on Soft-RoCE: see tests/README.md.
SOAK_SECONDS ?= 600
soak:
	@WEFT_SOAK_SECONDS=$(SOAK_SECONDS) tests/run soak
	@WEFT_SOAK_SECONDS=$$(($(SOAK_SECONDS) / 5)) tests/run roce soak::
	@WEFT_SOAK_SECONDS=$(SOAK_SECONDS) tests/run roce bound_again_and_again

lint:
	@tests/lint

memcheck:
	@tests/memcheck

# The package goes to dist/.
deb:
	@tests/setup deb
	@tests/build --release $(CARGO_FLAGS)
	@. tests/env.sh && deploy/debian/build "$$CARGO_TARGET_DIR/release" dist

# make fleet NODES='gpu001 gpu002': see docs/deploy.md.
FLEET ?= $(HOME)/.config/weft/fleet
fleet:
	@test -n "$(NODES)" || { echo "Name the nodes: make fleet NODES='gpu001 gpu002'" >&2; exit 2; }
	@$(MAKE) --no-print-directory deb
	@deploy/rollout "$$(ls -t dist/weft_*.deb | head -n 1)" "$(FLEET)" $(NODES)

# IMAGE_TOOL can be podman or docker too.
IMAGE ?= localhost/weft
IMAGE_TOOL ?= buildah
image:
	@[ $(IMAGE_TOOL) != buildah ] || tests/setup buildah
	$(IMAGE_TOOL) build --file deploy/container/Containerfile --tag $(IMAGE) $(IMAGE_FLAGS) .

reference: build
	@. tests/env.sh && "$$CARGO_TARGET_DIR/debug/weftd" --reference docs/reference
	@tests/setup python
	@tests/reference/limits.py

dashboards:
	@tests/setup npm
	@npm --prefix dashboards/src run --silent build

# `make bench ROWS="tcp-latency udp"` runs only those rows.
bench:
	@tests/bench/run $(ROWS)

# `make scorecard ROWS="port-loss job-"` runs only those rows: see docs/scorecard.md.
scorecard:
	@tests/scorecard/run $(ROWS)

# Five minutes for each target. `make fuzz TARGETS="frames mads" FUZZ_SECONDS=30` does less.
fuzz:
	@tests/fuzz/run $(TARGETS)
