// The last layer of an MLP or of attention. Siblings that share it are its sums at earlier cuts;
// refitted siblings each multiply the same rows by a layer of their own.
#pragma once

namespace s4ext::cpu {
namespace {

template <class T>
class OutputLayers {
 public:
  // A cut's size counts units of `unit` inputs.
  OutputLayers(const std::vector<OutputLayer>& layers, int64_t unit, int64_t width,
               Context& context)
      : width_(width) {
    for (const auto& [layer, cuts] : layers) {
      std::vector<int64_t> inputs;
      for (const Cut& cut : cuts) inputs.push_back(cut.size * unit);
      layers_.push_back({packed<T>(layer, width, inputs.back(), context), inputs, cuts.data()});
    }
  }

  // The last three are as in IntoOutputs.
  template <class Places>
  void write(Matrix<Operand<T>> inner, int64_t rows, int64_t first_row, Matrix<const T> residual,
             Places places) const {
    for (const auto& [layer, inputs, cuts] : layers_) {
      const IntoOutputs<T, Places> emit{cuts, first_row, width_, residual, places};
      // The usual single cut gets code of its own, which need not keep its sums.
      if (inputs.size() == 1) {
        multiply(inner, rows, layer.panels, {0, width_}, layer.bias, OneCut{inputs[0]}, emit);
      } else {
        multiply(inner, rows, layer.panels, {0, width_}, layer.bias, Cuts{inputs}, emit);
      }
    }
  }

 private:
  struct Prepared {
    PackedLayer<T> layer;
    std::vector<int64_t> inputs;  // at each cut
    const Cut* cuts;
  };

  int64_t width_;
  std::vector<Prepared> layers_;
};

}  // namespace
}  // namespace s4ext::cpu
