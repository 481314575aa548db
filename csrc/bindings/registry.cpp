// The operators as torch operators.
#include <torch/csrc/stable/library.h>

#include <concepts>

#include "bindings/operators.h"
#include "bindings/program.h"

namespace s4ext::bindings {
namespace {

// For each type of argument: the type that torch hands over, and the conversion from it.
template <class Argument>
struct FromTorch {
  using Type = Argument;
  static const Argument& convert(const Type& value) { return value; }
};

template <>
struct FromTorch<View> {
  using Type = Tensor;
  static View convert(const Type& tensor) { return view_of(tensor); }
};

template <>
struct FromTorch<OptionalView> {
  using Type = std::optional<Tensor>;
  static OptionalView convert(const Type& tensor) {
    return tensor ? OptionalView(view_of(*tensor)) : std::nullopt;
  }
};

template <>
struct FromTorch<Output> {
  using Type = Tensor;
  static Output convert(const Type& tensor) { return output_of(tensor); }
};

template <std::derived_from<View> Item>
struct FromTorch<std::vector<Item>> {
  using Type = std::vector<Tensor>;
  static std::vector<Item> convert(const Type& tensors) {
    std::vector<Item> items;
    for (const Tensor& tensor : tensors) items.push_back(FromTorch<Item>::convert(tensor));
    return items;
  }
};

template <auto Operator>
struct OnTensors;

template <class... Rest, void (*Operator)(Call&, const View&, Rest...)>
struct OnTensors<Operator> {
  static void run(Tensor x, typename FromTorch<std::decay_t<Rest>>::Type... rest) {
    Call call(x);
    Operator(call, view_of(x), FromTorch<std::decay_t<Rest>>::convert(rest)...);
  }
};

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("linear_out", TORCH_BOX(&OnTensors<linear>::run));
  library.impl("norm_out", TORCH_BOX(&OnTensors<norm>::run));
  library.impl("mlp_out", TORCH_BOX(&OnTensors<mlp>::run));
  library.impl("attention_out", TORCH_BOX(&OnTensors<attention>::run));
  library.impl("attend_out", TORCH_BOX(&OnTensors<attend>::run));
  library.impl("depthwise_out", TORCH_BOX(&OnTensors<depthwise>::run));
  library.impl("elementwise_out", TORCH_BOX(&OnTensors<elementwise>::run));
  library.impl("merge_out", TORCH_BOX(&OnTensors<merge>::run));
  library.impl("run_program", TORCH_BOX(&run_program));
}

}  // namespace

// Torch's macros quote their first argument, so S4EXT_NAMESPACE must be expanded before them.
#define S4EXT_SCHEMAS(space) STABLE_TORCH_LIBRARY_FRAGMENT(space, library)
#define S4EXT_KERNELS(space, device) STABLE_TORCH_LIBRARY_IMPL(space, device, library)

S4EXT_SCHEMAS(S4EXT_NAMESPACE) {
  library.def(
      "linear_out(Tensor x, Tensor? norm_weight, Tensor? norm_bias, float eps, Tensor weight, "
      "Tensor? bias, bool gelu, Tensor? residual, Tensor(a!) out) -> ()");
  library.def(
      "norm_out(Tensor x, Tensor? weight, Tensor? bias, float eps, Tensor? token_sizes, Tensor(a!) "
      "out) -> ()");
  library.def(
      "mlp_out(Tensor x, Tensor? norm_weight, Tensor? norm_bias, float eps, Tensor w1, Tensor? b1, "
      "int activation, bool gated, Tensor[] w2, Tensor[] b2, int[] hidden, bool add_input, "
      "Tensor(a!)[] outs) -> ()");
  library.def(
      "attention_out(Tensor x, Tensor? norm_weight, Tensor? norm_bias, float eps, Tensor w_qkv, "
      "Tensor? b_qkv, Tensor[] w_out, Tensor[] b_out, int[] num_heads, int head_dim, "
      "Tensor? q_norm_weight, Tensor? q_norm_bias, float q_eps, "
      "Tensor? k_norm_weight, Tensor? k_norm_bias, float k_eps, "
      "Tensor? key_tables, Tensor? value_tables, int grid_rows, Tensor? window_bias, int shift, "
      "int queries, bool add_input, Tensor? token_sizes, bool mean_keys, int key_dim, Tensor(a!)[] "
      "outs) -> ()");
  library.def(
      "attend_out(Tensor q, Tensor k, Tensor v, int head_dim, Tensor? token_sizes, Tensor(a!) out) "
      "-> ()");
  library.def(
      "depthwise_out(Tensor x, Tensor filter, Tensor bias, Tensor residual, bool gelu, "
      "Tensor(a!) out) -> ()");
  library.def("elementwise_out(Tensor x, Tensor? bias, int activation, Tensor(a!) out) -> ()");
  library.def(
      "merge_out(Tensor x, Tensor keys, Tensor? token_sizes, int prefix, int count, Tensor(a!) "
      "out_sizes, Tensor(b!) out) -> ()");
  library.def(
      "run_program(Tensor routines, Tensor calls, Tensor(a!)[] tensors, int first, int lanes=1, "
      "int divided=0) -> int");
}

S4EXT_KERNELS(S4EXT_NAMESPACE, CPU) { implement(library); }
S4EXT_KERNELS(S4EXT_NAMESPACE, CUDA) { implement(library); }

}  // namespace s4ext::bindings
