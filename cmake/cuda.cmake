# Adds the CUDA kernels to `_kernels`: machine code for sm_80 and sm_90, and PTX for newer cards.
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

file(GLOB cuda_sources CONFIGURE_DEPENDS "${S4EXT_CSRC}/cuda/*.cu")
add_library(cuda_kernels OBJECT ${cuda_sources})
set_target_properties(cuda_kernels PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
target_link_libraries(_kernels PRIVATE cuda_kernels)
target_compile_definitions(_kernels PRIVATE S4EXT_WITH_CUDA)
# Fused multiply-adds are explicit, so that fused and separate kernels round alike.
target_compile_options(cuda_kernels PRIVATE --fmad=false)
