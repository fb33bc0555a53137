PYTHON_VERSION := $(file < .python-version)
BIN := .venv/bin
PIP := $(BIN)/pip --disable-pip-version-check
SOURCES := $(shell find core actors jobs serve integrations studies -type f -not -path '*/__pycache__/*' | sort)

EXTRAS ?= [vllm]

.PHONY: install install-dev demo wheel lock test test-unit lint

# The strict editable install links each file, so it is repeated whenever the list of files changes.
# Bytecode is compiled here, since PYTHONDONTWRITEBYTECODE would make every worker process compile the package.
install: .venv/.runtime-dependencies
	@test -d build && echo '$(SOURCES)' | cmp -s - .venv/.sources || { \
		$(PIP) install -qq --no-deps --no-build-isolation -e . --config-settings editable_mode=strict && \
		echo '$(SOURCES)' > .venv/.sources; }
	@$(BIN)/python -m compileall -qq build/__editable__*

install-dev: .venv/.dev-dependencies install

# An existing environment is replaced only if it has another Python version.
.venv/.python-$(PYTHON_VERSION):
	@scripts/find-python $(BIN)/python >/dev/null 2>&1 && $(BIN)/python -m ensurepip --default-pip >/dev/null || \
		{ interpreter=$$(scripts/find-python $(PYTHON)) && "$$interpreter" -m venv --clear .venv; }
	@touch $@

.venv/.runtime-dependencies: requirements.txt .venv/.python-$(PYTHON_VERSION)
	$(call install_requirements,$<)

.venv/.dev-dependencies: requirements-dev.txt .venv/.python-$(PYTHON_VERSION)
	$(call install_requirements,$<)
	@touch .venv/.runtime-dependencies

# The files list every transitive dependency. Bytecode is compiled on all cores; some packages ship invalid modules.
define install_requirements
	$(PIP) install -qq --no-compile --no-deps -r $(1)
	@$(BIN)/python -W ignore -m compileall -qq -j0 .venv/lib || true
	@touch $@
endef

demo: install
	$(BIN)/shotcaller compare --pool sample:tickets-pool.csv --queries sample:tickets-queries.csv \
		--input ticket --output queue --seeds 2 --out runs/demo-$$(date +%Y%m%d-%H%M%S)

# What cluster/runtime-env.yaml ships. A fixed date keeps the hash, and so Ray's environment, while the code is the same.
wheel: install
	rm -rf dist build/lib
	SOURCE_DATE_EPOCH=315532800 $(PIP) wheel -qq --no-deps --no-build-isolation -w dist .
	printf 'shotcaller%s @ file://$${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/%s#sha256=%s\n' '$(EXTRAS)' \
		"$$(basename dist/*.whl)" "$$($(PIP) hash dist/*.whl | sed -n 's/.*sha256://p')" > dist/requirements.txt
	sed "s/WHEEL_HASH/$$(sed 's/.*sha256=//' dist/requirements.txt)/" serve/config.yaml > build/serve.yaml

# Pins the latest releases that pyproject.toml admits. The runtime file is a subset of the development file.
LOCK := $(BIN)/uv pip compile -q --python $(BIN)/python --universal --upgrade --no-annotate \
	--custom-compile-command 'make lock' pyproject.toml
# Without these, the resolver selects obsolete releases because they have no upper bound on numpy and dateutil.
LOWER_BOUNDS := 'numba>=0.68' 'pytablewriter>=1.2'
lock:
	printf '%s\n' $(LOWER_BOUNDS) | $(LOCK) --constraints - \
		$(addprefix --extra ,dev datasets dspy langchain lm-eval openai papers) -o requirements-dev.txt
	$(LOCK) --constraints requirements-dev.txt -o requirements.txt

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy -p shotcaller

# The slowest files start first, so that both processes finish together.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder tests/ray tests/integration tests/unit

test-unit: install-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 tests/unit
