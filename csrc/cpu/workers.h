// Splits a call into items that each stay in one core's cache, and lends each worker its scratch.
#pragma once

namespace s4ext::cpu {
namespace {

// Half of a common second-level cache. The other half is for the weights that stream past.
constexpr int64_t kItemBytes = 512 << 10;
// More rows than this gain nothing: a strip of weights is already reused 32 times.
constexpr int64_t kItemRows = 32 * kTileRows;

// Hands out aligned pieces of a block. With no block it only adds up their sizes.
class Arena {
 public:
  explicit Arena(void* block = nullptr) : block_(static_cast<char*>(block)) {}

  size_t used() const { return used_; }

  template <class Element>
  Element* take(int64_t count) {
    char* piece = block_ ? block_ + used_ : nullptr;
    used_ += round_up(count * sizeof(Element), kCacheLine);
    return reinterpret_cast<Element*>(piece);
  }

  // A tile may start at any row. An odd number of cache lines keeps its rows in separate sets.
  template <class Element>
  Matrix<Element> matrix(int64_t rows, int64_t columns) {
    constexpr int64_t kLine = kCacheLine / sizeof(Element);
    const int64_t ld = (ceil_div(columns, kLine) | 1) * kLine;
    return {take<Element>((rows + kTileRows - 1) * ld), ld};
  }

  template <class Op>
  Panels<Op> panels(int64_t outputs, int64_t inputs) {
    const int64_t ld = panel_ld(inputs, kPair<Op>);
    return {take<Op>(panel_count(outputs) * ld), ld};
  }

 private:
  char* block_;
  size_t used_ = 0;
};

// Units for each item: at most `most`, rounded up to `multiple`, and even over the threads.
inline int64_t item_size(int64_t units, int64_t most, int64_t multiple, const Context& context) {
  const int64_t items = round_up(ceil_div(units, std::max(most, multiple)), context.threads());
  return round_up(ceil_div(units, items), multiple);
}

inline int64_t rows_per_item(int64_t rows, int64_t row_bytes, const Context& context) {
  const int64_t most = std::min(kItemRows, kItemBytes / row_bytes / kTileRows * kTileRows);
  return item_size(rows, most, kTileRows, context);
}

// Calls work(scratch, first, count) for runs of `size` units. `lay_out(arena)` makes a scratch.
// Workers take the next item as they finish, so a slow core holds no one up.
template <class LayOut, class Work>
void for_each_item(Context& context, int64_t units, int64_t size, const LayOut& lay_out,
                   const Work& work) {
  const auto workers =
      static_cast<int>(std::min<int64_t>(context.threads(), ceil_div(units, size)));
  Arena measure;
  lay_out(measure);
  const size_t bytes = measure.used();
  char* blocks = bytes ? static_cast<char*>(context.allocate(workers * bytes)) : nullptr;
  std::atomic<int64_t> next = 0;
  context.run_workers(workers, [&](int worker) {
    Arena arena(blocks + worker * bytes);
    const auto scratch = lay_out(arena);
    for (int64_t first; (first = next.fetch_add(size)) < units;) {
      work(scratch, first, std::min(size, units - first));
    }
  });
}

// Scratch that all workers of a call share.
template <class LayOut>
auto shared_scratch(Context& context, const LayOut& lay_out) {
  Arena measure;
  lay_out(measure);
  Arena arena(context.allocate(measure.used()));
  return lay_out(arena);
}

template <class T>
Matrix<const T> matrix_of(Rows rows) {
  return {static_cast<const T*>(rows.data), rows.ld};
}

template <class T>
Matrix<const T> matrix_of(Tokens tokens, int64_t image) {
  return {static_cast<const T*>(tokens.data) + image * tokens.image_ld, tokens.ld};
}

template <class T>
float size_of(Sizes sizes, int64_t image, int64_t token) {
  return sizes.data ? to_float(matrix_of<T>(sizes).row(image)[token]) : 1;
}

}  // namespace
}  // namespace s4ext::cpu
