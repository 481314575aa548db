// Muon's Newton-Schulz iteration. A worker takes a matrix through all of it, in its own cache.
#pragma once

namespace s4ext::cpu {
namespace {

// A worker's scratch, for matrices whose sides are at most `least` and `most`.
class NewtonSchulz {
 public:
  NewtonSchulz(Arena& arena, const NewtonSchulzArgs& args, int64_t least, int64_t most)
      : args_(args),
        x_(arena.matrix<Op>(most, least)),
        next_(arena.matrix<Op>(most, least)),
        gram_(arena.matrix<Op>(least, least)),
        sums_(arena.matrix<float>(least, least)),
        panels_(arena.panels<Op>(least, least)),
        turned_(arena.matrix<float>(most, least)),
        outer_(arena, kItemRows, least) {}

  void operator()(NewtonSchulzArgs::Target target) const {
    const auto [data, rows, columns] = target;
    const Scratch given = {data, columns};
    if (rows >= columns) return iterate(given, rows, columns);
    transpose_rows(given, rows, columns, turned_);
    iterate(turned_, columns, rows);
    transpose_rows(turned_, columns, rows, given);
  }

 private:
  // x becomes x (a + b g + c g^2), where g = x^T x is the smaller of its two Gram matrices.
  void iterate(Scratch tall, int64_t rows, int64_t side) const {
    Operands x = x_, next = next_;
    normalise(tall, rows, side, x);
    for (int64_t i = 0; i < args_.iterations; ++i, std::swap(x, next)) {
      clear_rows(sums_, side);
      for (int64_t row = 0; row < rows; row += kItemRows) {
        outer_.add(x.from(row), side, x.from(row), side, std::min(kItemRows, rows - row), sums_);
      }
      copy_rows(sums_, side, side, gram_);
      pack_columns(gram_, side, side, panels_);
      multiply(gram_, side, panels_, {0, side}, kNoBias, OneCut{side}, IntoScratch<float>{sums_});
      add_terms(side);
      pack_columns(sums_, side, side, panels_);
      multiply(x, rows, panels_, {0, side}, kNoBias, OneCut{side}, IntoScratch<Op>{next});
    }
    copy_rows(x, rows, side, tall);
  }

  void normalise(Scratch from, int64_t rows, int64_t side, Operands to) const {
    Floats squares = {};
    for (int64_t row = 0; row < rows; ++row) {
      Floats own = {};
      for_each_vector(
          side, S4EXT_VISITOR(int64_t column, int lanes) {
            const Floats v = load(from.row(row) + column, lanes);
            own = fma(v, v, own);
          });
      squares += own;
    }
    const float scale = 1 / std::max(std::sqrt(sum_lanes(squares)[0]), args_.least_norm);
    for (int64_t row = 0; row < rows; ++row) {
      for_each_vector(
          side, S4EXT_VISITOR(int64_t column, int lanes) {
            store(to.row(row) + column, load(from.row(row) + column, lanes) * scale, kLanes);
          });
    }
  }

  // From g^2 to the polynomial, in `sums_`.
  void add_terms(int64_t side) const {
    const float a = args_.coefficients[0], b = args_.coefficients[1], c = args_.coefficients[2];
    for (int64_t row = 0; row < side; ++row) {
      float* sums = sums_.row(row);
      const Op* gram = gram_.row(row);
      for_each_vector(
          side, S4EXT_VISITOR(int64_t column, int lanes) {
            const Floats terms = load(gram + column, kLanes) * b + load(sums + column, kLanes) * c;
            store(sums + column, first_lanes(terms, lanes, 0), kLanes);
          });
      sums[row] += a;
    }
  }

  static void transpose_rows(Scratch from, int64_t rows, int64_t columns, Scratch to) {
    for (int64_t row = 0; row < rows; row += kLanes) {
      for (int64_t column = 0; column < columns; column += kLanes) {
        const int height = lanes_within(rows - row), width = lanes_within(columns - column);
        Words block[kLanes] = {};
        for (int i = 0; i < height; ++i) block[i] = (Words)load(from.row(row + i) + column, width);
        transpose(block);
        for (int i = 0; i < width; ++i) store(to.row(column + i) + row, (Floats)block[i], height);
      }
    }
  }

  const NewtonSchulzArgs& args_;
  Operands x_, next_, gram_;
  Scratch sums_;
  Panels<Op> panels_;
  Scratch turned_;
  Outer outer_;
};

inline void newton_schulz(const NewtonSchulzArgs& args, Context& context) {
  int64_t least = 0, most = 0;
  for (const auto& each : args.targets) {
    least = std::max(least, std::min(each.rows, each.columns));
    most = std::max({most, each.rows, each.columns});
  }
  for_each_item(
      context, std::ssize(args.targets), 1,
      [&](Arena& arena) { return NewtonSchulz(arena, args, least, most); },
      [&](const NewtonSchulz& own, int64_t index, int64_t) { own(args.targets[index]); });
}

}  // namespace
}  // namespace s4ext::cpu
