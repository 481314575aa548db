// The four operators of kernels.h, composed from the kernel families. Fused and separate kernels
// round alike (product.h, row_norm.h), so the choice between them is one of speed alone.
#include "cuda/staging.h"

namespace s4ext::cuda {
namespace {

const Element* elements(const void* data) { return static_cast<const Element*>(data); }

Epilogue plain_epilogue(int64_t rows, int columns) {
  Epilogue epilogue;
  epilogue.rows = epilogue.residual_rows = rows;
  epilogue.columns = columns;
  epilogue.out_ld = round_up(columns, kVector);
  return epilogue;
}

// out = epilogue(norm?(x) W^T + b), into aligned and padded rows.
void apply_layer(Rows input, int width, const Norm& norm, const Layer& layer,
                 const Epilogue& epilogue, void* out, const Launcher& launcher) {
  const int64_t rows = epilogue.rows;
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
  gemm({aligned(input, rows, width, launcher), weight, bias, epilogue, {1, {width}, {out}}},
       launcher);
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

// The last layer of an MLP or of attention: one product for all the cuts.
void project(Matrix x, const Layer& layer, const Epilogue& epilogue, const std::vector<Cut>& cuts,
             int64_t unit, const Launcher& launcher) {
  const int depth = narrow(cuts.back().size * unit);
  const Matrix weight = aligned(layer.weight, epilogue.columns, depth, launcher);
  for_each_batch(cuts, unit, epilogue, launcher, [&](const Cuts& batch) {
    gemm({x, weight, elements(layer.bias), epilogue, batch}, launcher);
  });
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
              width, aligned(args.norm, width, launcher), static_cast<Element*>(args.out), width},
             launcher);
}

void mlp(const MlpArgs& args, Context& context) {
  const Launcher launcher(args.dtype, context);
  const int width = narrow(args.width), hidden = narrow(args.cuts.back().size);
  const Matrix x = aligned_and_padded(args.x, args.rows, width, launcher);
  Epilogue epilogue = plain_epilogue(args.rows, width);
  if (args.add_input) epilogue.residual = x;

  if (suits_fused_mlp(args.rows, width, launcher)) {
    const Matrix fc1 = aligned(args.fc1.weight, hidden, width, launcher);
    const Matrix fc2 = aligned(args.fc2.weight, width, hidden, launcher);
    const RowNorm norm = aligned(args.norm, width, launcher);
    return for_each_batch(args.cuts, 1, epilogue, launcher, [&](const Cuts& batch) {
      fused_mlp(
          {x, fc1, fc2, norm, elements(args.fc1.bias), elements(args.fc2.bias), epilogue, batch},
          launcher);
    });
  }
  Epilogue activation = plain_epilogue(args.rows, hidden);
  activation.gelu = true;
  Element* activations = launcher.allocate(args.rows * activation.out_ld);
  apply_layer({x.data, x.ld}, width, args.norm, args.fc1, activation, activations, launcher);
  project({activations, activation.out_ld}, args.fc2, epilogue, args.cuts, 1, launcher);
}

// [images, tokens, heads, 3, head_dim padded to a vector]
const Element* project_qkv(const AttentionArgs& args, const Launcher& launcher) {
  const int64_t rows = args.images * args.tokens, parts = 3 * args.cuts.back().size;
  const int outputs = narrow(parts * args.head_dim);
  Element* qkv = launcher.allocate(rows * outputs);
  const StagedOutput out(qkv, rows, outputs, false, launcher);
  apply_layer(args.x, narrow(args.width), args.norm, args.qkv, plain_epilogue(rows, outputs),
              out.data(), launcher);
  out.deliver();
  return aligned({qkv, args.head_dim}, rows * parts, args.head_dim, launcher).data;
}

// [images * queries, heads * head_dim]
Matrix mix_values(const AttentionArgs& args, const Element* qkv, const Launcher& launcher) {
  const int heads = narrow(args.cuts.back().size), head_dim = args.head_dim;
  const int inner = narrow(int64_t{heads} * head_dim);
  const int64_t rows = args.images * args.queries;
  const auto tables = [&](const void* data) {
    return aligned({data, head_dim}, 2 * kOffsetEntries, head_dim, launcher).data;
  };
  Element* mixed = launcher.allocate(rows * inner);
  const StagedOutput out(mixed, rows * heads, head_dim, false, launcher);
  flash_attention({qkv, out.data(), args.images, narrow(args.tokens), narrow(args.queries), heads,
                   head_dim, tables(args.relative.key_tables), tables(args.relative.value_tables),
                   narrow(args.relative.grid_rows), narrow(args.relative.grid_columns)},
                  launcher);
  out.deliver();
  return aligned({mixed, inner}, rows, inner, launcher);
}

// The rows of x that are queries, as one matrix.
Matrix query_rows(const AttentionArgs& args, const Launcher& launcher) {
  const int width = narrow(args.width);
  const int64_t rows = args.images * args.queries;
  if (args.queries == args.tokens) return aligned_and_padded(args.x, rows, width, launcher);
  if (args.queries == 1) {
    return aligned_and_padded({args.x.data, args.tokens * args.x.ld}, rows, width, launcher);
  }
  // Once x is contiguous, an image's queries are the start of one long row.
  const Matrix x = padded_copy(args.x, args.images * args.tokens, width, launcher);
  const Rows images{x.data, args.tokens * x.ld};
  return {padded_copy(images, args.images, narrow(args.queries * x.ld), launcher).data, x.ld};
}

void attention(const AttentionArgs& args, Context& context) {
  const Launcher launcher(args.dtype, context);
  const Matrix mixed = mix_values(args, project_qkv(args, launcher), launcher);
  Epilogue epilogue = plain_epilogue(args.images * args.queries, narrow(args.width));
  if (args.add_input) epilogue.residual = query_rows(args, launcher);
  project(mixed, args.proj, epilogue, args.cuts, args.head_dim, launcher);
}

}  // namespace

const Kernels& kernels() {
  static constexpr Kernels table{linear, norm, mlp, attention};
  return table;
}

}  // namespace s4ext::cuda
