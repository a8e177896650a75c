MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
# A command to run the tests under, such as one that cuts off the network.
SANDBOX ?=
# The GPUs that `make gpu-kit` compiles for.
TARGETS ?= sm_90

.PHONY: serve test check lint gpu-kit

serve: .venv/installed
	.venv/bin/shardserve serve $(MODEL) $(ARGS)

test: .venv/installed
	.venv/bin/python -m tests.support.reference
	.venv/bin/python -m compileall -q deployments engine_worker gpu_kit tests
	$(SANDBOX) .venv/bin/pytest --numprocesses 2 --dist loadfile $(ARGS)

check: lint
	SHARDSERVE_TEST_CACHE=$(CURDIR)/.venv/test-cache $(SANDBOX) .venv/bin/pytest --numprocesses 2 --dist loadfile \
		-m "not ray and not real_model" $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

gpu-kit: .venv/installed
	.venv/bin/python -m gpu_kit.building dist/shardserve-gpu-kit.tar.xz $(TARGETS)

.venv/installed: pyproject.toml $(wildcard native/*)
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --editable ".[dev]"
	touch $@
