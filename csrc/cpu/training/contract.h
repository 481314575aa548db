// The contract of the training kernels, which take fp32 on a CPU. That of kernels.h holds,
// except that activations are contiguous, and no weight comes packed.
//
// A parameter's gradient is summed over each thread's run of the rows, and then over the threads in
// order. So its bits depend on the number of threads, and never on their timing.
#pragma once

#include <array>

#include "kernels.h"

namespace s4ext::cpu {

// What a forward pass leaves for its backward pass, in a layout that only the kernels know.
struct Kept {
  int64_t threads;  // of the forward pass, since they decide the layout
  void* data;       // `kept_bytes`, on a cache line
};

// out = gelu?(norm?(x) W^T + b), for each of `rows` rows of x.
struct DenseArgs {
  int64_t rows, inputs, outputs;
  const float* x;
  Norm norm;
  Layer reader;
  bool gelu;
  Kept kept;
};

// A square convolution of maps of [height, width, channels], padded with zeros on both axes.
struct Stencil {
  int64_t size, stride, before;
  int64_t height, width, channels, out_height, out_width;
  bool is_planar;  // the maps lie as [channels, height, width], though their gradient does not

  int64_t inputs() const { return size * size * channels; }
  int64_t places() const { return out_height * out_width; }
};

// y = patch W^T + b for each place, where a patch is [size, size, channels].
// out = y or, with a norm, relu(norm(y)) by the batch's own mean and variance of each channel.
struct ConvolutionArgs {
  int64_t images, outputs;
  const float* x;
  Stencil stencil;
  Layer reader;
  Norm norm;
  float* moments;  // [2, outputs]: a norm's forward pass writes the means and unbiased variances
  Kept kept;
};

// out = writer(inner(reader(norm(x)))) (+ x), for the first `queries` tokens of each image.
// With a `head_dim`, `inner` is attention with `units` heads, as in AttentionArgs. Without, it is
// the activation of `units` channels, and each row counts as an image of one token.
struct BranchArgs {
  int64_t images, tokens, queries, width;
  const float* x;
  Norm norm;
  Layer reader, writer;
  int64_t units, head_dim, key_dim;
  Activation activation;
  bool add_input;
  Kept kept;

  int64_t head_rows() const { return 2 * key_dim + head_dim; }
  int64_t reader_outputs() const { return head_dim ? units * head_rows() : units; }
  int64_t writer_inputs() const { return head_dim ? units * head_dim : units; }
};

// Contiguous, in the shape of the whole parameter, of which a vector is one row. A kernel writes
// each element once: those outside the slice are zero. It is absent if the parameter is.
struct Gradient {
  float* data = nullptr;
  int64_t rows = 0, columns = 0;
};

struct LayerGradients {
  Gradient weight, bias;
};

struct Gradients {
  const float* of_out;
  float* of_x;  // may be null, and is then skipped, unless a layer norm reads x
  LayerGradients norm, reader, writer;
};

template <class Args>
struct Passes {
  size_t (*kept_bytes)(const Args&);
  void (*forward)(const Args&, float* out, Context&);
  void (*backward)(const Args&, const Gradients&, Context&);
};

// In place, for each contiguous matrix x: x /= max(|x|, least_norm), and then so many times
// x = a x + b x x^T x + c (x x^T)^2 x. Its bits do not depend on the threads.
struct NewtonSchulzArgs {
  struct Target {
    float* data;
    int64_t rows, columns;
  };

  std::vector<Target> targets;
  std::array<float, 3> coefficients;
  int64_t iterations;
  float least_norm;
};

struct TrainingKernels {
  Passes<DenseArgs> dense;
  Passes<ConvolutionArgs> convolution;
  Passes<BranchArgs> mlp, attention;
  void (*newton_schulz)(const NewtonSchulzArgs&, Context&);
};

// The last rounds the operands of its matrix multiplications to bf16, as autocast does.
extern const TrainingKernels kPortableTraining, kAvx2Training, kAvx512Training, kAvx512Bf16Training;

// Those of the active instruction set. Null if `bf16` asks for instructions that it lacks.
const TrainingKernels* active_training_kernels(bool bf16);

}  // namespace s4ext::cpu
