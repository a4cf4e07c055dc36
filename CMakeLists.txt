cmake_minimum_required(VERSION 3.18...3.31)
project(sapwood LANGUAGES CXX)

option(SAPWOOD_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(SAPWOOD_SIMDE "For tests: emulate every x86 instruction beyond AVX2" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# The source alone decides which operations fuse: that is what keeps the bits the same.
add_library(settings INTERFACE)
target_include_directories(settings INTERFACE csrc)
target_compile_options(settings INTERFACE -ffp-contract=off -fno-math-errno -Wall -Wextra)
if(SAPWOOD_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_definitions(settings INTERFACE SAPWOOD_SANITIZE)
  target_compile_options(settings INTERFACE ${sanitizers} -O1 -g1)
  target_link_options(settings INTERFACE ${sanitizers})
endif()

nanobind_add_module(_native NOMINSIZE
  csrc/bindings.cpp
  csrc/runtime/adapter.cpp
  csrc/runtime/attention.cpp
  csrc/runtime/batch.cpp
  csrc/runtime/causal_conv.cpp
  csrc/runtime/delta_rule.cpp
  csrc/runtime/device.cpp
  csrc/runtime/experts.cpp
  csrc/runtime/matrix.cpp
  csrc/runtime/memory.cpp
  csrc/runtime/ops.cpp
  csrc/runtime/processor.cpp
  csrc/runtime/products.cpp
  csrc/runtime/program.cpp
  csrc/runtime/sampler.cpp
  csrc/runtime/stateful_ops.cpp
  csrc/runtime/thread_pool.cpp
  csrc/runtime/truncation.cpp)
target_link_libraries(_native PRIVATE settings Threads::Threads)
# As one file, the runtime builds in half the time.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(csrc/bindings.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# Compiles the kernels for one instruction set. Nothing else is built with its flags.
function(add_kernels isa)
  add_library(kernels_${isa} OBJECT csrc/kernels/table.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE
    SAPWOOD_ISA=${isa} SAPWOOD_ISA_NAME="${isa}" SAPWOOD_ISA_HEADER="simd/${isa}.h")
  target_compile_options(kernels_${isa} PRIVATE ${ARGN})
  target_link_libraries(kernels_${isa} PRIVATE settings)
  target_link_libraries(_native PRIVATE kernels_${isa})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mtune=skylake-avx512)
  set(vnni_256 -mavxvnni)
  set(vnni_512 -mavx512vnni)
  if(SAPWOOD_SIMDE)
    target_compile_definitions(settings INTERFACE SAPWOOD_SIMDE)
    target_compile_options(settings INTERFACE -O1)
    set(avx512 -Wno-psabi -include ${PROJECT_SOURCE_DIR}/tests/kernels/simde.h)
    set(vnni_256 ${avx512})
    set(vnni_512 "")
  endif()
  add_kernels(avx2 ${avx2} -mtune=znver2)
  add_kernels(avx_vnni ${avx2} ${vnni_256} -mtune=skylake)
  add_kernels(avx512 ${avx2} ${avx512})
  add_kernels(avx512_vnni ${avx2} ${avx512} ${vnni_512})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -march=armv8.2-a+dotprod)
endif()

install(TARGETS _native LIBRARY DESTINATION sapwood/backends/cpu)
