// Rearranges matrices into panels (panels.h): weights once, keys and values for each head.
#pragma once

namespace s4ext::cpu {
namespace {

// One vector of words from a row that has `remaining` inputs left, filled up with zeros.
template <class Op, class Source>
S4EXT_INLINE Words load_words(const Source* from, int64_t remaining) {
#ifdef S4EXT_BF16_DOT
  if constexpr (kPair<Op> == 2) return load_pairs(from, remaining);
#endif
  return (Words)load(from, lanes_within(remaining));
}

// Packs a matrix of [outputs, inputs].
template <class Op, class Source>
void pack_rows(Source from, int64_t outputs, int64_t inputs, Panels<Op> to) {
  const int64_t words = ceil_div(inputs, kPair<Op>);
  for (int64_t output = 0; output < round_up(outputs, kPanelWidth); output += kLanes) {
    for (int64_t word = 0; word < words; word += kLanes) {
      const int64_t input = word * kPair<Op>;
      Words block[kLanes];
      S4EXT_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        block[i] = output + i < outputs
                       ? load_words<Op>(from.row(output + i) + input, inputs - input)
                       : Words{};
      }
      transpose(block);
      S4EXT_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (word + i < words) store_vector(to.at(output, word + i), block[i]);
      }
    }
  }
}

// Packs a matrix of [inputs, outputs], as the inputs from word `first_word` on.
template <class Op, class Source>
void pack_columns(Source from, int64_t inputs, int64_t outputs, Panels<Op> to,
                  int64_t first_word = 0) {
  for (int64_t input = 0; input < inputs; input += kPair<Op>) {
    const int64_t word = first_word + input / kPair<Op>;
    const auto* row = from.row(input);
#ifdef S4EXT_BF16_DOT
    if constexpr (kPair<Op> == 2) {
      for (int64_t output = 0; output < outputs; output += 2 * kLanes) {
        const int64_t left = outputs - output;
        const Words first = load_pairs(row + output, left);
        const Words second =
            input + 1 < inputs ? load_pairs(from.row(input + 1) + output, left) : Words{};
        store_vector(to.at(output, word), zip_halves<0>(first, second));
        if (left > kLanes)
          store_vector(to.at(output + kLanes, word), zip_halves<kLanes>(first, second));
      }
      continue;
    }
#endif
    for (int64_t output = 0; output < outputs; output += kLanes) {
      store_vector(to.at(output, word), load(row + output, lanes_within(outputs - output)));
    }
  }
}

template <class T>
void pack_weight(Rows weight, int64_t outputs, int64_t inputs, void* panels, Context& context) {
  using Op = Operand<T>;
  const Panels<Op> to = {static_cast<Op*>(panels), panel_ld(inputs, kPair<Op>)};
  const int64_t last_word = panel_depth(inputs, kPair<Op>) - 1;
  for_each_item(
      context, outputs, 4 * kPanelWidth, [](Arena&) { return nullptr; },
      [&](auto, int64_t first, int64_t count) {
        for (int64_t output = 0; output < round_up(count, kPanelWidth); output += kLanes) {
          store_vector(to.at(first + output, last_word), Words{});
        }
        pack_rows(matrix_of<T>(weight).from(first), count, inputs, Panels<Op>{to.at(first), to.ld});
      });
}

template <class T>
struct PackedLayer {
  Panels<Operand<T>> panels;
  const T* bias;
};

// The layer's panels: the caller's if it has packed them, or else a copy of the slice in use.
template <class T>
PackedLayer<T> packed(const Layer& layer, int64_t outputs, int64_t inputs, Context& context) {
  using Op = Operand<T>;
  const auto* bias = static_cast<const T*>(layer.bias);
  if (layer.packed) {
    return {{static_cast<Op*>(const_cast<void*>(layer.weight.data)), layer.weight.ld}, bias};
  }
  const auto panels =
      shared_scratch(context, [&](Arena& arena) { return arena.panels<Op>(outputs, inputs); });
  pack_weight<T>(layer.weight, outputs, inputs, panels.data, context);
  return {panels, bias};
}

}  // namespace
}  // namespace s4ext::cpu
