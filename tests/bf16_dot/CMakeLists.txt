cmake_minimum_required(VERSION 3.25)
project(s4ext_bf16_dot LANGUAGES CXX)

include(../../cmake/common.cmake)
set(CMAKE_CXX_FLAGS_RELEASE -O1)
s4ext_add_operators(bf16_dot s4ext_bf16_dot)
target_sources(bf16_dot PRIVATE kernels.cpp)
target_compile_options(bf16_dot PRIVATE -ffp-contract=off)
