// Token merging in three launches, with no shared memory and no atomics: find each even token's
// partner, list the best pairs by rank, and move every token to its new place.
#include <cmath>

#include "cuda/families.h"
#include "cuda/tiles.h"

namespace s4ext::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kEvensPerWarp = 8;
constexpr int kChunk = 4 * kVector;  // the channels that a quad loads at once

S4EXT_DEVICE int64_t global_thread() { return int64_t{block_index()} * kThreads + thread_index(); }

// Zeros for a token past the end of its half.
S4EXT_DEVICE Vector load_key(const MergeParams& p, unsigned image, Half half, int index,
                             int column) {
  const bool exists = index < half.count;
  return load_partial(p.keys.token(image, half.first + 2 * (exists ? index : 0)) + column,
                      exists ? p.head_dim - column : 0);
}

template <class Type>
S4EXT_DEVICE float add_squares(const Vector& vector, float sum) {
  float values[kVector];
  unpack<Type>(vector, values);
#pragma unroll
  for (float value : values) sum = fmaf(value, value, sum);
  return sum;
}

S4EXT_DEVICE float inverse_length(float squares) {
  return fast_rsqrt(fmaxf(squares, kShortestKey * kShortestKey));
}

struct Partner {
  float score = -INFINITY;
  int odd = 0;

  S4EXT_DEVICE void consider(float other_score, int other) {
    if (other_score > score || (other_score == score && other < odd))
      score = other_score, odd = other;
  }
};

// A warp takes 8 even tokens, as the columns of a product whose rows are 16 odd tokens at a time.
// The order of a sum's terms is free, so a lane's vectors serve as its fragments just as they lie.
template <class Type>
__global__ void __launch_bounds__(kThreads) partner_kernel(const __grid_constant__ MergeParams p) {
  const int warps = (p.evens.count + kEvensPerWarp - 1) / kEvensPerWarp;
  const int64_t warp = global_thread() / kWarp, image = warp / warps;
  if (image >= p.images) return;
  const int first = int(warp - image * warps) * kEvensPerWarp, quad = quad_index();

  Partner best[2];  // for even tokens `first + 2 * member` and the next
  for (int odd = quad; odd - quad < p.odds.count; odd += kStep) {
    float dots[4] = {}, squares[2] = {};
    for (int chunk = 0; chunk < p.head_dim; chunk += kChunk) {
      const int column = chunk + quad_member() * kVector;
      const Vector top = load_key(p, image, p.odds, odd, column);
      const Vector bottom = load_key(p, image, p.odds, odd + 8, column);
      const Vector even = load_key(p, image, p.evens, first + quad, column);
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        Type::mma(dots, {{top.word[i], bottom.word[i], top.word[i + 1], bottom.word[i + 1]}},
                  even.word[i], even.word[i + 1]);
      }
      squares[0] = add_squares<Type>(top, squares[0]);
      squares[1] = add_squares<Type>(bottom, squares[1]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = squares[half];
      sum += shuffle_xor(sum, 1);
      sum += shuffle_xor(sum, 2);
      if (odd + 8 * half >= p.odds.count) continue;
      best[0].consider(dots[2 * half] * inverse_length(sum), odd + 8 * half);
      best[1].consider(dots[2 * half + 1] * inverse_length(sum), odd + 8 * half);
    }
  }
#pragma unroll
  for (Partner& own : best) {
#pragma unroll
    for (int mask = 4; mask < kWarp; mask *= 2) {
      const float score = shuffle_xor(own.score, mask);
      own.consider(score, int(shuffle_xor(float(own.odd), mask)));
    }
  }

  const int even = first + 2 * quad_member();
  if (quad != 0 || even >= p.evens.count) return;
  Vector pair;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    float squares = 0;
    for (int column = 0; column < p.head_dim; column += kVector) {
      squares = add_squares<Type>(load_key(p, image, p.evens, even + i, column), squares);
    }
    // fmaxf drops a NaN. What fills the last pair comes last even among equals.
    const float cosine = fmaxf(best[i].score * inverse_length(squares), kBelowAnyCosine);
    pair.word[2 * i] = bits_of(even + i < p.evens.count ? cosine : kBelowAnyCosine);
    pair.word[2 * i + 1] = best[i].odd;
  }
  store_global(p.partners + image * p.pairs + even / 2, pair);
}

// A thread ranks two even tokens. No two ranks are equal, so each entry of `merges` is written
// once.
__global__ void __launch_bounds__(kThreads) rank_kernel(const __grid_constant__ MergeParams p) {
  const int64_t image = global_thread() / p.pairs;
  if (image >= p.images) return;
  const int pair = int(global_thread() - image * p.pairs);
  const Vector* partners = p.partners + image * p.pairs;
  const Vector own = load_global(partners + pair);
  int ranks[2] = {};
  for (int other = 0; other < p.pairs; ++other) {
    const Vector others = load_global(partners + other);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float mine = float_of(own.word[i / 2 * 2]), theirs = float_of(others.word[i % 2 * 2]);
      ranks[i / 2] += theirs > mine || (theirs == mine && 2 * other + i % 2 < 2 * pair + i / 2);
    }
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (ranks[i] >= p.count) continue;
    const auto from = uint32_t(p.evens.first + 2 * (2 * pair + i));
    const auto into = uint32_t(p.odds.first + 2 * own.word[2 * i + 1]);
    store_global(p.merges + image * p.count + ranks[i], {{from, into, 0, 0}});
  }
}

// A thread takes one vector of one token, and adds those that merge into it in the order of rank.
template <class Type>
__global__ void __launch_bounds__(kThreads) merge_kernel(const __grid_constant__ MergeParams p) {
  const int per_row = (p.width + kVector - 1) / kVector;
  const int64_t row = global_thread() / per_row, image = row / p.tokens;
  if (image >= p.images) return;
  const int token = int(row - image * p.tokens);
  const int column = int(global_thread() - row * per_row) * kVector, count = p.width - column;

  Vector result = load_partial(p.x.token(image, token) + column, count);
  float total = p.sizes.of<Type>(image, token), sums[kVector], values[kVector];
  unpack<Type>(result, sums);
#pragma unroll
  for (float& sum : sums) sum *= total;
  bool is_alone = true;
  int gone_before = 0;
  for (int rank = 0; rank < p.count; ++rank) {
    const Vector merge = load_global(p.merges + image * p.count + rank);
    const int from = merge.word[0], into = merge.word[1];
    if (from == token) return;
    gone_before += from < token;
    if (into != token) continue;
    const float size = p.sizes.of<Type>(image, from);
    unpack<Type>(load_partial(p.x.token(image, from) + column, count), values);
#pragma unroll
    for (int i = 0; i < kVector; ++i) sums[i] = fmaf(values[i], size, sums[i]);
    total += size;
    is_alone = false;
  }
  if (!is_alone) {
#pragma unroll
    for (float& sum : sums) sum *= fast_reciprocal(total);
    result = pack<Type>(sums);
  }

  const int earlier = token % 2 ? p.evens.count - p.count : -gone_before;
  const int place = token < p.prefix ? token : p.prefix + (token - p.prefix) / 2 + earlier;
  const int64_t out_row = image * (p.tokens - p.count) + place;
  store_partial(p.out + out_row * p.width + column, result, count);
  if (column == 0) store_global_element(p.out_sizes + out_row, Element(Type::pack(total, 0)));
}

}  // namespace

void merge_tokens(MergeParams p, const Launcher& launcher) {
  const auto vectors = [&](int64_t each) {
    return reinterpret_cast<Vector*>(launcher.allocate(p.images * each * kVector));
  };
  const auto launch = [&](void (*kernel)(MergeParams), int64_t threads_each) {
    launcher.launch(kernel, ceil_div(p.images * threads_each, kThreads), kThreads, 0, p);
  };
  p.pairs = ceil_div(p.evens.count, 2);
  p.partners = vectors(p.pairs);
  p.merges = vectors(p.count);
  launcher.with_type([&]<class Type>(Type) {
    launch(partner_kernel<Type>, ceil_div(p.evens.count, kEvensPerWarp) * kWarp);
    launch(rank_kernel, p.pairs);
    launch(merge_kernel<Type>, p.tokens * ceil_div(p.width, kVector));
  });
}

}  // namespace s4ext::cuda
