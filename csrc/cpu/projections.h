// The linear layers on either side of an attention block's heads.
#pragma once

namespace s4ext::cpu {
namespace {

template <class T>
class Projections {
  using Op = Operand<T>;

 public:
  Projections(const AttentionArgs& args, Context& context)
      : args_(args),
        qkv_(args.qkv, args.heads * args.head_rows(), args.width, context),
        proj_(args.proj, args.head_dim, args.width, context),
        group_(std::min({heads(), kLanes / std::gcd(args.head_rows(), kLanes),
                         kMostColumns / args.head_rows()})) {}

  int64_t heads() const { return args_.heads; }
  int64_t mixed_columns() const { return args_.heads * args_.head_dim; }
  // A head's columns start anywhere in a vector, and its products write whole vectors.
  int64_t projected_columns() const { return group_ * args_.head_rows() + 2 * kLanes; }

  // How many of the call's `units` (images or windows) of `tokens` each make an item.
  int64_t units_per_item(int64_t units, int64_t tokens, const Context& context) const {
    const int64_t row_columns = args_.width + mixed_columns() + group_ * args_.head_rows();
    const int64_t rows = std::min<int64_t>(2 * kItemRows, kItemBytes / (row_columns * sizeof(Op)));
    return item_size(units, rows / tokens, 1, context);
  }

  // The scratch that `read` and `write_outputs` take.
  char* take_codes(Arena& arena, int64_t rows) const {
    return arena.take<char>(std::max(qkv_.code_bytes(rows), proj_.code_bytes(rows)));
  }

  // Takes rows through the norm.
  Inputs<Op> read(Matrix<const T> x, int64_t rows, Matrix<Op> staged, char* codes) const {
    return qkv_.read(x, args_.norm, rows, staged, codes);
  }

  // Takes rows that have been through it.
  Inputs<Op> read(Matrix<Op> staged, int64_t rows, char* codes) const {
    return qkv_.read(staged, rows, codes);
  }

  // Computes `count` columns of q, k and v from `column` on, and returns where they start in `to`.
  Matrix<Op> project(const Inputs<Op>& inputs, int64_t column, int64_t count, Matrix<Op> to) const {
    const int64_t begin = column / kLanes * kLanes;
    qkv_.apply(inputs, {begin, column + count}, IntoScratch<Op>{to, begin});
    return to.from(0, column - begin);
  }

  // Calls visit(head, q, k, v) for each head, whose projections then lie in `to`.
  template <class Visit>
  void for_each_head(const Inputs<Op>& inputs, Matrix<Op> to, const Visit& visit) const {
    const int64_t key_dim = args_.key_dim, each = args_.head_rows();
    for (int64_t first = 0; first < heads(); first += group_) {
      const int64_t count = std::min(group_, heads() - first);
      Matrix<Op> q = project(inputs, first * each, count * each, to);
      for (int64_t head = first; head < first + count; ++head, q = q.from(0, each)) {
        visit(head, q, q.from(0, key_dim), q.from(0, 2 * key_dim));
      }
    }
  }

  // The last three are as in IntoOutputs.
  template <class Places>
  void write_outputs(Matrix<Op> mixed, int64_t rows, char* codes, int64_t first_row,
                     Matrix<const T> input, Places places) const {
    proj_.write(mixed, rows, codes, first_row, args_.add_input ? input : Matrix<const T>{}, places);
  }

 private:
  static constexpr int64_t kMostColumns = 4 * kMaxHeadDim;

  const AttentionArgs& args_;
  Dense<T> qkv_;
  OutputLayers<T> proj_;
  int64_t group_;  // heads projected at once: so many that together they fill whole vectors
};

}  // namespace
}  // namespace s4ext::cpu
