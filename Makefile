PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-quick test-slow test-lowest test-new-slurm test-node lint bytecode bench soak fuzz lock clean

demo: .venv/.runtime
	$(BIN)/gpuvigil demo

test: lint bytecode .tools/.cluster
	scripts/install-system.sh
	$(BIN)/pytest -n 4 --dist loadgroup -m 'not slow'

# What does not fit in CI's 12 minutes on two cores.
test-slow: bytecode .tools/.cluster
	scripts/install-system.sh
	$(BIN)/pytest -n 3 --dist loadgroup -m slow $(ARGS)

# Decisions, parsers and controllers. Other tests start processes, and take five times as long.
QUICK := $(addprefix tests/,core formats config storage controllers platforms/kubernetes)
SLOWER := *simulation.py *test_field_cases.py *test_real_pages.py *test_rejection.py
test-quick: lint bytecode
	$(BIN)/pytest -n auto $(QUICK) $(foreach it,$(SLOWER),--ignore-glob='$(it)') $(ARGS)

# The tests that need no cluster, with the lowest version of each dependency that we allow.
test-lowest: bytecode .tools/.cluster .tools/.lowest
	scripts/install-system.sh
	PYTHONPATH=$(CURDIR)/.tools/lowest $(BIN)/pytest -n 4 --dist loadgroup \
		--ignore tests/cluster --ignore tests/slurm --ignore tests/deploy $(ARGS)

# The Slurm tests, on the version that Debian's next release has.
test-new-slurm: bytecode .tools/.slurm
	scripts/install-system.sh
	PATH=$(CURDIR)/.tools/slurm/bin:$$PATH $(BIN)/pytest -n 3 --dist loadgroup tests/slurm $(ARGS)

# The units and the chart on a real kernel, systemd and kubelet, in a virtual machine. Needs root.
test-node: bytecode .tools/.node
	$(BIN)/pytest tests/vm --timeout=1800 $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Under PYTHONDONTWRITEBYTECODE, each of the many processes would compile the source anew.
bytecode: .venv/.dev
	$(BIN)/python -m compileall -q src

bench: bytecode .tools/.cluster
	$(BIN)/python -m bench

soak: bytecode .tools/.cluster
	$(BIN)/python -m soak $(ARGS)

fuzz: .venv/.dev .venv/.fuzz
	$(BIN)/python -m fuzz $(ARGS)

# Needs uv. Unlike uv.lock, these files name no package index, so they work behind any mirror.
COMPILE := uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header
lock:
	$(COMPILE) pyproject.toml --all-extras --group dev -o requirements/dev.lock
	$(COMPILE) pyproject.toml --all-extras -c requirements/dev.lock --no-annotate -o requirements/runtime.lock
	$(COMPILE) pyproject.toml --all-extras --resolution lowest-direct --no-annotate -o requirements/lowest.lock
	@# 3.1 has no wheel for Python 3.11.
	echo 'atheris<3.1' | $(COMPILE) - --no-annotate -o requirements/fuzz.lock

clean:
	rm -rf .venv .tools .*_cache .hypothesis .fuzz .soak gpuvigil-demo*

.tools/.cluster: scripts/install-cluster.sh | .venv/.dev
	$<
	@touch $@

.tools/.node: scripts/install-node.sh | .tools/.cluster
	$<
	@touch $@

.tools/.slurm: scripts/install-slurm.sh
	$<
	@touch $@

.tools/.lowest: requirements/lowest.lock | .venv/.dev
	rm -rf .tools/lowest
	$(BIN)/pip install --quiet --require-hashes --no-warn-conflicts --target .tools/lowest -r $<
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gpuvigil needs Python 3.11 or newer: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.%: requirements/%.lock pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --require-hashes -r $<
	$(BIN)/pip install --quiet --no-deps --editable .
	@touch $@
