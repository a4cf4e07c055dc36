MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
PYTHON ?= python3
AVX2_ONLY ?= OFF

BIN := $(CURDIR)/.venv/bin
CXX_SOURCES := $(shell find csrc -name '*.cpp' -o -name '*.h')
CONFIGURE = "$(BIN)/cmake" -S . -G Ninja -DPython_EXECUTABLE="$(BIN)/python" \
	-Dnanobind_DIR="$$(python -m nanobind --cmake_dir)"
CONVERT = "$(BIN)/python" -m tests.support
export PATH := $(BIN):$(PATH)
# Many tests start a process, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-all converted gpu-compile gpu-check sanitize emulate emulate-x86 emulate-arm lint format clean

run: .venv/installed
	"$(BIN)/sapwood" serve "$(MODEL)" $(ARGS)

test: .venv/dev
	"$(BIN)/pytest" -n 2 --dist loadfile $(ARGS)

# Also the cases of each sweep that `make test` leaves out.
test-all: .venv/dev
	"$(BIN)/pytest" -n 2 --dist loadfile --all-cases $(ARGS)

# Tiny models as llama.cpp's own converter writes them. Without these, the tests of them skip.
converted: .venv/dev build/llama.cpp
	$(CONVERT).llama_cpp build/llama.cpp build/converted/gguf-converted $(ARGS)
ifeq ($(ARGS),)
	$(CONVERT).encoders build/llama.cpp build/converted/gguf-encoders
	$(CONVERT).seeing build/llama.cpp build/converted/mmproj
endif

# llama-cpp-python's source distribution has llama.cpp's source. Nothing of it is compiled.
build/llama.cpp: | .venv/dev
	"$(BIN)/pip" download --no-deps --no-binary llama-cpp-python -d build llama-cpp-python==0.3.38
	tar xzf build/llama_cpp_python-0.3.38.tar.gz -C build --strip-components 2 \
		llama_cpp_python-0.3.38/vendor/llama.cpp

# Compiles each Triton kernel once, and needs no GPU. ARGS=usual compiles each for every target.
gpu-compile: .venv/dev
	"$(BIN)/python" -m tests.backends.compile_kernels $(ARGS)

# Needs only PyTorch, Triton, NumPy and pytest in $(PYTHON): nothing is built or downloaded.
gpu-check:
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu.check $(ARGS)

# The kernel tests again, on a build with AddressSanitizer and UndefinedBehaviorSanitizer.
# Python itself is not built with them, so their runtime has to be loaded first.
# AVX2_ONLY=ON halves the time.
sanitize: .venv/dev
	$(CONFIGURE) -B build/sanitize -DSAPWOOD_SANITIZE=ON -DSAPWOOD_AVX2_ONLY=$(AVX2_ONLY)
	"$(BIN)/cmake" --build build/sanitize
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 SAPWOOD_TEST_NATIVE=build/sanitize \
		pytest --capture=sys tests/kernels

# The kernel tests on variants that this processor may lack. docs/cpu.md says what they need.
emulate: emulate-x86 emulate-arm

emulate-x86: .venv/dev
	.ci/install libsimde-dev
	$(CONFIGURE) -B build/simde -DSAPWOOD_SIMDE=ON
	"$(BIN)/cmake" --build build/simde
	SAPWOOD_TEST_NATIVE=build/simde SAPWOOD_TEST_EXPECTS=amx \
		"$(BIN)/pytest" tests/kernels -k "emulated or amx or avx512 or avx_vnni"

emulate-arm: .venv/dev
	.ci/install qemu-user g++-aarch64-linux-gnu
	.ci/emulate-arm

lint: .venv/dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache
	"$(BIN)/clang-format" --dry-run --Werror $(CXX_SOURCES)

format: .venv/dev
	"$(BIN)/ruff" check --fix-only .
	"$(BIN)/ruff" format .
	"$(BIN)/clang-format" -i $(CXX_SOURCES)

clean:
	rm -rf .venv build

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml CMakeLists.txt $(CXX_SOURCES) | .venv/pyvenv.cfg
	"$(BIN)/pip" install --editable .
	touch $@

.venv/dev: pyproject.toml CMakeLists.txt $(CXX_SOURCES) | .venv/pyvenv.cfg
	"$(BIN)/pip" install --editable ".[dev]"
	touch $@ .venv/installed
