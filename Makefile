PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALLED := .venv/installed
DATA ?= data

.PHONY: install demo real tensorboard test test-gpu lint typecheck bench bench-gpu ci

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev,export,gradients,launchers,mlflow,pretrained,wandb]"
	touch $@

demo: install
	$(BIN)/python -m mtlspeech.train -m net=sref3,sprop3,wsprop4 feat=mspec,mfcc

real: install
	$(BIN)/python -m mtlspeech.download timit-sample "$(DATA)"
	$(BIN)/python -m mtlspeech.download emodb "$(DATA)"
	$(BIN)/python -m mtlspeech.train phoneme.root="$(DATA)/timit-sample" emotion=emodb emotion.root="$(DATA)/emodb"

tensorboard: install
	$(BIN)/tensorboard --logdir outputs

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

test-gpu: install
	$(BIN)/python -m pytest tests/gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo

typecheck: install
	$(BIN)/mypy

bench: install
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.features
	$(BIN)/python -m benchmarks.commands $(if $(wildcard $(DATA)/timit-sample),--data "$(DATA)")
	$(if $(wildcard $(DATA)/hillenbrand),$(BIN)/python -m benchmarks.vowels "$(DATA)/hillenbrand")

bench-gpu: install
	$(BIN)/python -m benchmarks.gpu

ci: lint typecheck test
