// The relative position terms of attention, with no tensor of [queries, keys, head_dim].
//
// Keys: a query meets each table entry once, and every score then looks its two entries up.
// Values: all keys of a grid row share an entry, as do those of a column. Their weights are summed
// by a product with a one-hot matrix, and the sums join the weights as a few more keys, whose
// values are the tables.
#pragma once

namespace s4ext::cpu {
namespace {

constexpr int kTableSize = 32;  // kOffsetEntries, padded
constexpr int kTablesSize = 2 * kTableSize;

// What depends on the call alone. All workers read it.
template <class T>
class RelativeTerms {
  using Op = Operand<T>;

 public:
  RelativeTerms(const AttentionArgs& args, Context& context)
      : grid_{args.relative.grid_rows, args.relative.grid_columns},
        tokens_(args.tokens),
        head_dim_(args.head_dim),
        value_tables_(static_cast<const T*>(args.relative.value_tables)) {
    const int64_t padded_keys = round_up(tokens_, kLanes);
    const Matrix<Op> one_hot = shared_scratch(context, [&](Arena& arena) {
      key_tables_ = arena.panels<Op>(kTablesSize, head_dim_);
      lines_ = arena.panels<Op>(lines(), tokens_);
      for (int32_t*& places : places_) places = arena.take<int32_t>(padded_keys);
      return arena.matrix<Op>(lines(), tokens_);
    });
    std::memset(one_hot.data, 0, lines() * one_hot.ld * sizeof(Op));
    for (int axis = 0; axis < 2; ++axis) {
      const T* table = static_cast<const T*>(args.relative.key_tables) + table_start(axis);
      pack_rows(Matrix<const T>{table, head_dim_}, kOffsetEntries, head_dim_,
                Panels<Op>{key_tables_.at(axis * kTableSize), key_tables_.ld});
      std::memset(places_[axis], 0, padded_keys * sizeof(int32_t));
      for (int64_t key = 1; key < tokens_; ++key) {
        const int64_t place = axis == 0 ? (key - 1) / grid_[1] : (key - 1) % grid_[1];
        places_[axis][key] = static_cast<int32_t>(place);
        store(one_hot.row(axis * grid_[0] + place) + key, splat(1), 1);
      }
    }
    pack_rows(one_hot, lines(), tokens_, lines_);
  }

  // Grid rows plus grid columns.
  int64_t lines() const { return grid_[0] + grid_[1]; }

  // Where the table entries start among a query's weights, after those of the real keys.
  int64_t first_entry() const { return round_up(tokens_, kPair<Op>); }

  void append_value_tables(Panels<Op> values) const {
    pack_columns(Matrix<const T>{value_tables_, head_dim_}, 2 * kOffsetEntries, head_dim_, values,
                 first_entry() / kPair<Op>);
  }

  // Adds q . Rk to the scores of queries [first, first + count).
  void add_key_terms(Matrix<Op> q, int64_t first, int64_t count, Matrix<float> by_entry,
                     Matrix<float> scores) const {
    multiply(q, count, key_tables_, {0, kTablesSize}, kNoBias, head_dim_,
             IntoScratch<float>{by_entry});
    for (int64_t row = 0; row < count; ++row) {
      const float* entries = by_entry.row(row);
      float* score = scores.row(row);
      const float with_class = entries[0] + entries[kTableSize];
      const float class_score = score[0] + with_class;
      const int64_t query = first + row, tokens = tokens_;
      const int32_t *key_rows = places_[0], *key_columns = places_[1];
      const int32_t query_row = key_rows[query], query_column = key_columns[query];
      for (int64_t key = 0; key < tokens; key += kLanes) {
        const Floats term =
            query == 0 ? splat(with_class)
                       : look_up(entries, entry(key_rows + key, query_row)) +
                             look_up(entries + kTableSize, entry(key_columns + key, query_column));
        store(score + key, load(score + key, kLanes) + term, kLanes);
      }
      score[0] = class_score;
    }
  }

  // Writes the weight of each table entry after the keys' weights.
  void append_entry_weights(Matrix<Op> weights, int64_t first, int64_t count, Matrix<float> by_line,
                            Matrix<float> by_entry) const {
    multiply(weights, count, lines_, {0, lines()}, kNoBias, tokens_, IntoScratch<float>{by_line});
    for (int64_t row = 0; row < count; ++row) {
      for (int axis = 0; axis < 2; ++axis) {
        float* entries = by_entry.row(row) + axis * kTableSize;
        const float* sums = by_line.row(row) + axis * grid_[0];
        for (int i = 0; i < kTableSize; i += kLanes) store(entries + i, Floats{}, kLanes);
        entries[0] = to_float(weights.row(row)[0]);
        gather_lines(sums, grid_[axis], first + row, places_[axis][first + row], entries);
      }
    }
    for (int64_t row = 0; row < count; ++row) {
      for (int axis = 0; axis < 2; ++axis) {
        Op* to = weights.row(row) + first_entry() + axis * kOffsetEntries;
        const float* entries = by_entry.row(row) + axis * kTableSize;
        for (int i = 0; i < kTableSize; i += kLanes)
          store(to + i, load(entries + i, kLanes), kLanes);
      }
    }
  }

 private:
  int64_t table_start(int axis) const { return axis * kOffsetEntries * head_dim_; }

  static S4EXT_INLINE Ints entry(const int32_t* key_places, int32_t query_place) {
    Ints index = load_vector<Ints>(key_places) + (kMaxOffset + 1 - query_place);
    index = index > 1 ? index : Ints{} + 1;
    return index < kOffsetEntries - 1 ? index : Ints{} + (kOffsetEntries - 1);
  }

  // Adds the sum of each grid line to the entry for its offset from the query's line.
  static void gather_lines(const float* sums, int64_t lines, int64_t query, int64_t place,
                           float* entries) {
    if (query == 0) {
      for (int64_t line = 0; line < lines; ++line) entries[0] += sums[line];
      return;
    }
    const int64_t begin = std::max<int64_t>(place - kMaxOffset, 0);
    const int64_t end = std::min(place + kMaxOffset + 1, lines);
    for (int64_t line = begin; line < end; line += kLanes) {
      const int lanes = lanes_within(end - line);
      store(entries + (line - place + kMaxOffset + 1), load(sums + line, lanes), lanes);
    }
    for (int64_t line = 0; line < begin; ++line) entries[1] += sums[line];
    for (int64_t line = end; line < lines; ++line) entries[kOffsetEntries - 1] += sums[line];
  }

  int64_t grid_[2], tokens_, head_dim_;
  const T* value_tables_;
  Panels<Op> key_tables_{}, lines_{};
  int32_t* places_[2] = {};  // each token's grid row and grid column
};

}  // namespace
}  // namespace s4ext::cpu
