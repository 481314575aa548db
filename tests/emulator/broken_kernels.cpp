// Small kernels that each break one rule, to show that the emulator's checks fire.
#include <map>
#include <stdexcept>

#include "cuda/launch.h"

namespace s4ext::cuda {
namespace {

using Kernel = void (*)(float*);

constexpr int kUsualBytes = 4096;
Shared own_word(unsigned stride) { return shared_memory() + thread_index() * stride; }

const std::map<std::string, Kernel> kKernels = {
    {"empty", [](float*) {}},
    {"misaligned global load", [](float* data) { load_global(data + 1); }},
    {"misaligned global store", [](float* data) { store_global(data + 2, {}); }},
    {"misaligned copy", [](float* data) { copy_async(own_word(16), data + 1, 16); }},
    {"oversized copy", [](float* data) { copy_async(own_word(16), data, 18); }},
    {"abandoned copy", [](float* data) { copy_async(own_word(16), data, 16); }},
    {"misaligned ldmatrix", [](float*) { load_matrices(own_word(8)); }},
    {"shared overrun", [](float*) { store_shared_word(shared_memory() + kUsualBytes, 0); }},
    {"global overrun", [](float* data) { load_global(data + 64); }},
    {"signed overflow", [](float* data) { data[0] = int(thread_index()) * (1 << 30); }},
    {"divergent shuffle",
     [](float*) {
       if (thread_index() % 2) shuffle_xor(0, 1);
     }},
    {"divergent barrier",
     [](float*) {
       if (thread_index() < kWarp) block_barrier();
     }},
    {"unwritten shared",
     [](float* data) { data[thread_index()] = float_of(load_shared(own_word(16)).word[0]); }},
    {"racing counter",
     [](float* data) {
       const Element turn = load_shared_element(shared_memory()) + 1;  // the poison is -1
       store_shared_element(shared_memory(), turn);
       data[thread_index()] = turn;
     }},
    {"word stride 1", [](float*) { store_shared_word(own_word(4), 0); }},
    {"word stride 2", [](float*) { store_shared_word(own_word(8), 0); }},
    {"ldmatrix stride 64", [](float*) { load_matrices(own_word(64)); }},
};

}  // namespace

// Returns the error, or an empty string. `data` holds 64 floats.
extern "C" [[gnu::visibility("default")]] const char* simt_run_broken(const char* name, float* data,
                                                                      unsigned blocks,
                                                                      unsigned threads,
                                                                      int shared_bytes,
                                                                      int opt_in) {
  static std::string error;
  try {
    const Kernel kernel = kKernels.at(name);
    if (opt_in > 0) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, opt_in),
            "opt in");
    }
    const cudaLaunchConfig_t config{blocks, threads, size_t(shared_bytes), simt::stream()};
    check(cudaLaunchKernelEx(&config, kernel, data), "launch");
    error.clear();
  } catch (const std::exception& failure) {
    error = failure.what();
  }
  return error.c_str();
}

}  // namespace s4ext::cuda
