# Settings and targets shared by the product's build and the tests' builds.
set(S4EXT_CSRC "${CMAKE_CURRENT_LIST_DIR}/../csrc")
set(S4EXT_TORCH_DIR "" CACHE PATH "The folder of the torch package")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories("${S4EXT_CSRC}")
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

# A library that registers the operators as torch.ops.<namespace>. The caller adds the kernels and
# a source file that implements bindings/devices.h.
function(s4ext_add_operators target namespace)
  set(sources arguments.cpp operators.cpp program.cpp registry.cpp)
  list(TRANSFORM sources PREPEND "${S4EXT_CSRC}/bindings/")
  add_library(${target} MODULE ${sources})
  set_target_properties(${target} PROPERTIES PREFIX "" SUFFIX ".so" SKIP_BUILD_RPATH ON)
  target_include_directories(${target} SYSTEM PRIVATE "${S4EXT_TORCH_DIR}/include")
  target_compile_definitions(${target} PRIVATE S4EXT_NAMESPACE=${namespace}
                                               TORCH_TARGET_VERSION=0x020a000000000000)
  target_link_directories(${target} PRIVATE "${S4EXT_TORCH_DIR}/lib")
  target_link_libraries(${target} PRIVATE torch_cpu ${CMAKE_DL_LIBS})
endfunction()

# One source file for each instruction set; cpu/dispatch.cpp chooses among them at run time.
function(s4ext_add_cpu_kernels target)
  set(cpu "${S4EXT_CSRC}/cpu")
  set(sets portable)
  set(int8_sets portable)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND sets avx2 avx512 avx512_bf16)
    list(APPEND int8_sets avx2 avx_vnni avx512_vnni avx512_bf16)
  endif()
  set(sources "${cpu}/dispatch.cpp")
  foreach(name IN LISTS sets)
    list(APPEND sources "${cpu}/isa_${name}.cpp" "${cpu}/training/isa_${name}.cpp")
  endforeach()
  foreach(name IN LISTS int8_sets)
    list(APPEND sources "${cpu}/int8/isa_${name}.cpp")
  endforeach()
  # Fused multiply-adds are explicit, so that no two copies of a loop round differently.
  set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS
                                                    "-ffp-contract=off;-fno-math-errno")
  target_sources(${target} PRIVATE ${sources})
endfunction()
