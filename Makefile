PYTHON ?= python3
BIN := .venv/bin
OUT ?= build/gpu-report
BENCHMARKS ?= floors race overheads host memory large_image accuracy formats.speed hybrid.speed frame_sampling batch.clips batch.questions batch.s3 batch.scale batch.memory batch.export overload limits faults.soak
KERNELS := setup.py $(wildcard services/tandem_compute/csrc/*)

# Passed on through the environment, unexpanded, so that any file name or question stays text.
unexport FILE PROMPT
export DEMO_FILE := $(value FILE)
export DEMO_PROMPT := $(value PROMPT)

.PHONY: demo test test-slow test-gpu lint format stubs bench bench-gpu gpu-report
.PHONY: test-versions test-image clients

demo: .venv/installed
	@$(BIN)/python scripts/demo.py

# Three workers keep two cores busy, since some tests mostly wait. Schemathesis is run as a command,
# and its plugin would only slow each worker's start.
PYTEST_IN_PARALLEL := $(BIN)/pytest -q -n 3 --dist loadfile -p no:schemathesis

test: .venv/dev-installed
	$(PYTEST_IN_PARALLEL) -m "not slow" $(ARGS)

test-slow: .venv/dev-installed clients
	$(PYTEST_IN_PARALLEL) -m slow $(ARGS)

test-gpu: .venv/dev-installed
	$(BIN)/pytest -q --confcutdir tests/gpu tests/gpu --require-gpu $(ARGS)

# It takes the compiled kernels from the install, and has environments of its own for the rest.
test-versions: .venv/installed
	$(BIN)/python scripts/test_versions.py $(ARGS)

# On the host's network, which reaches the same package mirrors and needs no bridge.
test-image: .venv/dev-installed
	podman build --network host --tag localhost/tandem-test \
		$(if $(BASE_IMAGE),--build-arg BASE_IMAGE=$(BASE_IMAGE)) $(ARGS) .
	TANDEM_TEST_IMAGE=localhost/tandem-test $(BIN)/pytest -q -rP tests/deploy/test_image.py -k built

lint: .venv/dev-installed
	$(BIN)/python scripts/generate_stubs.py --check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

format: .venv/dev-installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

stubs: .venv/dev-installed
	$(BIN)/python scripts/generate_stubs.py

bench: .venv/dev-installed
	@failed=0; for name in $(BENCHMARKS); do \
		echo "== $$name"; $(BIN)/python -m benchmarks.$$name || failed=1; \
	done; exit $$failed

gpu-report: .venv/dev-installed
	$(BIN)/python -m benchmarks.gpu_report "$(OUT)" $(ARGS)

bench-gpu: .venv/dev-installed
	$(BIN)/python -m benchmarks.gpu_report "$(OUT)" --only speed,profile --require-goals $(ARGS)

# Other projects' clients, for tests/e2e/clients. In .venv, their pins would conflict with Tandem's.
clients: build/clients/installed
build/clients/installed: tests/e2e/clients/requirements.txt
	$(PYTHON) -m venv --clear build/clients
	build/clients/bin/pip install --quiet --disable-pip-version-check --no-deps --requirement $<
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Tandem needs Python 3.11 or later. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/dev-installed: EXTRAS := [dev]
.venv/installed .venv/dev-installed: pyproject.toml constraints.txt $(KERNELS) | $(BIN)/pip
	@echo "Installing Tandem into .venv and compiling its kernels. The first time takes minutes."
	@rm -f services/tandem_compute/native/*.so
	@$(BIN)/pip install --quiet --constraint constraints.txt --editable '.$(EXTRAS)'
	@touch .venv/installed $@
