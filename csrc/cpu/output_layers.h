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
      layers_.push_back({Dense<T>(layer, width, inputs, kCutGroup, context), cuts.data()});
    }
  }

  int64_t code_bytes(int64_t rows) const {
    int64_t most = 0;
    for (const Prepared& each : layers_) most = std::max(most, each.layer.code_bytes(rows));
    return most;
  }

  // The layer, if there is just one and it is int8.
  const Dense<T>* lone_int8() const {
    return layers_.size() == 1 && layers_[0].layer.is_int8() ? &layers_[0].layer : nullptr;
  }

  // The last three are as in IntoOutputs.
  template <class Places>
  void write(Matrix<Operand<T>> inner, int64_t rows, void* codes, int64_t first_row,
             Matrix<const T> residual, Places places) const {
    for (const auto& [layer, cuts] : layers_) {
      layer.apply(layer.read(inner, rows, codes), {0, width_},
                  IntoOutputs<T, Places>{cuts, first_row, width_, residual, places});
    }
  }

 private:
  struct Prepared {
    Dense<T> layer;
    const Cut* cuts;
  };

  int64_t width_;
  std::vector<Prepared> layers_;
};

}  // namespace
}  // namespace s4ext::cpu
