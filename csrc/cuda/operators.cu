// The operators of kernels.h, composed from the kernel families. Fused and separate kernels
// round alike (product.h, row_norm.h), so the choice between them is one of speed alone.
#include <algorithm>

#include "cuda/staging.h"

namespace s4ext::cuda {
namespace {

const Element* elements(const void* data) { return static_cast<const Element*>(data); }

TokenSizes token_sizes(Sizes sizes) { return {elements(sizes.data), sizes.ld}; }

Epilogue plain_epilogue(int64_t rows, int columns) {
  Epilogue epilogue;
  epilogue.rows = epilogue.residual_rows = rows;
  epilogue.columns = columns;
  epilogue.out_ld = round_up(columns, kVector);
  return epilogue;
}

Int8Layer int8_layer(const Layer& layer) {
  const int64_t ld = layer.weight.ld / sizeof(Element);
  return {
      {elements(layer.weight.data), ld}, {elements(layer.int8.scales), ld}, elements(layer.bias)};
}

// Room for the codes of so many inputs and cuts. Launches run in order, so siblings all reuse it.
Codes allocate_codes(int64_t rows, int64_t inputs, int64_t cuts, const Launcher& launcher) {
  rows = round_up(rows, sizeof(Vector) / sizeof(float));
  const int64_t tails = std::min<int64_t>(cuts, Cuts::kCapacity) - 1;
  const int64_t count = (ceil_div(inputs, kGroup) + tails) * rows;
  return {launcher.allocate(count * kGroup / 2), launcher.allocate<float>(count), rows};
}

Coding coding_for(const Layer& layer, const Cuts& cuts, Codes room) {
  room.groups = ceil_div(cuts.deepest(), kGroup);
  return {room, layer.int8.factors, cuts};
}

Codes codes_of(Rows input, int64_t rows, const Norm& norm, const Coding& to,
               const Launcher& launcher) {
  const int width = to.cuts.deepest();
  quantise({{elements(input.data), 0, input.ld, rows, 1, width, aligned(norm, width, launcher),
             nullptr, 0},
            to},
           launcher);
  return to.codes;
}

void apply_int8(Rows input, const Norm& norm, const Layer& layer, const Epilogue& epilogue,
                const Cuts& cuts, const Codes& room, const Launcher& launcher) {
  const Codes x = codes_of(input, epilogue.rows, norm, coding_for(layer, cuts, room), launcher);
  int8_gemm({x, int8_layer(layer), epilogue, cuts}, launcher);
}

// out = epilogue(norm?(x) W^T + b), into aligned and padded rows.
void apply_layer(Rows input, int width, const Norm& norm, const Layer& layer,
                 const Epilogue& epilogue, void* out, const Launcher& launcher) {
  const Cuts whole{1, {width}, {out}};
  const int64_t rows = epilogue.rows;
  if (layer.is_int8()) {
    const Codes room = allocate_codes(rows, width, 1, launcher);
    return apply_int8(input, norm, layer, epilogue, whole, room, launcher);
  }
  const Matrix weight = aligned(layer.weight, epilogue.columns, width, launcher);
  const Element* bias = elements(layer.bias);
  if (norm.weight && suits_norm_gemm(rows, width, launcher)) {
    return norm_gemm({aligned(input, rows, width, launcher), weight, width,
                      aligned(norm, width, launcher), bias, epilogue, out},
                     launcher);
  }
  if (norm.weight) {
    const int64_t ld = round_up(width, kVector);
    Element* normed = launcher.allocate(rows * ld);
    layer_norm({elements(input.data), 0, input.ld, rows, 1, width, aligned(norm, width, launcher),
                normed, ld},
               launcher);
    input = {normed, ld};
  }
  gemm({aligned(input, rows, width, launcher), weight, bias, epilogue, whole}, launcher);
}

// Calls `run` with as many cuts at a time as a launch takes. A cut's depth is its size in `unit`s.
template <class Run>
void for_each_batch(const std::vector<Cut>& cuts, int64_t unit, const Epilogue& shape,
                    const Launcher& launcher, Run run) {
  for (size_t first = 0; first < cuts.size(); first += Cuts::kCapacity) {
    Cuts batch;
    batch.count = std::min<size_t>(Cuts::kCapacity, cuts.size() - first);
    std::vector<StagedOutput> outputs;
    for (int i = 0; i < batch.count; ++i) {
      const Cut& cut = cuts[first + i];
      batch.depth[i] = narrow(cut.size * unit);
      batch.out[i] =
          outputs.emplace_back(cut.out, shape.rows, shape.columns, false, launcher).data();
    }
    run(batch);
    for (const StagedOutput& output : outputs) output.deliver();
  }
}

// The first `count` parts of each row, which are `padded` apart, side by side.
Rows without_padding(Matrix x, int64_t rows, int count, int unit, int padded,
                     const Launcher& launcher) {
  if (unit == padded) return {x.data, x.ld};
  Element* to = launcher.allocate(rows * count * unit);
  copy_rows({x.data, to, x.ld, unit, rows * count, unit, false, {}, {count, padded}, count},
            launcher);
  return {to, int64_t{count} * unit};
}

// The last layer of an MLP or of attention: one product for all the cuts that share a layer. Each
// `unit` of x is `padded`, as are those of a 16-bit weight. An int8 layer's groups have no padding.
void project(Matrix x, const std::vector<OutputLayer>& layers, const Epilogue& epilogue, int unit,
             int padded, const Launcher& launcher) {
  Rows input;
  Codes room;
  if (std::ranges::any_of(layers, &Layer::is_int8, &OutputLayer::layer)) {
    const std::vector<Cut>& cuts = layers.back().cuts;
    input = without_padding(x, epilogue.rows, narrow(cuts.back().size), unit, padded, launcher);
    room = allocate_codes(epilogue.rows, cuts.back().size * unit, std::ssize(cuts), launcher);
  }
  for (const OutputLayer& own : layers) {
    if (own.layer.is_int8()) {
      for_each_batch(own.cuts, unit, epilogue, launcher, [&](const Cuts& batch) {
        apply_int8(input, {}, own.layer, epilogue, batch, room, launcher);
      });
      continue;
    }
    const int depth = narrow(own.cuts.back().size * padded);
    const Matrix weight = aligned(own.layer.weight, epilogue.columns, depth, launcher);
    for_each_batch(own.cuts, padded, epilogue, launcher, [&](const Cuts& batch) {
      gemm({x, weight, elements(own.layer.bias), epilogue, batch}, launcher);
    });
  }
}

void linear(const LinearArgs& args, Context& context) {
  const Launcher launcher(args.dtype, context);
  const int outputs = narrow(args.out_features);
  Epilogue epilogue = plain_epilogue(args.rows, outputs);
  epilogue.gelu = args.gelu;
  epilogue.fp32 = args.out_fp32;
  if (args.residual.data) {
    epilogue.residual = aligned_and_padded(args.residual, args.residual_rows, outputs, launcher);
    epilogue.residual_rows = args.residual_rows;
  }
  const StagedOutput out(args.out, args.rows, outputs, args.out_fp32, launcher);
  apply_layer(args.x, narrow(args.in_features), args.norm, args.layer, epilogue, out.data(),
              launcher);
  out.deliver();
}

void norm(const NormArgs& args, Context& context) {
  const Launcher launcher(args.dtype, context);
  const int width = narrow(args.width);
  layer_norm({elements(args.x.data), args.x.ld, args.group_ld, args.groups, narrow(args.group_rows),
              width, aligned(args.norm, width, launcher), static_cast<Element*>(args.out), width,
              token_sizes(args.sizes)},
             launcher);
}

// [rows, hidden]
Matrix hidden_layer(const MlpArgs& args, Matrix x, const Launcher& launcher) {
  Epilogue epilogue = plain_epilogue(args.rows, narrow(args.fc1_outputs()));
  epilogue.gelu = args.is_plain_gelu();
  Element* outputs = launcher.allocate(args.rows * epilogue.out_ld);
  apply_layer({x.data, x.ld}, narrow(args.width), args.norm, args.fc1, epilogue, outputs, launcher);
  if (epilogue.gelu) return {outputs, epilogue.out_ld};
  const int64_t ld = round_up(args.hidden, kVector);
  Element* hidden = launcher.allocate(args.rows * ld);
  apply_elementwise({outputs, nullptr, hidden, epilogue.out_ld, ld, args.rows, narrow(args.hidden),
                     args.activation, args.gated},
                    launcher);
  return {hidden, ld};
}

// Both layers in int8. The hidden layer passes through memory only as codes.
void int8_mlp(const MlpArgs& args, const Epilogue& epilogue, const Launcher& launcher) {
  const OutputLayer& last = args.fc2.front();
  const Cuts whole{1, {epilogue.columns}, {}};
  const Coding inputs =
      coding_for(args.fc1, whole, allocate_codes(args.rows, args.width, 1, launcher));
  const Codes x = codes_of(args.x, args.rows, args.norm, inputs, launcher);
  const Codes room = allocate_codes(args.rows, args.hidden, std::ssize(last.cuts), launcher);
  for_each_batch(last.cuts, 1, epilogue, launcher, [&](const Cuts& batch) {
    const Coding hidden = coding_for(last.layer, batch, room);
    int8_gemm({x, int8_layer(args.fc1), plain_epilogue(args.rows, batch.deepest()), whole, hidden},
              launcher);
    int8_gemm({hidden.codes, int8_layer(last.layer), epilogue, batch}, launcher);
  });
}

void mlp(const MlpArgs& args, Context& context) {
  const Launcher launcher(args.dtype, context);
  const int width = narrow(args.width), hidden = narrow(args.hidden);
  const Matrix x = aligned_and_padded(args.x, args.rows, width, launcher);
  Epilogue epilogue = plain_epilogue(args.rows, width);
  if (args.add_input) epilogue.residual = x;

  const OutputLayer& last = args.fc2.front();
  const bool can_fuse =
      args.is_plain_gelu() && args.fc2.size() == 1 && args.fc1.is_int8() == last.layer.is_int8();
  if (can_fuse && args.fc1.is_int8()) return int8_mlp(args, epilogue, launcher);
  if (can_fuse && suits_fused_mlp(args.rows, width, launcher)) {
    const Matrix fc1 = aligned(args.fc1.weight, hidden, width, launcher);
    const Matrix fc2 = aligned(last.layer.weight, width, hidden, launcher);
    const RowNorm norm = aligned(args.norm, width, launcher);
    return for_each_batch(last.cuts, 1, epilogue, launcher, [&](const Cuts& batch) {
      fused_mlp(
          {x, fc1, fc2, norm, elements(args.fc1.bias), elements(last.layer.bias), epilogue, batch},
          launcher);
    });
  }
  project(hidden_layer(args, x, launcher), args.fc2, epilogue, 1, 1, launcher);
}

// Whether the rows of `qkv`, after with_padded_heads(), are q, k and v of whole padded heads.
bool has_padded_qkv(const AttentionArgs& args) {
  return args.key_dim == args.head_dim && (args.head_dim % kVector == 0 || !args.qkv.is_int8());
}

// Heads that are no multiple of a vector are padded in the 16-bit weights, with zeros. The
// activations, which are far larger, then have aligned heads with no copy.
AttentionArgs with_padded_heads(AttentionArgs args, const Launcher& launcher) {
  if (args.head_dim % kVector == 0) return args;
  const int heads = narrow(args.heads), head_dim = args.head_dim;
  const int width = narrow(args.width);
  if (has_padded_qkv(args)) {
    const Rows qkv = args.qkv.weight;
    const Matrix padded_qkv = padded_copy({qkv.data, head_dim * qkv.ld}, 3 * int64_t{heads}, {},
                                          {head_dim, qkv.ld}, width, launcher, kVector);
    args.qkv = {{padded_qkv.data, padded_qkv.ld},
                aligned({args.qkv.bias, head_dim}, 3 * int64_t{heads}, head_dim, launcher).data};
  }
  for (auto& [layer, cuts] : args.proj) {
    if (layer.is_int8()) continue;
    const int own = narrow(cuts.back().size);
    const Matrix padded = padded_copy(layer.weight, width, {}, {own, head_dim}, head_dim, launcher);
    layer.weight = {padded.data, own * padded.ld};
  }
  return args;
}

WindowParams window_params(const AttentionArgs& args, int padded, const Launcher& launcher) {
  const Windows& windows = args.windows;
  if (!windows.bias) return {};
  const int64_t heads = args.heads;
  const int places = narrow(windows.size * windows.size);
  WindowParams params{.bias = aligned({windows.bias, places}, heads * places, places, launcher),
                      .map_side = narrow(windows.map_side),
                      .shift = narrow(windows.shift),
                      .size = Divisor(windows.size),
                      .across = Divisor(ceil_div(windows.map_side, windows.size))};
  if (args.qkv.bias && windows.map_side % windows.size != 0) {
    const int part = has_padded_qkv(args) ? padded : args.head_dim;
    const Element* token = aligned({args.qkv.bias, part}, 3 * heads, part, launcher).data;
    params.padding_key = token + padded;
    params.padding_value = token + 2 * padded;
  }
  return params;
}

// An array in the layout of `qkv`, whose q and k are normalised in each head.
const Element* normalised_heads(const AttentionArgs& args, const Element* qkv, int padded,
                                const Launcher& launcher) {
  const int head_dim = narrow(args.head_dim), ld = 3 * padded;
  const int64_t rows = args.images * args.tokens * args.heads;
  Element* normed = launcher.allocate(rows * ld);
  // The norm leaves a head's padding unwritten, and attention needs its zeros.
  if (padded != head_dim) copy_rows({qkv, normed, ld, ld, rows, 2 * padded, false}, launcher);
  for (const int column : {0, padded}) {
    const RowNorm norm = aligned(column ? args.k_norm : args.q_norm, head_dim, launcher);
    layer_norm({qkv + column, 0, ld, rows, 1, head_dim, norm, normed + column, ld}, launcher);
  }
  return normed;
}

// Writes [rows, heads, q/k/v, padded]. Other heads are projected as they are, and then copied out
// to those with zeros.
void project_heads(const AttentionArgs& args, Matrix x, int padded, Element* qkv,
                   const Launcher& launcher) {
  const int heads = narrow(args.heads), key_dim = args.key_dim, head_dim = args.head_dim;
  const int each = has_padded_qkv(args) ? 3 * padded : args.head_rows();
  const Epilogue epilogue =
      plain_epilogue(args.images * args.tokens, narrow(int64_t{heads} * each));
  Element* out = has_padded_qkv(args) ? qkv : launcher.allocate(epilogue.rows * epilogue.out_ld);
  apply_layer({x.data, x.ld}, narrow(args.width), args.norm, args.qkv, epilogue, out, launcher);
  for (int part = 0; out != qkv && part < 3; ++part) {
    const int columns = part < 2 ? key_dim : head_dim;
    copy_rows({out + part * key_dim,
               qkv + part * padded,
               epilogue.out_ld,
               3 * padded,
               epilogue.rows * heads,
               columns,
               true,
               {},
               {heads, each},
               heads,
               padded - columns},
              launcher);
  }
}

// [images * queries, heads * padded]
Matrix mix_values(const AttentionArgs& args, Matrix x, int padded, const Launcher& launcher) {
  const int heads = narrow(args.heads), ld = narrow(int64_t{heads} * 3 * padded);
  const int64_t rows = args.images * args.tokens;
  Element* qkv = launcher.allocate(rows * ld);
  project_heads(args, x, padded, qkv, launcher);

  const Element* qk = args.q_norm.weight ? normalised_heads(args, qkv, padded, launcher) : qkv;
  for (const auto& [own_heads, out] : args.mean_keys) {
    layer_norm({qk + padded,
                3 * padded,
                ld,
                rows,
                narrow(own_heads),
                narrow(args.key_dim),
                {},
                static_cast<Element*>(out),
                args.key_dim},
               launcher);
  }
  const auto part = [&](int i) {
    return TokenRows{(i < 2 ? qk : qkv) + i * padded, args.tokens * ld, ld};
  };
  const auto tables = [&](const void* data) {
    return aligned({data, args.head_dim}, 2 * kOffsetEntries, args.head_dim, launcher).data;
  };
  Element* mixed = launcher.allocate(args.images * args.queries * heads * padded);
  flash_attention({part(0), part(1), part(2), 3 * padded, mixed, args.images, narrow(args.queries),
                   narrow(args.tokens), heads, narrow(args.head_dim),
                   tables(args.relative.key_tables), tables(args.relative.value_tables),
                   narrow(args.relative.grid_rows), narrow(args.relative.grid_columns),
                   window_params(args, padded, launcher), token_sizes(args.sizes)},
                  launcher);
  return {mixed, heads * padded};
}

// The rows of x that are queries, as one matrix.
Matrix query_rows(const AttentionArgs& args, Matrix x, const Launcher& launcher) {
  if (args.queries == args.tokens) return x;
  if (args.queries == 1) return {x.data, args.tokens * x.ld};
  return padded_copy({x.data, args.tokens * x.ld}, args.images, {}, {narrow(args.queries), x.ld},
                     narrow(args.width), launcher);
}

void attention(const AttentionArgs& given, Context& context) {
  const Launcher launcher(given.dtype, context);
  const AttentionArgs args = with_padded_heads(given, launcher);
  const int width = narrow(args.width), padded = round_up(args.head_dim, kVector);
  const Matrix x = aligned_and_padded(args.x, args.images * args.tokens, width, launcher);
  const Matrix mixed = mix_values(args, x, padded, launcher);
  Epilogue epilogue = plain_epilogue(args.images * args.queries, width);
  if (args.add_input) epilogue.residual = query_rows(args, x, launcher);
  project(mixed, args.proj, epilogue, args.head_dim, padded, launcher);
}

void attend(const AttendArgs& args, Context& context) {
  const Launcher launcher(args.dtype, context);
  const int queries = narrow(args.queries), keys = narrow(args.keys);
  const int heads = narrow(args.heads), head_dim = narrow(args.head_dim);
  const auto staged = [&](Tokens from, int tokens) {
    return aligned_and_padded(from, args.images, tokens, heads, head_dim, launcher);
  };
  const StagedOutput out(args.out, args.images * queries * heads, head_dim, false, launcher);
  AttentionParams params{staged(args.q, queries),
                         staged(args.k, keys),
                         staged(args.v, keys),
                         narrow(round_up(head_dim, kVector)),
                         out.data(),
                         args.images,
                         queries,
                         keys,
                         heads,
                         head_dim};
  params.sizes = token_sizes(args.sizes);
  flash_attention(params, launcher);
  out.deliver();
}

void depthwise(const DepthwiseArgs& args, Context& context) {
  const Launcher launcher(args.dtype, context);
  const int tokens = narrow(args.map_side * args.map_side), channels = narrow(args.channels);
  const auto staged = [&](Tokens from) {
    return aligned_and_padded(from, args.images, tokens, 1, channels, launcher);
  };
  const TokenRows x = staged(args.x);
  const bool adds_x = args.residual.data == args.x.data && args.residual.ld == args.x.ld &&
                      args.residual.image_ld == args.x.image_ld;
  const StagedOutput out(args.out, args.images * tokens, channels, false, launcher);
  convolve_depthwise(
      {x, adds_x ? x : staged(args.residual),
       aligned_and_padded(args.filter, 9, channels, launcher),
       aligned_and_padded({args.bias, 0}, 1, channels, launcher).data, out.data(),
       narrow(args.images), narrow(round_up(channels, kVector)), Divisor(args.map_side), args.gelu},
      launcher);
  out.deliver();
}

void elementwise(const ElementwiseArgs& args, Context& context) {
  apply_elementwise({elements(args.x.data), elements(args.bias), static_cast<Element*>(args.out),
                     args.x.ld, args.width, args.rows, narrow(args.width), args.activation, false},
                    Launcher(args.dtype, context));
}

void merge(const MergeArgs& args, Context& context) {
  const auto rows = [](Tokens from) {
    return TokenRows{elements(from.data), from.image_ld, narrow(from.ld)};
  };
  merge_tokens({rows(args.x), rows(args.keys), token_sizes(args.sizes),
                static_cast<Element*>(args.out), static_cast<Element*>(args.out_sizes),
                narrow(args.images), narrow(args.tokens), narrow(args.width), narrow(args.head_dim),
                narrow(args.prefix), narrow(args.count), args.evens(), args.odds()},
               Launcher(args.dtype, context));
}

}  // namespace

const Kernels& kernels() {
  static constexpr Kernels table{linear, norm,      mlp,         attention,
                                 attend, depthwise, elementwise, merge};
  return table;
}

}  // namespace s4ext::cuda
