#include "bindings/operators.h"

#include <cmath>

namespace s4ext::bindings {
namespace {

RelativePositions relative_positions(Call& call, const OptionalView& key_tables,
                                     const OptionalView& value_tables, int64_t grid_rows,
                                     const AttentionArgs& args) {
  require(key_tables.has_value() == value_tables.has_value(),
          "relative positions need both key_tables and value_tables");
  require(key_tables || grid_rows == 0, "grid_rows needs key_tables");
  if (!key_tables) return {};
  const auto tables = [&](std::string_view name, const View& tensor) {
    const void* data = call.input(name, tensor, 3);
    require(tensor.is_contiguous() && tensor.size(0) == 2 && tensor.size(1) == kOffsetEntries &&
                tensor.size(2) == args.head_dim,
            name, " must be contiguous with shape [2, ", kOffsetEntries, ", ", args.head_dim, "]");
    return data;
  };
  const int64_t patches = args.tokens - 1;
  require(grid_rows >= 1 && patches >= 1 && patches % grid_rows == 0, "the ", patches,
          " tokens after the class token do not fill a grid of ", grid_rows, " rows");
  return {tables("key_tables", *key_tables), tables("value_tables", *value_tables), grid_rows,
          patches / grid_rows};
}

int64_t checked_head_dim(int64_t head_dim) {
  require(head_dim >= 1 && head_dim <= kMaxHeadDim, "head_dim must be from 1 to ", kMaxHeadDim,
          ", not ", head_dim);
  return head_dim;
}

Activation checked_activation(int64_t number) {
  require(number >= 0 && number <= static_cast<int64_t>(Activation::none),
          "no activation has the number ", number);
  return static_cast<Activation>(number);
}

int64_t square_side(const char* what, int64_t tokens) {
  const int64_t side = std::llround(std::sqrt(static_cast<double>(checked_size(what, tokens))));
  require(side * side == tokens, what, " must be a square, not ", tokens);
  return side;
}

Windows windows(Call& call, const OptionalView& bias, int64_t shift, const AttentionArgs& args) {
  require(bias || shift == 0, "a shift needs window_bias");
  if (!bias) return {};
  require(args.queries == args.tokens && !args.relative.key_tables,
          "windows take every token as a query, and no relative positions");
  require(!args.q_norm.weight, "windows take no norms of q and k");
  const void* data = call.input("window_bias", *bias, 3);
  require(bias->is_contiguous() && bias->size(0) >= args.heads && bias->size(1) == bias->size(2),
          "window_bias must be contiguous, with a square matrix for each of ", args.heads,
          " heads");
  const int64_t side = square_side("the number of tokens", args.tokens);
  const int64_t size = square_side("the number of tokens in a window", bias->size(1));
  require(size <= side, "a window of ", size, " is larger than the map of ", side);
  require(shift >= 0 && shift < size, "shift must be from 0 to ", size - 1, ", not ", shift);
  return {data, side, size, shift};
}

Sizes sizes(Call& call, const OptionalView& given, int64_t images, int64_t tokens) {
  if (!given) return {};
  const void* data = call.input("token_sizes", *given, 2);
  require(given->size(0) == images && given->size(1) == tokens, "token_sizes must have shape [",
          images, ", ", tokens, "], but has shape ", given->sizes);
  return {data, images > 1 ? given->stride(0) : 0};
}

}  // namespace

void linear(Call& call, const View& x, const OptionalView& norm_weight,
            const OptionalView& norm_bias, double eps, const View& weight, const OptionalView& bias,
            bool gelu, const OptionalView& residual, const Output& out) {
  LinearArgs args{};
  args.dtype = call.dtype();
  args.x = call.matrix("x", x, 0, 0);
  args.rows = x.size(0);
  args.in_features = checked_size("the width of x", x.size(1));
  require(out.defined && out.dim() == 2, "the output must be a matrix");
  args.out_features = checked_size("out_features", out.size(1));
  args.norm = call.norm(norm_weight, norm_bias, eps, args.in_features);
  args.layer = call.layer("weight", weight, bias, args.out_features, args.in_features);
  args.gelu = gelu;
  args.residual_rows = 1;
  if (residual && args.rows > 0) {
    args.residual = call.matrix("residual", *residual, 1, args.out_features);
    args.residual_rows = residual->size(0);
    require(args.rows % args.residual_rows == 0, "the ", args.residual_rows,
            " rows of residual do not divide the ", args.rows, " rows of x");
  }
  args.out_fp32 = out.type == ScalarType::Float;
  args.out = call.output(out, {args.rows, args.out_features},
                         args.out_fp32 ? ScalarType::Float : call.scalar_type());
  if (args.rows > 0) call.target().kernels.linear(args, call);
}

void norm(Call& call, const View& x, const OptionalView& weight, const OptionalView& bias,
          double eps, const OptionalView& token_sizes, const Output& out) {
  NormArgs args{};
  args.dtype = call.dtype();
  args.x.data = call.input("x", x, 3);
  args.x.ld = x.stride(1);
  args.group_ld = x.stride(0);
  args.groups = x.size(0);
  args.group_rows = checked_size("the rows of a group", x.size(1));
  args.width = checked_size("the width of x", x.size(2));
  args.norm = call.norm(weight, bias, eps, args.width);
  args.sizes = sizes(call, token_sizes, args.groups, args.group_rows);
  args.out = call.output(out, {args.groups, args.width}, call.scalar_type());
  if (args.groups > 0) call.target().kernels.norm(args, call);
}

void mlp(Call& call, const View& x, const OptionalView& norm_weight, const OptionalView& norm_bias,
         double eps, const View& w1, const OptionalView& b1, int64_t activation, bool gated,
         const std::vector<View>& w2, const std::vector<View>& b2,
         const std::vector<int64_t>& hidden, bool add_input, const std::vector<Output>& outs) {
  MlpArgs args{};
  args.dtype = call.dtype();
  args.x = call.matrix("x", x, 0, 0);
  args.rows = x.size(0);
  args.width = checked_size("the width of x", x.size(1));
  require(!hidden.empty(), "hidden is empty");
  args.hidden = checked_size("hidden", hidden.back());
  args.activation = checked_activation(activation);
  args.gated = gated;
  args.norm = call.norm(norm_weight, norm_bias, eps, args.width);
  args.fc1 = call.layer("w1", w1, b1, args.fc1_outputs(), args.width);
  args.add_input = add_input;
  args.fc2 = call.output_layers("w2", w2, b2, hidden, 1, outs, {args.rows, args.width});
  if (args.rows > 0) call.target().kernels.mlp(args, call);
}

void attention(Call& call, const View& x, const OptionalView& norm_weight,
               const OptionalView& norm_bias, double eps, const View& w_qkv,
               const OptionalView& b_qkv, const std::vector<View>& w_out,
               const std::vector<View>& b_out, const std::vector<int64_t>& num_heads,
               int64_t head_dim, const OptionalView& q_norm_weight, const OptionalView& q_norm_bias,
               double q_eps, const OptionalView& k_norm_weight, const OptionalView& k_norm_bias,
               double k_eps, const OptionalView& key_tables, const OptionalView& value_tables,
               int64_t grid_rows, const OptionalView& window_bias, int64_t shift, int64_t queries,
               bool add_input, const OptionalView& token_sizes, bool mean_keys, int64_t key_dim,
               const std::vector<Output>& outs) {
  AttentionArgs args{};
  args.dtype = call.dtype();
  args.x.data = call.input("x", x, 3);
  args.images = x.size(0);
  args.tokens = checked_size("the number of tokens", x.size(1));
  args.width = checked_size("the width of x", x.size(2));
  args.x.ld = x.stride(args.tokens == 1 ? 0 : 1);
  require(args.images <= 1 || x.stride(0) == args.tokens * args.x.ld,
          "the tokens of all images in x must be evenly spaced");
  require(queries >= 1 && queries <= args.tokens, "queries must be from 1 to ", args.tokens,
          ", not ", queries);
  args.queries = queries;
  args.head_dim = checked_head_dim(head_dim);
  require(!num_heads.empty(), "num_heads is empty");
  args.heads = checked_size("num_heads", num_heads.back());
  checked_size("num_heads * head_dim", args.heads * head_dim);
  require(key_dim >= 1 && key_dim <= head_dim, "key_dim must be from 1 to ", head_dim, ", not ",
          key_dim);
  require(key_dim == head_dim || !(q_norm_weight || key_tables || window_bias),
          "a smaller key_dim takes no norms of q and k, relative positions or windows");
  args.key_dim = key_dim;
  args.norm = call.norm(norm_weight, norm_bias, eps, args.width);
  args.qkv = call.layer("w_qkv", w_qkv, b_qkv, args.heads * args.head_rows(), args.width);
  require(q_norm_weight.has_value() == k_norm_weight.has_value(),
          "q and k need a norm each, or neither");
  args.q_norm = call.norm(q_norm_weight, q_norm_bias, q_eps, head_dim);
  args.k_norm = call.norm(k_norm_weight, k_norm_bias, k_eps, head_dim);
  args.relative = relative_positions(call, key_tables, value_tables, grid_rows, args);
  args.windows = windows(call, window_bias, shift, args);
  args.add_input = add_input;
  require(!(token_sizes || mean_keys) || !(key_tables || window_bias),
          "merged tokens have no place, so no relative positions or windows");
  args.sizes = sizes(call, token_sizes, args.images, args.tokens);
  const size_t key_outs = mean_keys ? num_heads.size() : 0;
  require(!mean_keys || outs.size() == 2 * key_outs, "mean_keys needs two outputs for each size");
  args.proj =
      call.output_layers("w_out", w_out, b_out, num_heads, head_dim,
                         {outs.begin(), outs.end() - key_outs}, {args.images, queries, args.width});
  for (size_t i = 0; i < key_outs; ++i) {
    const std::vector<int64_t> shape = {args.images, args.tokens, key_dim};
    args.mean_keys.push_back(
        {num_heads[i], call.output(outs[key_outs + i], shape, call.scalar_type())});
  }
  if (args.images > 0) call.target().kernels.attention(args, call);
}

void attend(Call& call, const View& q, const View& k, const View& v, int64_t head_dim,
            const OptionalView& token_sizes, const Output& out) {
  AttendArgs args{};
  args.dtype = call.dtype();
  require(q.dim() == 3 && k.defined && k.dim() == 3, "q and k must have 3 dimensions");
  args.images = q.size(0);
  args.queries = checked_size("the number of queries", q.size(1));
  args.keys = checked_size("the number of keys", k.size(1));
  args.head_dim = checked_head_dim(head_dim);
  const int64_t inner = checked_size("the width of q", q.size(2));
  require(inner % head_dim == 0, "head_dim ", head_dim, " does not divide q's width, ", inner);
  args.heads = inner / head_dim;
  args.q = call.tokens("q", q, {args.images, args.queries, inner});
  args.k = call.tokens("k", k, {args.images, args.keys, inner});
  args.v = call.tokens("v", v, {args.images, args.keys, inner});
  args.sizes = sizes(call, token_sizes, args.images, args.keys);
  args.out = call.output(out, {args.images, args.queries, inner}, call.scalar_type());
  if (args.images > 0) call.target().kernels.attend(args, call);
}

void depthwise(Call& call, const View& x, const View& filter, const View& bias,
               const View& residual, bool gelu, const Output& out) {
  DepthwiseArgs args{};
  args.dtype = call.dtype();
  require(x.dim() == 3, "x must have 3 dimensions, not ", x.dim());
  args.images = x.size(0);
  args.map_side = square_side("the number of tokens", x.size(1));
  args.channels = checked_size("the width of x", x.size(2));
  const std::vector<int64_t> shape = {args.images, x.size(1), args.channels};
  args.x = call.tokens("x", x, shape);
  args.residual = call.tokens("residual", residual, shape);
  args.filter = call.matrix("filter", filter, 9, args.channels);
  args.bias = call.vector("bias", bias, args.channels);
  args.gelu = gelu;
  args.out = call.output(out, shape, call.scalar_type());
  if (args.images > 0) call.target().kernels.depthwise(args, call);
}

void elementwise(Call& call, const View& x, const OptionalView& bias, int64_t activation,
                 const Output& out) {
  ElementwiseArgs args{};
  args.dtype = call.dtype();
  args.x = call.matrix("x", x, 0, 0);
  args.rows = x.size(0);
  args.width = checked_size("the width of x", x.size(1));
  args.bias = call.vector("bias", bias, args.width);
  args.activation = checked_activation(activation);
  args.out = call.output(out, {args.rows, args.width}, call.scalar_type());
  if (args.rows > 0) call.target().kernels.elementwise(args, call);
}

void merge(Call& call, const View& x, const View& keys, const OptionalView& token_sizes,
           int64_t prefix, int64_t count, const Output& out_sizes, const Output& out) {
  MergeArgs args{};
  args.dtype = call.dtype();
  require(x.dim() == 3 && keys.defined && keys.dim() == 3, "x and keys must have 3 dimensions");
  args.images = x.size(0);
  args.tokens = checked_size("the number of tokens", x.size(1));
  args.width = checked_size("the width of x", x.size(2));
  args.head_dim = checked_head_dim(keys.size(2));
  require(prefix >= 0 && prefix <= args.tokens, "prefix must be from 0 to ", args.tokens, ", not ",
          prefix);
  const int64_t most = (args.tokens - prefix) / 2;
  require(count >= 1 && count <= most, "count must be from 1 to half of the patches, ", most,
          ", not ", count);
  args.prefix = prefix;
  args.count = count;
  args.x = call.tokens("x", x, {args.images, args.tokens, args.width});
  args.keys = call.tokens("keys", keys, {args.images, args.tokens, args.head_dim});
  args.sizes = sizes(call, token_sizes, args.images, args.tokens);
  args.out_sizes = call.output(out_sizes, {args.images, args.tokens - count}, call.scalar_type());
  args.out = call.output(out, {args.images, args.tokens - count, args.width}, call.scalar_type());
  if (args.images > 0) call.target().kernels.merge(args, call);
}

}  // namespace s4ext::bindings
