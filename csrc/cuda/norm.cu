// Layer normalisation on its own, or on the way to int8. A team of eight lanes takes a row and
// reads it three times, the later two from L1. For a mean over a group, a block measures 32 rows
// at a time, and then each thread adds one vector of those rows in order.
#include "cuda/families.h"
#include "cuda/row_norm.h"

namespace s4ext::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTeams = kThreads / kTeam;

template <class Type>
S4EXT_DEVICE Moments measure(const Element* row, bool exists, const NormParams& p) {
  Moments moments[1];
  measure_rows<Type>(
      [&](int, int column) { return load_partial(row + column, exists ? p.width - column : 0); },
      p.width, p.norm, moments);
  return moments[0];
}

template <class Type>
S4EXT_DEVICE Affine<Type> affine_at(int column, const NormParams& p) {
  return {load_partial(p.norm.weight + column, p.width - column),
          load_partial(p.norm.bias + column, p.width - column)};
}

template <class Type>
__global__ void __launch_bounds__(kThreads) row_norm_kernel(const __grid_constant__ NormParams p) {
  const int64_t row = int64_t{block_index()} * kTeams + team_index();
  const Element* x = p.x + row * p.group_ld;
  const Moments moments = measure<Type>(x, row < p.groups, p);
  if (row >= p.groups) return;
  for (int column = team_column(); column < p.width; column += kTeamColumns) {
    const int count = p.width - column;
    store_partial(p.out + row * p.out_ld + column,
                  affine_at<Type>(column, p).apply(load_partial(x + column, count), moments),
                  count);
  }
}

template <class Type>
__global__ void __launch_bounds__(kThreads)
    quantise_kernel(const __grid_constant__ QuantiseParams params) {
  const NormParams& p = params.rows;
  const int64_t row = int64_t{block_index()} * kTeams + team_index();
  const bool exists = row < p.groups;
  const Element* x = p.x + row * p.group_ld;
  const Moments moments = p.norm.weight ? measure<Type>(x, exists, p) : Moments{};
#pragma unroll 1
  for (int group = 0; group < params.to.codes.groups; ++group) {
    GroupShare<kTeam> share{};
#pragma unroll
    for (int v = 0; v < share.kVectors; ++v) {
      const int column = group * kGroup + share.column(v);
      if (!exists || column >= p.width) continue;
      Vector inputs = load_partial(x + column, p.width - column);
      float factors[kVector];
      const float* from = params.to.factors + column;
      unpack_floats(load_global(from), load_global(from + 4), factors);
      if (p.norm.weight) inputs = affine_at<Type>(column, p).apply(inputs, moments);
      share.template set<Type>(v, inputs, factors);
    }
    share.store(params.to, group, row, exists);
  }
}

template <class Type>
__global__ void __launch_bounds__(kThreads) mean_norm_kernel(const __grid_constant__ NormParams p) {
  const Element* group = p.x + block_index() * p.group_ld;
  const auto moments_at = [](int row) { return shared_memory() + row * int{sizeof(Vector)}; };
  for (int first_column = 0; first_column < p.width; first_column += kThreads * kVector) {
    const int column = first_column + thread_index() * kVector, count = p.width - column;
    float sums[kVector] = {}, total = 0;
    for (int first_row = 0; first_row < p.group_rows; first_row += kTeams) {
      const Element* x = group + first_row * p.ld;
      const int rows = rows_within(p.group_rows - first_row, kTeams);
      const Moments own = measure<Type>(x + team_index() * p.ld, team_index() < rows, p);
      if (team_column() == 0) {
        store_shared(moments_at(team_index()),
                     {{bits_of(own.mean), bits_of(own.inverse_deviation), 0, 0}});
      }
      block_barrier();
      for (int row = 0; row < rows && count > 0; ++row) {
        const Vector stored = load_shared(moments_at(row));
        const Moments moments{float_of(stored.word[0]), float_of(stored.word[1])};
        float values[kVector];
        unpack<Type>(load_partial(x + row * p.ld + column, count), values);
        const float size = p.sizes.of<Type>(block_index(), first_row + row);
        total += size;
#pragma unroll
        for (int i = 0; i < kVector; ++i)
          sums[i] = fmaf(moments.standardise(values[i]), size, sums[i]);
      }
      block_barrier();
    }
    const Affine<Type> affine = affine_at<Type>(column, p);
    const float share = fast_reciprocal(total);
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      sums[i] = fmaf(sums[i] * share, affine.weight[i], affine.bias[i]);
    }
    store_partial(p.out + block_index() * p.out_ld + column, pack<Type>(sums), count);
  }
}

// With no norm, a thread adds one vector of a group's rows.
template <class Type>
__global__ void __launch_bounds__(kThreads) mean_kernel(const __grid_constant__ NormParams p) {
  const int64_t index = int64_t{block_index()} * kThreads + thread_index();
  const int per_row = (p.width + kVector - 1) / kVector;
  const int64_t group = index / per_row;
  if (group >= p.groups) return;
  const int column = int(index - group * per_row) * kVector, count = p.width - column;
  float sums[kVector] = {}, values[kVector], total = 0;
  for (int row = 0; row < p.group_rows; ++row) {
    unpack<Type>(load_partial(p.x + group * p.group_ld + row * p.ld + column, count), values);
    const float size = p.sizes.of<Type>(group, row);
    total += size;
#pragma unroll
    for (int i = 0; i < kVector; ++i) sums[i] = fmaf(values[i], size, sums[i]);
  }
#pragma unroll
  for (float& sum : sums) sum *= fast_reciprocal(total);
  store_partial(p.out + group * p.out_ld + column, pack<Type>(sums), count);
}

}  // namespace

void layer_norm(const NormParams& params, const Launcher& launcher) {
  launcher.with_type([&]<class Type>(Type) {
    if (!params.norm.weight) {
      const int64_t vectors = params.groups * ceil_div(params.width, kVector);
      launcher.launch(mean_kernel<Type>, ceil_div(vectors, kThreads), kThreads, 0, params);
    } else if (params.group_rows == 1) {
      launcher.launch(row_norm_kernel<Type>, ceil_div(params.groups, kTeams), kThreads, 0, params);
    } else {
      launcher.launch(mean_norm_kernel<Type>, params.groups, kThreads, kTeams * sizeof(Vector),
                      params);
    }
  });
}

void quantise(const QuantiseParams& params, const Launcher& launcher) {
  launcher.with_type([&]<class Type>(Type) {
    launcher.launch(quantise_kernel<Type>, ceil_div(params.rows.groups, kTeams), kThreads, 0,
                    params);
  });
}

}  // namespace s4ext::cuda
