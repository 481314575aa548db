# Builds two modules into S4EXT_OUTPUT_DIR: `_space` (the enumerator, pybind11) and `_kernels`
# (torch operators on LibTorch's stable ABI). setup.py drives this file.
cmake_minimum_required(VERSION 3.25)
project(s4ext LANGUAGES CXX)

set(S4EXT_OUTPUT_DIR "${PROJECT_SOURCE_DIR}/s4ext" CACHE PATH "Where the modules go")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${S4EXT_OUTPUT_DIR}")
include(cmake/common.cmake)

find_package(pybind11 CONFIG REQUIRED)
file(GLOB space_sources CONFIGURE_DEPENDS csrc/space/*.cpp csrc/bindings/space_*.cpp)
pybind11_add_module(_space NO_EXTRAS ${space_sources})

s4ext_add_operators(_kernels s4ext)
target_sources(_kernels PRIVATE csrc/bindings/devices.cpp csrc/bindings/cpu_operators.cpp
                                csrc/bindings/training_operators.cpp)
s4ext_add_cpu_kernels(_kernels)

if(CMAKE_CUDA_COMPILER)
  include(cmake/cuda.cmake)
endif()
