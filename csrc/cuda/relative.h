// AutoFormer's relative positions, on tensor cores.
//
// A pair's table entry depends on the key only through its grid row and its grid column. Give each
// of those a slot, and let H[key, slot] mark the two slots of a key. Then
//   scores += U H^T,  where U[query, slot] = q . key_table[entry(query, slot)],
//   out += E value_table,  where E[query, entry] adds up the slots of P H that have that entry.
// So H is a few more columns of K and of V, and the lookups happen once a query, not once a pair.
#pragma once

#include "cuda/families.h"
#include "cuda/tiles.h"

namespace s4ext::cuda {

constexpr int kTableRows = 32;  // kOffsetEntries, padded; the column table follows the row table

// On a grid with too many rows and columns for a slot each, a block takes just 16 queries, and
// coordinates beyond the clip of all 16 share a slot. That leaves at most 44 coordinates on one
// axis and 30 on the other, and a class slot on each.
constexpr int kMaxSlots = 80;

// The slots of one axis. Slot 0 is the class token's. Coordinates up to `low` share a slot, as do
// those from `high`, and those from `gap` to `gap + skipped`.
struct Axis {
  int low, high, gap, skipped;

  static S4EXT_DEVICE Axis whole(int length) { return {0, length - 1, length - 1, 0}; }

  static S4EXT_DEVICE Axis around(int first, int last, int length) {
    const int high = clamp(last + kMaxOffset, 0, length - 1);
    return {clamp(first - kMaxOffset, 0, length - 1), high, high, 0};
  }

  // For queries that run from `first` to the end of a grid row, and on from its start to `last`.
  static S4EXT_DEVICE Axis wrapping(int first, int last, int length) {
    return {0, length - 1, last + kMaxOffset, clamp(first - last - 2 * kMaxOffset, 0, length)};
  }

  S4EXT_DEVICE int slots() const { return high - low - skipped + 2; }

  S4EXT_DEVICE int slot(int coordinate) const {
    const int inside = clamp(coordinate, low, high);
    return 1 + inside - low - clamp(inside - gap, 0, skipped);
  }

  S4EXT_DEVICE int coordinate(int slot) const {
    return low + slot - 1 + (low + slot - 1 > gap ? skipped : 0);
  }
};

// A token's place. The class token sits just before the first patch, in row -1.
struct Position {
  int row, column;

  S4EXT_DEVICE Position(unsigned token, unsigned columns)
      : row(int((token + columns - 1) / columns) - 1), column((token + columns - 1) % columns) {}

  S4EXT_DEVICE bool is_class() const { return row < 0; }

  S4EXT_DEVICE void advance(int columns) {
    if (++column < columns) return;
    column = 0;
    ++row;
  }
};

// The row slots, then the column slots, for the block whose queries start at `first_query`.
template <int Slots>
struct SlotMap {
  Axis rows, columns;

  S4EXT_DEVICE SlotMap(const AttentionParams& p, int first_query)
      : rows(Axis::whole(p.grid_rows)), columns(Axis::whole(p.grid_columns)) {
    if (Slots < kMaxSlots || rows.slots() + columns.slots() <= kMaxSlots) return;
    const Position first(first_query > 0 ? first_query : 1, p.grid_columns);
    const Position last(clamp(first_query + kStep - 1, 1, p.keys - 1), p.grid_columns);
    rows = Axis::around(first.row, last.row, p.grid_rows);
    columns = first.row == last.row ? Axis::around(first.column, last.column, p.grid_columns)
                                    : Axis::wrapping(first.column, last.column, p.grid_columns);
  }
};

// One warp's relative terms. Its scratch holds a [16, entries] and a [16, slots] tile.
template <class Type, int Dim, int Slots>
class RelativeTerms {
 public:
  using Tables = Swizzled<Dim>;
  using ByEntry = Padded<2 * kTableRows>;
  using BySlot = Padded<Slots>;
  static constexpr int kSquares = Slots / kStep;
  static constexpr int kScratchBytes = kStep * (ByEntry::kRowBytes + BySlot::kRowBytes);

  S4EXT_DEVICE RelativeTerms(const AttentionParams& p, int block_query, int warp_query,
                             Shared scratch)
      : p_(p), block_query_(block_query), warp_query_(warp_query), by_entry_(scratch) {}

  // The whole block starts to copy a pair of tables.
  S4EXT_DEVICE void copy_tables(Shared tile, const Element* tables) const {
#pragma unroll 1
    for (int axis = 0; axis < 2; ++axis) {
      copy_rows_async<Dim>(tile + axis * kTableRows * Tables::kRowBytes, kTableRows,
                           {tables + axis * kOffsetEntries * p_.padded, p_.padded}, kOffsetEntries,
                           p_.head_dim);
    }
  }

  // The whole block writes `count` rows of H.
  S4EXT_DEVICE void mark_keys(Shared tile, int first_key, int count) const {
    const SlotMap<Slots> map(p_, pinned(block_query_));
#pragma unroll 1
    for (int row = pinned(thread_index()); row < count; row += block_threads()) {
      const Position key(first_key + row, p_.grid_columns);
      const int row_slot = key.is_class() ? 0 : map.rows.slot(key.row);
      const int column_slot =
          map.rows.slots() + (key.is_class() ? 0 : map.columns.slot(key.column));
#pragma unroll
      for (int first = 0; first < Slots; first += kVector) {
        Vector marks;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          marks.word[i] = mark(row_slot, first / 2 + i) | mark(column_slot, first / 2 + i);
        }
        store_shared(tile + BySlot::offset(row, first), marks);
      }
    }
  }

  // Builds U. The lanes look up one query's slots at a time: its 64 entries span the 32 banks.
  // A block barrier must follow.
  S4EXT_DEVICE void start(const Fragment (&q)[Dim / kStep], Shared key_tables) {
#pragma unroll
    for (int entry = 0; entry < 2 * kTableRows; entry += kStep) {
      Square products{};
#pragma unroll
      for (int k = 0; k < Dim / kStep; ++k) {
        products.add_product<Type>(q[k], load_right<Tables>(key_tables, entry, k * kStep));
      }
      products.store<Type, ByEntry>(by_entry_, entry);
    }
    warp_barrier();
    const SlotMap<Slots> map(p_, pinned(block_query_));
#pragma unroll 1
    for (int slot = lane_index(); slot < Slots; slot += kWarp) {
      const bool is_row = slot < map.rows.slots();
      const int own = is_row ? slot : slot - map.rows.slots();
      const int key = is_row ? map.rows.coordinate(own) : map.columns.coordinate(own);
      Position query(warp_query_, p_.grid_columns);
#pragma unroll 4
      for (int row = 0; row < kStep; ++row, query.advance(p_.grid_columns)) {
        const int offset =
            clamp(key - (is_row ? query.row : query.column), -kMaxOffset, kMaxOffset);
        const int entry = own == 0 || query.is_class() ? 0 : offset + kMaxOffset + 1;
        const unsigned from = ByEntry::offset(row, entry + (is_row ? 0 : kTableRows));
        store_shared_element(by_slot() + BySlot::offset(row, slot),
                             load_shared_element(by_entry_ + from));
      }
    }
  }

  // U stays in the scratch: holding it in registers would spill them.
  template <int Count>
  S4EXT_DEVICE void add_to_scores(Square (&scores)[Count], Shared marks, int first_key) const {
#pragma unroll
    for (int s = 0; s < kSquares; ++s) {
      const Fragment terms = load_left<BySlot>(by_slot(), 0, s * kStep);
#pragma unroll
      for (int n = 0; n < Count; ++n) {
        scores[n].template add_product<Type>(
            terms, load_right<BySlot>(marks, first_key + n * kStep, s * kStep));
      }
    }
  }

  S4EXT_DEVICE void add_weights(const Fragment& weights, Shared marks, int key) {
#pragma unroll
    for (int s = 0; s < kSquares; ++s) {
      weights_[s].template add_product<Type>(weights,
                                             load_right_transposed<BySlot>(marks, key, s * kStep));
    }
  }

  S4EXT_DEVICE void scale_rows(const float (&factor)[2]) {
#pragma unroll
    for (Square& square : weights_) square.scale_rows(factor);
  }

  // Adds E times the value tables, once the weights sum to one and a block barrier has passed.
  S4EXT_DEVICE void finish(Square (&out)[Dim / kStep], Shared value_tables) const {
#pragma unroll
    for (int s = 0; s < kSquares; ++s)
      weights_[s].template store<Type, BySlot>(by_slot(), s * kStep);
    warp_barrier();
    const SlotMap<Slots> map(p_, pinned(block_query_));
    Position query(warp_query_, p_.grid_columns);
#pragma unroll 1
    for (int row = 0; row < kStep; ++row, query.advance(p_.grid_columns)) {
      const Shared from = by_slot() + BySlot::offset(row, 0);
      const Shared to = by_entry_ + ByEntry::offset(row, lane_index());
      store_shared_element(to, fold(from, map.rows, p_.grid_rows, query.row, query.is_class()));
      store_shared_element(to + 2 * kTableRows,
                           fold(from + 2 * map.rows.slots(), map.columns, p_.grid_columns,
                                query.column, query.is_class()));
    }
    warp_barrier();
#pragma unroll
    for (int entry = 0; entry < 2 * kTableRows; entry += kStep) {
      const Fragment weights = load_left<ByEntry>(by_entry_, 0, entry);
#pragma unroll
      for (int n = 0; n < Dim / kStep; ++n) {
        out[n].template add_product<Type>(
            weights, load_right_transposed<Tables>(value_tables, entry, n * kStep));
      }
    }
  }

 private:
  S4EXT_DEVICE Shared by_slot() const { return by_entry_ + kStep * ByEntry::kRowBytes; }

  // Word `word` of a row that is one at `slot`.
  static S4EXT_DEVICE uint32_t mark(unsigned slot, unsigned word) {
    return slot / 2 == word ? Type::pack(1, 0) << slot % 2 * 16 : 0;
  }

  // The weight that one query gives the lane's entry of one axis.
  static S4EXT_DEVICE Element fold(Shared weights, const Axis& axis, int length, int query,
                                   bool is_class) {
    const int entry = lane_index(), offset = entry - kMaxOffset - 1, key = query + offset;
    int begin = 0, end = 0;
    if (entry == 0) {
      end = is_class ? axis.slots() : 1;
    } else if (!is_class && entry < kOffsetEntries && key >= 0 && key < length) {
      begin = offset == -kMaxOffset ? 1 : axis.slot(key);
      end = offset == kMaxOffset ? axis.slots() : axis.slot(key) + 1;
    }
    // All lanes take as many turns as the longest sum, that of a clipped offset, and stay in step.
    const int before = axis.slot(query - kMaxOffset);
    const int after = axis.slots() - axis.slot(query + kMaxOffset);
    const int turns = is_class ? axis.slots() : before > after ? before : after;
    float sum = 0;
#pragma unroll 1
    for (int slot = begin; slot < begin + turns; ++slot) {
      const Element weight = load_shared_element(weights + 2 * (slot < end ? slot : 0));
      if (slot < end) sum += Type::widen(weight);
    }
    return Element(Type::pack(sum, 0));
  }

  const AttentionParams& p_;
  int block_query_, warp_query_;
  Shared by_entry_;
  Square weights_[kSquares] = {};
};

// Attention without relative positions.
template <class Type, int Dim>
class RelativeTerms<Type, Dim, 0> {
 public:
  static constexpr int kScratchBytes = 0;
  S4EXT_DEVICE RelativeTerms(const AttentionParams&, int, int, Shared) {}
  S4EXT_DEVICE void mark_keys(Shared, int, int) const {}
  S4EXT_DEVICE void add_to_scores(Square*, Shared, int) const {}
  S4EXT_DEVICE void add_weights(const Fragment&, Shared, int) {}
  S4EXT_DEVICE void scale_rows(const float (&)[2]) {}
};

}  // namespace s4ext::cuda
