// A layer whose weights are floats or int8, behind one way of multiplying by it.
#pragma once

namespace s4ext::cpu {
namespace {

template <class Element>
constexpr bool kIsBf16 = std::is_same_v<std::remove_const_t<Element>, Bf16>;

template <class Element>
AnyRows any_rows(Matrix<Element> matrix) {
  return {matrix.data, matrix.ld, kIsBf16<Element>};
}

// Each emitter that a layer takes has a `for_int8`, which does the same. A lone output goes in
// `cut`.
template <class Element>
Int8Outputs for_int8(const IntoScratch<Element>& emit, Cut& cut) {
  cut.out = emit.to.data;
  return {.cuts = &cut,
          .ld = emit.to.ld,
          .is_bf16 = kIsBf16<Element>,
          .first_column = emit.first,
          .is_cached = true};
}

template <class T, class Places>
Int8Outputs for_int8(const IntoOutputs<T, Places>& emit, Cut&) {
  Int8Outputs to = {.cuts = emit.cuts,
                    .ld = emit.width,
                    .is_bf16 = kIsBf16<T>,
                    .first_row = emit.first_row,
                    .residual = any_rows(emit.residual)};
  if constexpr (std::is_pointer_v<Places>) to.places = to.residual_places = emit.places;
  return to;
}

// Rows that a layer has read, and can now multiply.
template <class Op>
struct Inputs {
  Matrix<Op> matrix;
  int64_t rows;
  void* codes;
};

template <class T>
class Dense {
  using Op = Operand<T>;
  static constexpr int64_t kAllInputs = std::numeric_limits<int64_t>::max();

 public:
  // `cuts` are numbers of inputs.
  Dense(const Layer& layer, int64_t outputs, std::vector<int64_t> cuts, int64_t group,
        Context& context)
      : cuts_(std::move(cuts)) {
    if (layer.is_int8()) {
      kernels_ = &active_int8_kernels();
      int8_ = {layer, kIsBf16<T>, groups_of(cuts_, group)};
    } else {
      floats_ = packed<T>(layer, outputs, cuts_.back(), context);
    }
  }

  Dense(const Layer& layer, int64_t outputs, int64_t inputs, Context& context)
      : Dense(layer, outputs, {inputs}, kRowGroup, context) {}

  // Of the scratch that `read` takes, for up to so many rows.
  int64_t code_bytes(int64_t rows) const {
    return kernels_ ? kernels_->scratch_bytes(int8_, rows) : 0;
  }

  bool is_int8() const { return kernels_ != nullptr; }

  // Takes norm?(x). A float layer copies that into `staged`.
  Inputs<Op> read(Matrix<const T> x, const Norm& norm, int64_t rows, Matrix<Op> staged,
                  void* codes) const {
    if (kernels_) {
      kernels_->quantise(int8_, any_rows(x), norm, rows, 0, cuts_.back(), codes);
    } else {
      stage_rows(x, rows, cuts_.back(), norm, staged);
    }
    return {staged, rows, codes};
  }

  // Takes an operand as it is. An int8 layer may take it in `part`s of whole groups.
  Inputs<Op> read(Matrix<Op> x, int64_t rows, void* codes, Columns part = {0, kAllInputs}) const {
    if (kernels_) kernels_->quantise(int8_, any_rows(x), {}, rows, part.begin, part.end, codes);
    return {x, rows, codes};
  }

  // As `multiply`. Only an emitter with outputs for several cuts gets code for them.
  template <class Emit>
  void apply(const Inputs<Op>& x, Columns columns, const Emit& emit) const {
    if (kernels_) {
      Cut cut{};
      return kernels_->multiply(int8_, x.codes, x.rows, columns.begin, columns.end,
                                for_int8(emit, cut));
    }
    const auto [panels, bias] = floats_;
    if constexpr (requires { emit.cuts; }) {
      if (cuts_.size() > 1)
        return multiply(x.matrix, x.rows, panels, columns, bias, Cuts{cuts_}, emit);
    }
    multiply(x.matrix, x.rows, panels, columns, bias, OneCut{cuts_[0]}, emit);
  }

 private:
  std::vector<int64_t> cuts_;
  PackedLayer<T> floats_ = {};
  const Int8Kernels* kernels_ = nullptr;
  Int8Layer int8_ = {};
};

}  // namespace
}  // namespace s4ext::cpu
