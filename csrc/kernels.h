// The contract between the operator bindings and a set of kernels.
//
// Kernels see pointers, sizes and leading dimensions, all checked by the bindings and never empty.
// Every array has the call's `dtype` unless it says otherwise, may start at any element, and is
// read only inside the slice in use. Outputs are contiguous and overlap no input.
//
// Sums run in fp32 and in a fixed order, so an output row has the same bits whatever the number
// of rows, images, queries or cuts in the call, and whatever the alignment of the arguments.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

namespace s4ext {

constexpr int64_t ceil_div(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

enum class DType { bf16, fp16, fp32 };

constexpr int64_t kMaxHeadDim = 128;
constexpr int kPanelWidth = 16;  // outputs in one panel of a packed weight

// Row r starts `r * ld` elements after `data`. An optional matrix is absent when `data` is null.
struct Rows {
  const void* data = nullptr;
  int64_t ld = 0;
};

// [images, tokens]: how many patches each merged token stands for. A token then counts as so many
// equal ones, in a mean and as a key, whose scores gain log(size). If absent, all sizes are 1.
using Sizes = Rows;

// What an int8 layer has beside its weights, which lie in [-127, 127]. Each row of inputs is
// multiplied by `factors` and split into groups, from its first input to the slice's or cut's last.
// A group x becomes codes from 0 to 255, in fp32 and with ties to even:
//   low = min(x, 0)    step = max(max(x, 0) - low, kLeastSpan) / 255    zero = round(-low (1/step))
//   code = clamp(round(fma(x, 1 / step, zero)), 0, 255)
//   out = bias + scale * (the sum, over the groups in order, of step * ((code - zero) . weights))
// The dot product is exact. A group that is not finite makes all of its row's outputs NaN. So does
// a weight for its output, even outside the slice, since a scale covers the whole stored row.
// A GELU after an int8 layer may be off by 4e-4.
struct Int8 {
  const float* scales = nullptr;   // those of each row, or panel, lie `weight.ld` bytes further
  const float* factors = nullptr;  // one for each input: 1 / its smoothing
};

constexpr int64_t kCutGroup = 256;  // in an OutputLayer, whose cuts share their whole groups
constexpr int64_t kRowGroup = 512;  // in any other. Sums stay below 2^24, and so exact in fp32
constexpr float kLeastSpan = 0x1p-100f;

// The GPU has smaller groups in every layer, and codes from -127 to 127 with no zero point:
//   step = max(max |x|, kLeastSpan) float(1 / 127)    code = round(x (1 / step)), rounded once
constexpr int64_t kSignedGroup = 128;

// An [out, in] matrix of which a call uses the top-left corner, and its optional bias.
struct Layer {
  Rows weight;
  const void* bias = nullptr;
  bool packed = false;  // CPU only: `weight` holds panels (cpu/panels.h), `ld` elements apart
  // If present, `weight` is int8, and it and `factors` start on 16 bytes. The CPU's is packed. The
  // GPU's rows are a multiple of 16 apart. They and `factors` may be read on to such a multiple.
  Int8 int8 = {};

  bool is_int8() const { return int8.scales != nullptr; }
};

// Layer normalisation over a row. It is absent when `weight` is null.
struct Norm {
  const void* weight = nullptr;
  const void* bias = nullptr;
  float eps = 0;
};

// One result of a call that serves several siblings: the sum over the first `size` hidden
// channels (MLP) or heads (attention). A call's cuts ascend strictly.
struct Cut {
  int64_t size;
  void* out;
};

// The last layer of an MLP or of attention, and the cuts that are its partial sums. Siblings share
// one such layer, or, if each was refitted for its size, have one each.
struct OutputLayer {
  Layer layer;
  std::vector<Cut> cuts;
};

// In the order of ACTIVATIONS in s4ext/ops/operands.py, and then `none`.
enum class Activation { gelu, gelu_tanh, quick_gelu, silu, none };

// All activations but the exact GELU are x / (1 + 2^-(linear x + cubic x^3)).
struct Sigmoid {
  float linear, cubic;
};

constexpr Sigmoid sigmoid_of(Activation activation) {
  constexpr double kLog2E = 1.4426950408889634;
  constexpr double kTanh = 2 * 0.7978845608028654 * kLog2E;  // 0.79... is sqrt(2 / pi)
  if (activation == Activation::gelu_tanh) return {float(kTanh), float(0.044715 * kTanh)};
  return {float(activation == Activation::quick_gelu ? 1.702 * kLog2E : kLog2E), 0};
}

// out = activation(x + bias?)
struct ElementwiseArgs {
  DType dtype;
  int64_t rows, width;
  Rows x;
  const void* bias;
  Activation activation;
  void* out;  // [rows, width]
};

// out = gelu?(norm?(x) W^T + b) + residual?
struct LinearArgs {
  DType dtype;
  int64_t rows, in_features, out_features;
  Rows x;
  Norm norm;
  Layer layer;
  bool gelu;
  Rows residual;
  int64_t residual_rows;  // row r adds residual row `r % residual_rows`
  void* out;              // [rows, out_features]
  bool out_fp32;          // store the fp32 accumulator instead of rounding it to `dtype`
};

// out[g] = the mean of norm?(row) over the rows of group g. Groups of one row give a plain norm.
struct NormArgs {
  DType dtype;
  int64_t groups, group_rows, width;
  Rows x;
  int64_t group_ld;  // elements from one group's first row to the next group's
  Norm norm;
  Sizes sizes;
  void* out;  // [groups, width]
};

// cut.out = h[:cut.size] W2[:, :cut.size]^T + b2 (+ x). With y = norm?(x) W1^T + b1,
// h[i] = activation(y[i]), or, if `gated`, activation(y[2i]) y[2i + 1].
struct MlpArgs {
  DType dtype;
  int64_t rows, width, hidden;  // `hidden` is the last cut's size
  Rows x;
  Norm norm;
  Layer fc1;
  Activation activation;
  bool gated, add_input;
  std::vector<OutputLayer> fc2;  // each out is [rows, width]

  int64_t fc1_outputs() const { return gated ? 2 * hidden : hidden; }
  // The usual case, whose activation is fused into the first matrix multiplication.
  bool is_plain_gelu() const { return activation == Activation::gelu && !gated; }
};

// AutoFormer's relative positions. Token 0 is the class token; the rest fill the grid row by row.
// A table's entry is clamp(key - query, -14, 14) + 15, or 0 for a pair with the class token.
// With R(i, j) = table[0][row entry] + table[1][column entry]:
//   score(i, j) = q_i . (k_j + Rk(i, j)) / sqrt(head_dim)     out_i = sum_j p_ij (v_j + Rv(i, j))
constexpr int kMaxOffset = 14;
constexpr int kOffsetEntries = 2 * kMaxOffset + 2;

struct RelativePositions {
  const void* key_tables = nullptr;    // contiguous [2, kOffsetEntries, head_dim]; null if absent
  const void* value_tables = nullptr;  // the same
  int64_t grid_rows = 0, grid_columns = 0;
};

// Swin's windows. An image's tokens are a square map, row by row. The normalised map is rolled up
// and left by `shift`, padded with zeros below and to the right to whole windows (so a padding
// token's key and value are their biases), and cut into windows, each of which attends to itself:
//   score(i, j) = q_i . k_j / sqrt(head_dim) + bias[head, i, j] + (kMasked if i and j are apart)
// Two tokens are apart if just one lies in the padded map's last `shift` rows, or likewise columns.
constexpr float kMasked = -100;

struct Windows {
  const void* bias = nullptr;                 // contiguous [heads, size^2, size^2]; null if absent
  int64_t map_side = 0, size = 0, shift = 0;  // 0 <= shift < size <= map_side
};

// cut.out = (self-attention of norm?(x) with the first cut.size heads) Wproj^T + b (+ x),
// for the first `queries` tokens of each image. The rows of `qkv` are [head, q/k/v, channel].
struct AttentionArgs {
  DType dtype;
  int64_t images, tokens, queries, width, heads, head_dim;  // `heads` is the last cut's size
  Rows x;                                                   // [images * tokens, width]
  // The channels of a head's q, and of its k. Scores are still divided by sqrt(head_dim). Fewer
  // than head_dim take no q_norm, relative positions or windows.
  int64_t key_dim;
  Norm norm;
  Layer qkv;
  Norm q_norm, k_norm;  // over each head's channels; both or neither
  RelativePositions relative;
  Windows windows;  // only with every token a query, and with no relative positions or q_norm
  bool add_input;
  std::vector<OutputLayer> proj;  // each out is [images, queries, width]
  // For merging, which takes no relative positions or windows:
  Sizes sizes;
  // None, or for each cut the mean of its heads' keys, after k_norm: [images, tokens, key_dim].
  std::vector<Cut> mean_keys;

  int64_t head_rows() const { return 2 * key_dim + head_dim; }  // of `qkv`
};

// Token t of image i starts `i * image_ld + t * ld` elements after `data`.
struct Tokens {
  const void* data = nullptr;
  int64_t image_ld = 0, ld = 0;
};

// out = softmax(q k^T / sqrt(head_dim)) v for each head, with no projections. A token of q, k, v
// or out is [heads, head_dim].
struct AttendArgs {
  DType dtype;
  int64_t images, queries, keys, heads, head_dim;
  Tokens q, k, v;
  Sizes sizes;  // of the keys
  void* out;    // [images, queries, heads * head_dim]
};

// Every second token from `first` on.
struct Half {
  int64_t first, count;

  constexpr int64_t token(int64_t index) const { return first + 2 * index; }
};

constexpr float kShortestKey = 1e-12f;  // so a key of zeros has a cosine of 0 with every other
constexpr float kBelowAnyCosine = -2;   // stands in for a NaN

// ToMe's bipartite soft matching. After the `prefix`, each token at an even place has a partner:
// the token at an odd place whose key has the largest cosine with its own. The `count` with the
// largest such cosines go, and a partner becomes the mean of itself and those that it takes in.
// In both choices the earlier token wins a tie. What remains is the prefix, then the even tokens,
// then the odd ones, each in their old order.
struct MergeArgs {
  DType dtype;
  int64_t images, tokens, width, head_dim;
  int64_t prefix, count;  // 1 <= count <= (tokens - prefix) / 2
  Tokens x, keys;
  Sizes sizes;
  void* out;        // [images, tokens - count, width]
  void* out_sizes;  // [images, tokens - count]

  Half evens() const { return from(prefix + prefix % 2); }
  Half odds() const { return from(prefix | 1); }
  Half from(int64_t first) const { return {first, ceil_div(tokens - first, 2)}; }
};

// out = gelu?(residual + bias + the depthwise 3x3 convolution of x, padded with zeros). An image's
// tokens are a square map, row by row. `residual` may be x itself.
struct DepthwiseArgs {
  DType dtype;
  int64_t images, map_side, channels;
  Tokens x, residual;
  Rows filter;  // [9, channels]: row 3 * (dy + 1) + (dx + 1) weighs the neighbour at (dy, dx)
  const void* bias;
  bool gelu;
  void* out;  // [images, map_side^2, channels]
};

// What the host framework lends to one call.
class Context {
 public:
  virtual ~Context() = default;
  // Uninitialised memory on the call's device, 64-byte aligned, valid until the call's work ends.
  virtual void* allocate(size_t bytes) = 0;
  // CUDA: the cudaStream_t to launch on. The device is already current.
  virtual void* stream() const = 0;
  // CPU: the size of the thread pool, and `work(worker)` for each worker in [0, workers).
  virtual int threads() const = 0;
  virtual void run_workers(int workers, const std::function<void(int)>& work) const = 0;
};

// Kernels report a failure by throwing a std::exception.
struct Kernels {
  void (*linear)(const LinearArgs&, Context&);
  void (*norm)(const NormArgs&, Context&);
  void (*mlp)(const MlpArgs&, Context&);
  void (*attention)(const AttentionArgs&, Context&);
  void (*attend)(const AttendArgs&, Context&);
  void (*depthwise)(const DepthwiseArgs&, Context&);
  void (*elementwise)(const ElementwiseArgs&, Context&);
  void (*merge)(const MergeArgs&, Context&);
};

namespace cuda {
// For bf16 and fp16, on compute capability 8.0 and up.
const Kernels& kernels();
}  // namespace cuda

}  // namespace s4ext
