PYTHON ?= python3
VENV ?= .venv
# Installed first, so that nothing else chooses the build. For another: make demo TORCH="torch --index-url ..."
TORCH ?= torch
BIN = $(VENV)/bin
# pip compiles nothing, so that only the modules that are imported are compiled, once.
unexport PYTHONDONTWRITEBYTECODE
OLDEST = torch==2.16.0 lightning==2.6.6 pytorch-lightning==2.6.6 torchmetrics==1.9.0

.PHONY: demo test lint chromium bench test-oldest label-studio

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

test: lint chromium
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For the review page's tests, which skip without it.
chromium:
	@test -n "$$CHROMIUM" || command -v chromium || command -v chromium-browser || \
	if test "$$(id -u)" = 0 && command -v apt-get; then apt-get update -qq && apt-get install -y -qq chromium >/dev/null; \
	else echo "Install Chromium, or set CHROMIUM to its path, to run the browser tests."; fi

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/kernels.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/identity.py
	$(BIN)/python benchmarks/review_page.py

# The oldest versions that pyproject.toml admits.
test-oldest:
	$(PYTHON) -m venv $(VENV)-oldest
	$(VENV)-oldest/bin/pip install -q $(OLDEST) -e ".[dev]"
	$(VENV)-oldest/bin/pytest -n auto --maxprocesses 4 --dist worksteal

# A round trip through a real Label Studio server on loopback. The libraries that it pins have no builds for later Pythons.
LABEL_STUDIO_PYTHON ?= python3.13
label-studio: $(VENV)/.dev
	$(LABEL_STUDIO_PYTHON) -m venv $(VENV)-label-studio
	$(VENV)-label-studio/bin/pip install -q label-studio
	LABEL_STUDIO=$(abspath $(VENV)-label-studio/bin/label-studio) $(BIN)/pytest tests/review/test_label_studio_server.py

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile $(TORCH)
	@touch $@

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: $(VENV)/.torch pyproject.toml
	$(BIN)/pip install -q --no-compile -e ".[$*]"
	@touch $@
