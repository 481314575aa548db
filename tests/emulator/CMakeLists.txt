# The CUDA kernels, compiled for the host as torch.ops.s4ext_emulated. __init__.py drives this file.
cmake_minimum_required(VERSION 3.25)
project(s4ext_emulator LANGUAGES CXX)

option(S4EXT_SANITIZE "Build with ASan and UBSan" OFF)
include(../../cmake/common.cmake)
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
set(CMAKE_CXX_FLAGS_RELEASE -O0)  # the rest runs once a launch, and compiles faster so

file(GLOB kernels CONFIGURE_DEPENDS "${S4EXT_CSRC}/cuda/*.cu")
set(checked ${kernels} broken_kernels.cpp memory.cpp)
set(hot fiber.cpp instructions.cpp races.cpp simt.cpp)
s4ext_add_operators(emulated s4ext_emulated)
target_sources(emulated PRIVATE ${checked} ${hot} control.cpp devices.cpp runtime.cpp)
# include/ comes first, so that its cuda/ptx.h replaces the real one.
target_include_directories(emulated BEFORE PRIVATE include .)
target_compile_options(emulated PRIVATE -ffp-contract=off -Wno-unknown-pragmas)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(emulated PRIVATE -mavx2 -mfma -mf16c -fcf-protection=none)
endif()
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
set_source_files_properties(${checked} PROPERTIES COMPILE_OPTIONS -O1)
set_source_files_properties(${hot} PROPERTIES COMPILE_OPTIONS -O3)

if(S4EXT_SANITIZE)
  # Every access of a kernel is made in its own code or in memory.cpp.
  set_source_files_properties(${checked} PROPERTIES COMPILE_OPTIONS "${sanitizers};-Og;-g1")
  target_link_options(emulated PRIVATE ${sanitizers})
endif()
