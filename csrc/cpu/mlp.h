// The whole MLP block for a few rows at a time, so that the hidden layer stays in one core's cache.
#pragma once

namespace s4ext::cpu {
namespace {

template <class Op>
struct GeluIntoScratch {
  static constexpr bool kTakesPadding = true;
  Matrix<Op> to;
  int64_t first = 0;  // as in IntoScratch
  Gelu<Op> gelu = {};

  S4EXT_INLINE void operator()(size_t, int64_t row, int64_t column, auto values) const {
    values.apply(gelu);
    values.store_padded(to.row(row) + (column - first));
  }
};

template <class Op>
Int8Outputs for_int8(const GeluIntoScratch<Op>& emit, Cut& cut) {
  Int8Outputs to = for_int8(IntoScratch<Op>{emit.to, emit.first}, cut);
  to.with_gelu = true;
  return to;
}

// What a row counts as in an item. Codes are wider without VNNI, and each cut adds some: this holds
// them to twice kItemBytes, and so within the scratch that the memory limit allows a thread.
inline int64_t with_codes(int64_t row_bytes, int64_t item_code_bytes) {
  return std::max(row_bytes, item_code_bytes / kItemRows / 2);
}

// The usual int8 case. The hidden layer is quantised a group at a time, and only its codes are
// kept.
template <class T>
void mlp_by_groups(const MlpArgs& args, const Dense<T>& fc1, const Dense<T>& fc2,
                   Context& context) {
  using Op = Operand<T>;
  struct Scratch {
    Matrix<Op> staged, group;
    char *codes, *hidden_codes;
  };
  const int64_t width = args.width;
  const int64_t row_bytes = with_codes(width + args.hidden + kCutGroup * sizeof(Op),
                                       fc1.code_bytes(kItemRows) + fc2.code_bytes(kItemRows));
  // More than kItemRows, so that a ViT's image of 197 tokens fetches the weights once.
  const int64_t size =
      item_size(args.rows, std::min(2 * kItemRows, kItemBytes / row_bytes), kTileRows, context);
  for_each_item(
      context, args.rows, size,
      [&](Arena& arena) {
        return Scratch{arena.matrix<Op>(size, width), arena.matrix<Op>(size, kCutGroup),
                       arena.take<char>(fc1.code_bytes(size)),
                       arena.take<char>(fc2.code_bytes(size))};
      },
      [&](const Scratch& s, int64_t first, int64_t rows) {
        const Matrix<const T> x = matrix_of<T>(args.x).from(first);
        const Inputs<Op> inputs = fc1.read(x, args.norm, rows, s.staged, s.codes);
        Inputs<Op> hidden{};
        for (int64_t begin = 0; begin < args.hidden; begin += kCutGroup) {
          const Columns group = {begin, std::min(args.hidden, begin + kCutGroup)};
          fc1.apply(inputs, group, GeluIntoScratch<Op>{s.group, begin});
          hidden = fc2.read(s.group, rows, s.hidden_codes, group);
        }
        fc2.apply(hidden, {0, width},
                  IntoOutputs<T>{args.fc2[0].cuts.data(), first, width,
                                 args.add_input ? x : Matrix<const T>{}});
      });
}

template <class T>
void mlp(const MlpArgs& args, Context& context) {
  using Op = Operand<T>;
  struct Scratch {
    Matrix<Op> staged, hidden;
    char* codes;
  };
  const int64_t width = args.width, outputs = args.fc1_outputs();
  // A gate reads two vectors for each that it writes.
  const int64_t columns = args.gated ? round_up(outputs, 2 * kLanes) : outputs;
  const Dense<T> fc1(args.fc1, outputs, width, context);
  const OutputLayers<T> fc2(args.fc2, 1, width, context);
  if (args.is_plain_gelu() && fc2.lone_int8())
    return mlp_by_groups(args, fc1, *fc2.lone_int8(), context);
  const int64_t row_bytes = with_codes((width + outputs) * sizeof(Op), fc2.code_bytes(kItemRows));
  const int64_t size = rows_per_item(args.rows, row_bytes, context);
  for_each_item(
      context, args.rows, size,
      [&](Arena& arena) {
        return Scratch{arena.matrix<Op>(size, width), arena.matrix<Op>(size, columns),
                       arena.take<char>(std::max(fc1.code_bytes(size), fc2.code_bytes(size)))};
      },
      [&](const Scratch& scratch, int64_t first, int64_t rows) {
        const Matrix<const T> x = matrix_of<T>(args.x).from(first);
        const Inputs<Op> inputs = fc1.read(x, args.norm, rows, scratch.staged, scratch.codes);
        if (args.is_plain_gelu()) {
          fc1.apply(inputs, {0, outputs}, GeluIntoScratch<Op>{scratch.hidden});
        } else {
          fc1.apply(inputs, {0, outputs}, IntoScratch<Op>{scratch.hidden});
          activate_rows(scratch.hidden, rows, args);
        }
        fc2.write(scratch.hidden, rows, scratch.codes, first,
                  args.add_input ? x : Matrix<const T>{}, InOrder{});
      });
}

}  // namespace
}  // namespace s4ext::cpu
