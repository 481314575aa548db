// The contract of the training kernels, which take fp32 on a CPU. That of kernels.h holds,
// except that activations are contiguous, and no weight comes packed.
//
// A parameter's gradient is summed over each thread's run of the rows, and then over the threads in
// order. So its bits depend on the number of threads, and never on their timing.
#pragma once

#include "kernels.h"

namespace s4ext::cpu {

// What a forward pass leaves for its backward pass, in a layout that only the kernels know.
struct Kept {
  int64_t threads;  // of the forward pass, since they decide the layout
  void* data;       // `kept_bytes`, on a cache line
};

// out = gelu?(norm?(x) W^T + b), for each of `rows` rows of x.
// With a stencil, x is [images, height, width, channels], padded with zeros on both axes, and a row
// is what one output reads of it: [size, size, channels]. There is then no norm.
struct DenseArgs {
  struct Stencil {
    int64_t size = 0, stride, before;  // absent if `size` is 0
    int64_t height, width, channels, out_height, out_width;
  };

  int64_t rows, inputs, outputs;
  const float* x;
  Stencil stencil;
  Norm norm;
  Layer reader;
  bool gelu;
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
  float* of_x;  // may be null for a dense layer with no norm, which then skips it
  LayerGradients norm, reader, writer;
};

template <class Args>
struct Passes {
  size_t (*kept_bytes)(const Args&);
  void (*forward)(const Args&, float* out, Context&);
  void (*backward)(const Args&, const Gradients&, Context&);
};

struct TrainingKernels {
  Passes<DenseArgs> dense;
  Passes<BranchArgs> mlp, attention;
};

// The last rounds the operands of its matrix multiplications to bf16, as autocast does.
extern const TrainingKernels kPortableTraining, kAvx2Training, kAvx512Training, kAvx512Bf16Training;

// Those of the active instruction set. Null if `bf16` asks for instructions that it lacks.
const TrainingKernels* active_training_kernels(bool bf16);

}  // namespace s4ext::cpu
