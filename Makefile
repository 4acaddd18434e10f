# Every target does its own set-up, in .venv/ and build/. It needs a C compiler and Python 3.10+.
#   make demo       a real-sized prefill on this machine's best path
#   make llama      the llama.cpp plug-in, in build-llama/
#   make test       the test suite; ARGS go to pytest
#   make sanitize   the same under AddressSanitizer and UndefinedBehaviorSanitizer
#   make tsan       concurrent callers under ThreadSanitizer; ARGS are a seed and a number of rounds
#   make sweep      hf.patch on every causal LM that transformers can build; ARGS go to pytest
#   make bench      the benchmark; ARGS go to `python -m bench`
#   make peers      installs torch, transformers and onnxruntime for the tests and the benchmark
#   make newest     the tests of hf.patch on the last transformers that is allowed
#   make lint       formatters in check mode, linters and the type checker
#   make interface  adds what is new in the public interface to tests/project/interface.txt
#   make aarch64    the portable path cross-compiled and run under qemu-user; ARGS go to pytest
# They build for this machine's GPUs, and `demo` and `llama` only for its ISAs.
# OPTIONS go to `meson setup`, as in OPTIONS=-Dgpus=90a.
# ONEDNN is a prefix that holds oneDNN 3, such as a conda environment.
# LLAMA_CPP is llama.cpp's source folder. `llama` needs it, and `lint` checks more with it.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
COMMA := ,
C_FILES = $(shell find include common cpu cuda plugins bench tests examples -name '*.[ch]')
CUDA_FILES = $(shell find cuda bench -name '*.cu*')
TIDIED_FILES = $(filter-out tests/llama_cpp/% $(if $(LLAMA_CPP),,plugins/%),$(filter %.c,$(C_FILES)))
EMULATION_OPTION = $(if $(findstring -Demulation,$(OPTIONS)),,-Demulation=true)
NATIVE_OPTION = $(if $(findstring -Disas,$(OPTIONS)),,-Disas=native)
LLAMA_OPTION = $(if $(LLAMA_CPP),-Dllama_cpp="$$(realpath -m "$(patsubst ~/%,$(HOME)/%,$(LLAMA_CPP))")")
ONEDNN_OPTION = $(if $(ONEDNN),-Donednn_prefix="$(abspath $(ONEDNN))")
# conda's oneDNN needs its own libstdc++, which must come before NumPy brings in the system's.
ONEDNN_RUNTIME = $(if $(ONEDNN),$(wildcard $(abspath $(ONEDNN))/lib/libstdc++.so.6))
preload = $(if $(strip $1),LD_PRELOAD="$(strip $1)")

# $(call build,folder,options[,target]) and $(call python,folder)
# `meson configure` clears the last llama.cpp. Unlike `setup`, it accepts a folder older than the option.
build = [ ! -e $1/build.ninja ] || meson configure $1 -Dllama_cpp= >/dev/null; \
	meson setup --reconfigure $1 -Ddevelopment=true -Dgpus=native -Disas=all $(ONEDNN_OPTION) $(OPTIONS) $2 \
	>$1.log || { cat $1.log; exit 1; }; \
	sed -n '/^  Building/,/^$$/p' $1.log; rm $1.log; \
	echo '  Give such options to make as OPTIONS="-Disas=avx2".'; meson compile -C $1 $3
python = TILEWRIGHT_LIBRARY="$(CURDIR)/$1" PYTHONPATH="$(CURDIR)/python" "$(BIN)/python"

.PHONY: demo llama test sanitize tsan sweep bench peers newest lint interface aarch64 library test-library clean
.PRECIOUS: .venv/has-%
.NOTPARALLEL:

demo: .venv/has-demo
	@$(call build,build,$(NATIVE_OPTION))
	@$(call python,build) -m bench.demo

llama: .venv/has-demo
	$(if $(LLAMA_CPP),,$(error Name llama.cpp's source folder: make llama LLAMA_CPP=FOLDER))
	@$(call build,build-llama,$(NATIVE_OPTION) $(LLAMA_OPTION) -Ddevelopment=false -Dcuda=disabled)
	@echo 'Run llama.cpp with LD_PRELOAD=$(CURDIR)/build-llama/plugins/llama_cpp/libtilewright_llama_loader.so'

bench: library
	$(if $(and $(findstring exp2,$(ARGS)),$(wildcard build/libtilewright_cuda.so)),meson compile -C build exp2)
	@$(call preload,$(abspath $(PRELOAD)) $(ONEDNN_RUNTIME)) $(call python,build) -m bench $(ARGS)

test: test-library .venv/has-test
	$(call preload,$(ONEDNN_RUNTIME)) $(call python,build) -m pytest $(ARGS)

# Python itself is not instrumented, so the runtime is preloaded and its leaks are not ours.
sanitize: .venv/has-test
	@$(call build,build-sanitize,$(EMULATION_OPTION) -Dcuda=disabled -Db_sanitize=address$(COMMA)undefined -Db_lundef=false \
		-Doptimization=1 -Dc_args="-g1 -fno-sanitize-recover=all")
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $(or $(ONEDNN_RUNTIME),$$($(CC) -print-file-name=libstdc++.so.6))" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		$(call python,build-sanitize) -m pytest --capture=sys -m "not toolchain and not long" $(ARGS)

# The portable kernels do, since threads share work alike on every ISA. The planted races show that
# the sanitizer sees into regions and spinning teams.
STRESS = OMP_WAIT_POLICY=passive TSAN_OPTIONS=halt_on_error=1 build-tsan/tests/fuzz/stress
tsan: .venv/has-demo
	@$(call build,build-tsan,-Db_sanitize=thread -Doptimization=1 -Dc_args=-g1 -Dopenmp=enabled \
		-Disas= -Demulation=false -Dcuda=disabled -Donednn=disabled,stress)
	for place in team spinning callers; do \
		$(STRESS) race $$place 2>&1 | grep 'SUMMARY.*data race.* contest' || exit 1; done
	$(STRESS) $(or $(ARGS),1 100)

sweep: test-library .venv/has-test peers
	$(call preload,$(ONEDNN_RUNTIME)) $(call python,build) -m pytest tests/hf/test_sweep.py --all-models $(ARGS)

# Of a kernel's eight builds, these three include every header between them.
export LINTED_BUILDS := import json, re, sys; json.dump([build for build in json.load(sys.stdin) \
	if not re.search("-DTW_ISA=(?!(avx2|amx|amx_emulated) )", build["command"])], sys.stdout)

# The packaged clang-tidy has no omp.h and cannot read gcc's.
lint: test-library .venv/has-lint
	@"$(BIN)/clang-format" --dry-run --Werror $(C_FILES) $(CUDA_FILES)
	@mkdir -p build/lint && cp "$$(find /usr/lib/llvm* -name omp.h | head -n 1)" build/lint
	@"$(BIN)/python" -c "$$LINTED_BUILDS" <build/compile_commands.json >build/lint/compile_commands.json
	@echo $(TIDIED_FILES) | xargs -n 1 -P "$$(nproc)" "$(BIN)/clang-tidy" --quiet -p build/lint \
		--extra-arg=-isystem"$(CURDIR)/build/lint" \
		$(addprefix --extra-arg=,-Xclang -analyzer-config -Xclang max-nodes=20000)
	"$(BIN)/ruff" format --check
	"$(BIN)/ruff" check
	"$(BIN)/mypy"

interface: library .venv/has-test .venv/has-peers
	@$(call python,build) -m tests.project.interface

aarch64: library
	@$(call build,build-aarch64,--cross-file tests/aarch64.ini -Dcuda=disabled -Dhwloc=disabled -Donednn=disabled)
	tests/aarch64.sh build build-aarch64 $(ARGS)

peers: .venv/has-peers

newest: test-library .venv/has-test peers
	rm .venv/has-peers
	"$(BIN)/python" -m pip install --quiet --group newest
	$(call python,build) -m pytest tests/hf --ignore tests/hf/test_packed.py --ignore tests/hf/test_real.py $(ARGS)

library: .venv/has-demo
	@$(call build,build)

test-library: .venv/has-demo
	@$(call build,build,$(EMULATION_OPTION) $(LLAMA_OPTION))

.venv/has-pip:
	$(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet "pip>=25.1"
	@touch $@

.venv/has-%: pyproject.toml .venv/has-pip
	"$(BIN)/python" -m pip install --quiet --group $*
	@touch $@

clean:
	rm -rf build build-sanitize build-tsan build-aarch64 build-onednn build-llama build-host .venv
