// A linear layer's slice, packed for one call, in either direction.
#pragma once

namespace s4ext::cpu {
namespace {

class Product {
 public:
  static Product forward(const Layer& layer, int64_t outputs, int64_t inputs, Context& context) {
    const Product product(outputs, inputs, static_cast<const float*>(layer.bias), context);
    const Panels<Op> to = product.panels_;
    in_parallel(layer, outputs, inputs, context, [&](Input rows, int64_t first, int64_t count) {
      pack_rows(rows, count, inputs, Panels<Op>{to.at(first), to.ld});
    });
    return product;
  }

  // From the gradient of the layer's outputs to that of its inputs.
  static Product backward(const Layer& layer, int64_t outputs, int64_t inputs, Context& context) {
    const Product product(inputs, outputs, kNoBias, context);
    in_parallel(layer, outputs, inputs, context, [&](Input rows, int64_t first, int64_t count) {
      pack_columns(rows, count, inputs, product.panels_, first / kPair<Op>);
    });
    return product;
  }

  template <class Emit>
  void operator()(Operands x, int64_t rows, const Emit& emit) const {
    multiply(x, rows, panels_, {0, to_}, bias_, OneCut{from_}, emit);
  }

 private:
  Product(int64_t to, int64_t from, const float* bias, Context& context)
      : panels_(shared_scratch(context, [&](Arena& arena) { return arena.panels<Op>(to, from); })),
        bias_(bias),
        to_(to),
        from_(from) {}

  template <class Pack>
  static void in_parallel(const Layer& layer, int64_t outputs, int64_t inputs, Context& context,
                          const Pack& pack) {
    const int64_t size = round_up(ceil_div(kLeastElements, inputs), kPanelWidth);
    for_each_item(
        context, outputs, size, [](Arena&) { return nullptr; },
        [&](auto, int64_t first, int64_t count) {
          pack(matrix_of<float>(layer.weight).from(first), first, count);
        });
  }

  Panels<Op> panels_;
  const float* bias_;
  int64_t to_, from_;
};

}  // namespace
}  // namespace s4ext::cpu
