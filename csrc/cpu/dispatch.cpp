#include "cpu/dispatch.h"

#include <atomic>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "cpu/int8/contract.h"
#include "cpu/training/contract.h"

namespace s4ext::cpu {
namespace {

#ifdef __x86_64__
// It differs from AVX2 in int8 alone.
const InstructionSet kAvxVnni = {"avx_vnni", kAvx2.bf16, kAvx2.fp32};

// Many compilers' __builtin_cpu_supports does not know it.
bool has_avx_vnni() {
  unsigned a = 0, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}
#endif

std::vector<const InstructionSet*> detect() {
  std::vector<const InstructionSet*> sets;
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512bf16")) sets.push_back(&kAvx512Bf16);
  if (avx512) sets.push_back(&kAvx512);
  if (avx2 && has_avx_vnni()) sets.push_back(&kAvxVnni);
  if (avx2) sets.push_back(&kAvx2);
#endif
  sets.push_back(&kPortable);
  return sets;
}

std::atomic<const InstructionSet*>& active() {
  static std::atomic<const InstructionSet*> set = supported_instruction_sets().front();
  return set;
}

}  // namespace

const std::vector<const InstructionSet*>& supported_instruction_sets() {
  static const std::vector<const InstructionSet*> sets = detect();
  return sets;
}

const InstructionSet& active_instruction_set() { return *active().load(); }

const TrainingKernels* active_training_kernels(bool bf16) {
#ifdef __x86_64__
  const InstructionSet* set = &active_instruction_set();
  if (bf16 && set == &kAvx512Bf16) return &kAvx512Bf16Training;
  if (!bf16 && (set == &kAvx2 || set == &kAvxVnni)) return &kAvx2Training;
  if (!bf16 && set != &kPortable) return &kAvx512Training;
#endif
  return bf16 ? nullptr : &kPortableTraining;
}

const Int8Kernels& active_int8_kernels() {
#ifdef __x86_64__
  const InstructionSet* set = &active_instruction_set();
  if (__builtin_cpu_supports("avx512vnni")) {
    if (set == &kAvx512Bf16) return kAvx512Bf16Int8;
    if (set == &kAvx512) return kAvx512VnniInt8;
  }
  if (set != &kPortable) return set == &kAvxVnni ? kAvxVnniInt8 : kAvx2Int8;
#endif
  return kPortableInt8;
}

bool select_instruction_set(std::string_view name) {
  for (const InstructionSet* set : supported_instruction_sets()) {
    if (set->name == name) {
      active() = set;
      return true;
    }
  }
  return false;
}

}  // namespace s4ext::cpu
