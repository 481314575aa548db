// Vector types, and the operations that need no intrinsics. The includer defines kLanes.
#pragma once

namespace s4ext::cpu {
namespace {

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));

// Adding this rounds a small float to an integer, which is then the sum's low bits.
constexpr float kRounder = 0x1.8p23f;

template <class Vector>
S4EXT_INLINE Vector load_vector(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
S4EXT_INLINE void store_vector(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

S4EXT_INLINE Floats splat(float value) { return value - Floats{}; }

S4EXT_INLINE float to_float(float value) { return value; }
S4EXT_INLINE float to_float(Bf16 value) {
  return std::bit_cast<float>(uint32_t{static_cast<uint16_t>(value)} << 16);
}

template <int... kLane>
S4EXT_INLINE Ints lane_numbers(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}

constexpr auto kAllLanes = std::make_integer_sequence<int, kLanes>{};

// `value` in the first `count` lanes and `rest` in the others.
S4EXT_INLINE Floats first_lanes(Floats value, int count, float rest) {
  return lane_numbers(kAllLanes) < count ? value : splat(rest);
}

// How many of a vector's lanes lie before the end, `remaining` elements from its start.
S4EXT_INLINE int lanes_within(int64_t remaining) {
  return static_cast<int>(remaining < 0 ? 0 : remaining < kLanes ? remaining : kLanes);
}

#ifdef __clang__
#define S4EXT_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define S4EXT_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Ints{__VA_ARGS__})
#endif

// Interleaves the lanes of `a` and `b`, from lane `kFrom` on.
template <int kFrom, int... kLane>
S4EXT_INLINE Words zip(Words a, Words b, std::integer_sequence<int, kLane...>) {
  return S4EXT_SHUFFLE(a, b, (kFrom + kLane / 2 + kLane % 2 * kLanes)...);
}

template <int kDistance, int... kLane>
S4EXT_INLINE Floats swap_lanes(Floats v, std::integer_sequence<int, kLane...>) {
  return S4EXT_SHUFFLE(v, v, (kLane ^ kDistance)...);
}

// The sum of all lanes, in every lane.
template <int kDistance = kLanes / 2>
S4EXT_INLINE Floats sum_lanes(Floats v) {
  v += swap_lanes<kDistance>(v, kAllLanes);
  if constexpr (kDistance > 1) v = sum_lanes<kDistance / 2>(v);
  return v;
}

S4EXT_INLINE void transpose(Words (&rows)[kLanes]) {
  S4EXT_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    Words zipped[kLanes];
    S4EXT_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2], kAllLanes);
      zipped[2 * i + 1] = zip<kLanes / 2>(rows[i], rows[i + kLanes / 2], kAllLanes);
    }
    S4EXT_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

// Rounds to the nearest bf16, ties to even, into the low half of each word.
S4EXT_INLINE Words round_to_bf16(Floats v) {
  const Words bits = (Words)v;
  return v == v ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Words{} + 0x7fc0;
}

}  // namespace
}  // namespace s4ext::cpu
