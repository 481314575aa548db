// The training kernels as torch operators. s4ext/ops/training.py makes them differentiable.
//
// A forward operator returns its output and what it keeps. Its backward operator takes the same
// arguments and those, and returns the gradient of each tensor: of x, unless it is neither wanted
// nor needed, and then of the parameters.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "bindings/arguments.h"
#include "cpu/training/contract.h"

namespace s4ext::bindings {
namespace {

using Tensors = std::vector<Tensor>;
using Parameters = std::vector<std::optional<Tensor>>;
using Numbers = std::vector<int64_t>;

constexpr uintptr_t kKeptAlignment = 64;

Numbers shape_of(const Tensor& tensor) { return {tensor.sizes().begin(), tensor.sizes().end()}; }

const cpu::TrainingKernels& kernels_for(const Call& call, bool bf16) {
  require(call.dtype() == DType::fp32, "the training kernels take float32");
  const cpu::TrainingKernels* kernels = cpu::active_training_kernels(bf16);
  require(kernels != nullptr, "the active instruction set cannot multiply in bf16");
  return *kernels;
}

// One call. Its `parameters` are the weight and the bias of the norm, the reader and any writer.
// Its `options` start with the forward pass's threads, and whether to multiply in bf16.
template <class Args>
class Pass {
 public:
  Tensors forward() {
    const Tensor out = empty(out_shape_), kept = empty({kept_bytes()}, ScalarType::Byte);
    args_.kept.data = kept.mutable_data_ptr();
    passes_->forward(args_, static_cast<float*>(out.mutable_data_ptr()), call_);
    return {out, kept};
  }

  Tensors backward(const Tensor& kept, const Tensor& of_out, bool wants_x) {
    const View view = view_of(kept);
    require(kept.is_cpu() && view.type == ScalarType::Byte && view.dim() == 1 &&
                view.is_contiguous() && view.size(0) == kept_bytes() &&
                view.span() <= view.stored &&
                reinterpret_cast<uintptr_t>(view.data) % kKeptAlignment == 0,
            "`kept` is not what the forward pass of this call keeps");
    args_.kept.data = kept.mutable_data_ptr();
    Tensors results;
    const auto result = [&](const Numbers& shape) {
      return static_cast<float*>(results.emplace_back(empty(shape)).mutable_data_ptr());
    };
    const auto gradient = [&](const std::optional<Tensor>& of) -> cpu::Gradient {
      if (!of) return {};
      const Numbers shape = shape_of(*of);
      return {result(shape), shape.size() == 2 ? shape[0] : 1, shape.back()};
    };
    const auto layer = [&](size_t first) -> cpu::LayerGradients {
      if (first == parameters_.size()) return {};
      return {gradient(parameters_[first]), gradient(parameters_[first + 1])};
    };
    const cpu::Gradients gradients = {input("of_out", view_of(of_out), out_shape_),
                                      wants_x || needs_x_ ? result(x_shape_) : nullptr, layer(0),
                                      layer(2), layer(4)};
    passes_->backward(args_, gradients, call_);
    return results;
  }

 protected:
  Pass(const Tensor& x, const Parameters& parameters, size_t layers, const Numbers& options)
      : x_(x), parameters_(parameters), call_(x), x_shape_(shape_of(x)) {
    require(parameters.size() == 2 * layers && options.size() >= 2, "this call takes ", 2 * layers,
            " parameters, and options");
    require(x.dim() >= 2 && x.numel() > 0, "x must have rows, but has shape ", Shape{{x_shape_}});
    args_.kept.threads = checked_size("the threads", options[0]);
    kernels_ = &kernels_for(call_, options[1]);
  }

  const float* input(std::string_view name, const View& view, const Numbers& shape) {
    const void* data = call_.input(name, view, std::ssize(shape));
    require(std::ranges::equal(view.sizes, shape) && view.is_contiguous(), name,
            " must be contiguous with shape ", Shape{{shape}}, ", but has shape ", view.sizes);
    return static_cast<const float*>(data);
  }

  Norm norm(double eps, int64_t width) { return call_.norm(view(0), view(1), eps, width); }

  Layer layer(std::string_view name, size_t first, int64_t outputs, int64_t inputs) {
    require(parameters_[first].has_value(), name, " is missing");
    return {call_.matrix(name, *view(first), outputs, inputs),
            call_.vector(std::string("the bias of ").append(name), view(first + 1), outputs)};
  }

  Tensor empty(const Numbers& shape, ScalarType type = ScalarType::Float) const {
    return torch::stable::new_empty(x_, shape, type);
  }

  const Tensor& x_;
  const Parameters& parameters_;
  Call call_;
  Numbers x_shape_, out_shape_;
  Args args_{};
  const cpu::TrainingKernels* kernels_;
  const cpu::Passes<Args>* passes_ = nullptr;
  bool needs_x_ = true;  // a layer norm's gradients come only with that of x

 private:
  int64_t kept_bytes() const { return static_cast<int64_t>(passes_->kept_bytes(args_)); }

  OptionalView view(size_t index) const {
    return parameters_[index] ? OptionalView(view_of(*parameters_[index])) : std::nullopt;
  }
};

// Its own options are [outputs, gelu].
struct Dense : Pass<cpu::DenseArgs> {
  Dense(const Tensor& x, const Parameters& parameters, double eps, const Numbers& options)
      : Pass(x, parameters, 2, options) {
    require(options.size() == 4, "a dense layer takes four options");
    args_.x = input("x", view_of(x), x_shape_);
    passes_ = &kernels_->dense, needs_x_ = parameters[0].has_value();
    args_.inputs = checked_size("the width of x", x_shape_.back());
    args_.rows = x.numel() / args_.inputs;
    args_.outputs = checked_size("out_features", options[2]), args_.gelu = options[3];
    out_shape_ = x_shape_, out_shape_.back() = args_.outputs;
    args_.norm = norm(eps, args_.inputs);
    args_.reader = layer("weight", 2, args_.outputs, args_.inputs);
  }
};

// Its own options are [outputs, size, stride, before, after]. Its maps may lie as planes. With a
// norm, its forward pass also returns the batch's moments.
struct Convolution : Pass<cpu::ConvolutionArgs> {
  Convolution(const Tensor& x, const Parameters& parameters, double eps, const Numbers& options)
      : Pass(x, parameters, 2, options) {
    require(options.size() == 7 && x.dim() == 4,
            "a convolution takes seven options, and x of four dimensions");
    passes_ = &kernels_->convolution, needs_x_ = false;
    View maps = view_of(x);
    const bool is_planar = !maps.is_contiguous();
    const auto ordered = [&](Shape of) {
      return is_planar ? Numbers{of[0], of[3], of[1], of[2]} : Numbers(of.begin(), of.end());
    };
    const Numbers sizes = ordered(maps.sizes), strides = ordered(maps.strides);
    maps.sizes = Shape{{sizes}}, maps.strides = Shape{{strides}};
    args_.x = input("x", maps, sizes);
    const cpu::Stencil s = stencil(options[3], options[4], options[5], options[6], is_planar);
    args_.stencil = s, args_.images = x_shape_[0];
    args_.outputs = checked_size("out_features", options[2]);
    out_shape_ = {args_.images, s.out_height, s.out_width, args_.outputs};
    args_.norm = norm(eps, args_.outputs);
    args_.reader = layer("weight", 2, args_.outputs, s.inputs());
    require(!args_.norm.weight || args_.images * s.places() > 1,
            "a batch norm needs more than one value of each channel: train on larger batches");
  }

  Tensors forward() {
    if (!args_.norm.weight) return Pass::forward();
    const Tensor moments = empty({2, args_.outputs});
    args_.moments = static_cast<float*>(moments.mutable_data_ptr());
    Tensors results = Pass::forward();
    results.push_back(moments);
    return results;
  }

  cpu::Stencil stencil(int64_t size, int64_t stride, int64_t before, int64_t after,
                       bool is_planar) const {
    checked_size("the stencil's size", size);
    checked_size("the stride", stride);
    require(std::min(before, after) >= 0 && std::max(before, after) <= size,
            "the padding must be from 0 to the stencil's size");
    const auto side = [&](int64_t given) {
      require(before + checked_size("a side of the maps", given) + after >= size,
              "the padded maps are smaller than the stencil");
      return (before + given + after - size) / stride + 1;
    };
    const int64_t height = x_shape_[1], width = x_shape_[2];
    const int64_t channels = checked_size("the channels", x_shape_[3]);
    checked_size("a patch", checked_size("a patch", size * size) * channels);
    return {size, stride, before, height, width, channels, side(height), side(width), is_planar};
  }
};

// Its own options are [units, add_input] and then an MLP's [activation], or attention's
// [queries, head_dim, key_dim].
struct Branch : Pass<cpu::BranchArgs> {
  Branch(const Tensor& x, const Parameters& parameters, double eps, const Numbers& options)
      : Pass(x, parameters, 3, options) {
    require(options.size() == 5 || (options.size() == 7 && x.dim() == 3),
            "an MLP takes five options, and attention seven, with x of three dimensions");
    require(parameters[0].has_value(), "a branch needs a norm");
    args_.x = input("x", view_of(x), x_shape_);
    args_.width = checked_size("the width of x", x_shape_.back());
    args_.units = checked_size("the units", options[2]), args_.add_input = options[3];
    out_shape_ = x_shape_;
    options.size() == 5 ? read_mlp(options[4]) : read_attention(options[4], options[5], options[6]);
    args_.norm = norm(eps, args_.width);
    args_.reader = layer("the first weight", 2, args_.reader_outputs(), args_.width);
    args_.writer = layer("the second weight", 4, args_.width, args_.writer_inputs());
  }

  void read_mlp(int64_t activation) {
    require(activation >= 0 && activation < static_cast<int64_t>(Activation::none),
            "no activation has the number ", activation);
    passes_ = &kernels_->mlp;
    args_.images = x_.numel() / args_.width, args_.tokens = args_.queries = 1;
    args_.activation = static_cast<Activation>(activation);
  }

  void read_attention(int64_t queries, int64_t head_dim, int64_t key_dim) {
    passes_ = &kernels_->attention;
    args_.images = x_shape_[0], args_.tokens = checked_size("the tokens", x_shape_[1]);
    require(queries >= 1 && queries <= args_.tokens, "queries must be from 1 to ", args_.tokens,
            ", not ", queries);
    require(key_dim >= 1 && key_dim <= head_dim && head_dim <= kMaxHeadDim,
            "key_dim must be from 1 to head_dim, which is at most ", kMaxHeadDim);
    out_shape_[1] = args_.queries = queries, args_.head_dim = head_dim, args_.key_dim = key_dim;
  }
};

template <class Kind>
Tensors forward(Tensor x, Parameters parameters, double eps, Numbers options) {
  return Kind(x, parameters, eps, options).forward();
}

template <class Kind>
Tensors backward(Tensor x, Parameters parameters, double eps, Numbers options, Tensor kept,
                 Tensor of_out, bool wants_x) {
  return Kind(x, parameters, eps, options).backward(kept, of_out, wants_x);
}

void newton_schulz(Tensors matrices, double a, double b, double c, int64_t iterations,
                   double least_norm, bool bf16) {
  require(!matrices.empty(), "there are no matrices");
  Call call(matrices[0]);
  const cpu::TrainingKernels& kernels = kernels_for(call, bf16);
  cpu::NewtonSchulzArgs args = {{}, {float(a), float(b), float(c)}, iterations, float(least_norm)};
  for (const Tensor& matrix : matrices) {
    const Numbers shape = shape_of(matrix);
    require(shape.size() == 2, "a matrix has two dimensions, not the shape ", Shape{{shape}});
    void* data = call.output(output_of(matrix), shape, ScalarType::Float);
    args.targets.push_back({static_cast<float*>(data), checked_size("the rows", shape[0]),
                            checked_size("the columns", shape[1])});
  }
  kernels.newton_schulz(args, call);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(s4ext, library) {
  for (const std::string kind : {"dense", "convolution", "branch"}) {
    const std::string shared = "(Tensor x, Tensor?[] parameters, float eps, int[] options";
    library.def((kind + "_forward" + shared + ") -> Tensor[]").c_str());
    library.def(
        (kind + "_backward" + shared + ", Tensor kept, Tensor of_out, bool wants_x) -> Tensor[]")
            .c_str());
  }
  library.def(
      "newton_schulz(Tensor(a!)[] matrices, float a, float b, float c, int iterations, float "
      "least_norm, bool bf16) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(s4ext, CPU, library) {
  library.impl("dense_forward", TORCH_BOX(&forward<Dense>));
  library.impl("dense_backward", TORCH_BOX(&backward<Dense>));
  library.impl("convolution_forward", TORCH_BOX(&forward<Convolution>));
  library.impl("convolution_backward", TORCH_BOX(&backward<Convolution>));
  library.impl("newton_schulz", TORCH_BOX(&newton_schulz));
  library.impl("branch_forward", TORCH_BOX(&forward<Branch>));
  library.impl("branch_backward", TORCH_BOX(&backward<Branch>));
}

}  // namespace s4ext::bindings
