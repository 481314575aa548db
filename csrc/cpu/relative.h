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

  // A query's sums for all grid lines, with room to read a table's length before and after.
  int64_t line_columns() const { return lines() + 2 * kTableSize; }

  // Where the table entries start among a query's weights, after those of the real keys.
  int64_t first_entry() const { return round_up(tokens_, kPair<Op>); }

  void append_value_tables(Panels<Op> values) const {
    pack_columns(Matrix<const T>{value_tables_, head_dim_}, 2 * kOffsetEntries, head_dim_, values,
                 first_entry() / kPair<Op>);
  }

  // Adds q . Rk to the scores of queries [first, first + count).
  void add_key_terms(Matrix<Op> q, int64_t first, int64_t count, Matrix<float> by_entry,
                     Matrix<float> scores) const {
    multiply(q, count, key_tables_, {0, kTablesSize}, kNoBias, OneCut{head_dim_},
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
  void append_entry_weights(Matrix<Op> weights, int64_t first, int64_t count,
                            Matrix<float> by_line) const {
    by_line = by_line.from(0, kTableSize);
    multiply(weights, count, lines_, {0, lines()}, kNoBias, OneCut{tokens_},
             IntoScratch<float>{by_line});
    for (int axis = 0; axis < 2; ++axis) {
      for (int64_t row = 0; row < count; ++row) {
        const int64_t query = first + row;
        store_entry_weights(by_line.row(row) + axis * grid_[0], static_cast<int>(grid_[axis]),
                            query == 0, places_[axis][query], to_float(weights.row(row)[0]),
                            weights.row(row) + first_entry() + axis * kOffsetEntries);
      }
    }
  }

 private:
  // Grid rows plus grid columns.
  int64_t lines() const { return grid_[0] + grid_[1]; }

  int64_t table_start(int axis) const { return axis * kOffsetEntries * head_dim_; }

  static S4EXT_INLINE Ints entry(const int32_t* key_places, int32_t query_place) {
    Ints index = load_vector<Ints>(key_places) + (kMaxOffset + 1 - query_place);
    index = index > 1 ? index : Ints{} + 1;
    return index < kOffsetEntries - 1 ? index : Ints{} + (kOffsetEntries - 1);
  }

  // Shifts the sum of each grid line to the entry for its offset from the query's line.
  static S4EXT_INLINE void store_entry_weights(const float* sums, int lines, bool is_class_query,
                                               int place, float class_weight, Op* entries) {
    const int begin = is_class_query ? 0 : std::max(place - kMaxOffset, 0);
    const int end = is_class_query ? 0 : std::min(place + kMaxOffset + 1, lines);
    float far_before = 0, far_after = 0;
    for (int line = 0; line < begin; ++line) far_before += sums[line];
    for (int line = end; line < lines; ++line) far_after += sums[line];
    if (is_class_query) class_weight += std::exchange(far_after, 0);
    S4EXT_UNROLL
    for (int i = 0; i < kTableSize; i += kLanes) {
      const int first_line = place + i - (kMaxOffset + 1);
      const Ints entry = lane_numbers(kAllLanes) + i, line = lane_numbers(kAllLanes) + first_line;
      Floats v = (Words)(line - begin) < static_cast<uint32_t>(end - begin)
                     ? load(sums + first_line, kLanes)
                     : Floats{};
      if (i == 0) v = entry == 0 ? splat(class_weight) : entry == 1 ? v + far_before : v;
      if (i + kLanes == kTableSize) v = entry == kOffsetEntries - 1 ? v + far_after : v;
      store(entries + i, v, kLanes);
    }
  }

  int64_t grid_[2], tokens_, head_dim_;
  const T* value_tables_;
  Panels<Op> key_tables_{}, lines_{};
  int32_t* places_[2] = {};  // each token's grid row and grid column
};

}  // namespace
}  // namespace s4ext::cpu
