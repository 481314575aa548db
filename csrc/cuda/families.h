// The kernel families, each with its parameters and its launcher. operators.cu composes them.
#pragma once

#include "cuda/codes.h"
#include "cuda/divisor.h"
#include "cuda/launch.h"

namespace s4ext::cuda {

// cuts.out[i] = epilogue(x[:, :depth] weight[:, :depth]^T + bias) with depth = cuts.depth[i]
struct GemmParams {
  Matrix x, weight;
  const Element* bias;
  Epilogue epilogue;
  Cuts cuts;
};

void gemm(const GemmParams& params, const Launcher& launcher);

// Two int8 weights count as one element, and a scale as two.
struct Int8Layer {
  Matrix weight, scales;
  const Element* bias;
};

// The same in int8, where x was coded for these cuts. If `next` has factors, there is one cut, and
// its GELU is written only as those codes.
struct Int8GemmParams {
  Codes x;
  Int8Layer layer;
  Epilogue epilogue;
  Cuts cuts;
  Coding next{};
  int stages = 0;  // set by the launcher
};

void int8_gemm(Int8GemmParams params, const Launcher& launcher);

// out = epilogue(norm(x) weight^T + bias)
struct NormGemmParams {
  Matrix x, weight;
  int width;
  RowNorm norm;
  const Element* bias;
  Epilogue epilogue;
  void* out;
  int stages = 0;  // set by the launcher
};

// Whether the fused kernel fits the card and has enough rows to beat a norm and a gemm.
bool suits_norm_gemm(int64_t rows, int width, const Launcher& launcher);
void norm_gemm(NormGemmParams params, const Launcher& launcher);

// cuts.out[i] = gelu(norm?(x) fc1[:depth]^T + fc1_bias) fc2[:, :depth]^T + fc2_bias + residual?
struct FusedMlpParams {
  Matrix x, fc1, fc2;
  RowNorm norm;
  const Element *fc1_bias, *fc2_bias;
  Epilogue epilogue;  // its columns are the width
  Cuts cuts;
  int stages = 0;  // set by the launcher
};

bool suits_fused_mlp(int64_t rows, int width, const Launcher& launcher);
void fused_mlp(FusedMlpParams params, const Launcher& launcher);

// The tokens of a batch of images. Each starts on a 16-byte boundary, unless a kernel says not.
struct TokenRows {
  const Element* data;
  int64_t image_ld;
  int ld;

  S4EXT_DEVICE const Element* token(unsigned image, int index) const {
    return data + image * image_ld + int64_t{index} * ld;
  }
};

// The Sizes of kernels.h, which need no alignment.
struct TokenSizes {
  const Element* data = nullptr;
  int64_t ld = 0;

  template <class Type>
  S4EXT_DEVICE float of(int64_t image, int token) const {
    return data ? Type::widen(load_global_element(data + image * ld + token)) : 1.0f;
  }
};

// The Windows of kernels.h, absent when the bias is null.
struct WindowParams {
  Matrix bias;  // [heads * size^2, size^2]
  // One token each, for all padding. Null stands for zeros.
  const Element *padding_key = nullptr, *padding_value = nullptr;
  int map_side = 0, shift = 0;
  Divisor size{}, across{};  // a window's side, and the windows along a map's
};

// Each head of q, k, v and out, and each table entry, is head_dim elements padded to a vector.
struct AttentionParams {
  TokenRows q, k, v;
  int head_ld;   // from one head of a token to the next
  Element* out;  // [images, queries, heads, padded], with zeros for padding
  int64_t images;
  int queries, keys, heads,
      head_dim;  // with windows, the launcher sets the first two to a window's
  const Element *key_tables = nullptr, *value_tables = nullptr;  // [2, kOffsetEntries, padded]
  int grid_rows = 0, grid_columns = 0;
  WindowParams windows{};
  TokenSizes sizes{};
  // Set by the launcher:
  int padded = 0, image_queries = 0, stages = 0;
  Divisor by_query_blocks{}, by_heads{};
  float log2_scale = 0, inverse_scale = 0;
};

void flash_attention(AttentionParams params, const Launcher& launcher);

// The DepthwiseArgs of kernels.h. Every row holds `padded` channels, a multiple of a vector.
struct DepthwiseParams {
  TokenRows x, residual;
  Matrix filter;
  const Element* bias;
  Element* out;
  int images, padded;
  Divisor side;
  bool gelu;
  Divisor slices{};  // set by the launcher
};

void convolve_depthwise(DepthwiseParams params, const Launcher& launcher);

// out[g] = the mean of norm?(row) over group g. Neither x nor out needs any alignment.
struct NormParams {
  const Element* x;
  int64_t ld, group_ld, groups;
  int group_rows, width;
  RowNorm norm;
  Element* out;
  int64_t out_ld;
  TokenSizes sizes{};
};

void layer_norm(const NormParams& params, const Launcher& launcher);

// The codes of norm?(row), for `rows` in groups of one and with no output of their own.
struct QuantiseParams {
  NormParams rows;
  Coding to;
};

void quantise(const QuantiseParams& params, const Launcher& launcher);

// The MergeArgs of kernels.h. Nothing needs any alignment.
struct MergeParams {
  TokenRows x, keys;
  TokenSizes sizes;
  Element *out, *out_sizes;
  int64_t images;
  int tokens, width, head_dim, prefix, count;
  Half evens, odds;
  // Set by the launcher:
  int pairs = 0;               // of even tokens
  Vector* partners = nullptr;  // [images, pairs]: the cosine and the partner of each of the two
  Vector* merges = nullptr;    // [images, count]: a token that goes, and the one that takes it in
};

void merge_tokens(MergeParams params, const Launcher& launcher);

// out[i] = activation(x[i] + bias?[i]), or, if `gated`, activation(x[2i]) x[2i + 1]. Nothing needs
// any alignment.
struct ElementwiseParams {
  const Element *x, *bias;
  Element* out;
  int64_t x_ld, out_ld, rows;
  int columns;  // of out
  Activation activation;
  bool gated;
  Sigmoid sigmoid{};  // set by the launcher
};

void apply_elementwise(ElementwiseParams params, const Launcher& launcher);

// One axis of a strided array.
struct Extent {
  int count = 1;
  int64_t ld = 0;
};

// Copies rows between any alignments. With `pad`, zeros fill each row's last vector.
struct CopyParams {
  const Element* from;
  Element* to;
  int64_t from_ld, to_ld, rows;
  int columns;
  bool pad;
  // `from` may be [any, middle, inner, columns], with from_ld for its first axis. Each inner run
  // then takes `inner_rows` rows of `to`, and those beyond its count are zeros.
  Extent middle{}, inner{};
  int inner_rows = 1;
  int zeros = 0;  // with `pad`, so many more columns of them
};

void copy_rows(const CopyParams& params, const Launcher& launcher);

}  // namespace s4ext::cuda
