// Divides both passes into the same items, each with a block of what is kept between them, and adds
// up the workers' gradients in a fixed order.
#pragma once

namespace s4ext::cpu {
namespace {

// Less work than this is not worth another thread, which needs gradients of its own.
constexpr int64_t kLeastElements = 1 << 15, kLeastRows = 8 * kTileRows;

// Even runs of units, which are rows or images. Block(arena, args, units) lays out a run's block.
template <class Block, class Args>
class Items {
 public:
  struct Item {
    int64_t first, units;
    Block kept;
  };

  Items(const Args& args, int64_t units, int64_t unit_rows) : args_(args), units_(units) {
    const int64_t needed = ceil_div(units, std::max<int64_t>(kItemRows / unit_rows, 1));
    const int64_t worthwhile = std::min(units, ceil_div(units * unit_rows, kLeastRows));
    count_ = std::min(round_up(needed, args.kept.threads), worthwhile);
    Arena measure;
    Block(measure, args, most());
    block_bytes_ = measure.used();
  }

  int64_t count() const { return count_; }
  int64_t most() const { return ceil_div(units_, count_); }
  size_t kept_bytes() const { return count_ * block_bytes_; }

  Item operator[](int64_t index) const {
    Arena arena(static_cast<char*>(args_.kept.data) + index * block_bytes_);
    const int64_t first = units_ * index / count_, end = units_ * (index + 1) / count_;
    return {first, end - first, Block(arena, args_, most())};
  }

 private:
  const Args& args_;
  int64_t units_, count_;
  size_t block_bytes_;
};

// The slice of a layer, or of a norm as one row, and where its gradients go.
struct Summed {
  LayerGradients gradients;
  int64_t rows, columns, biases;
};

// One worker's part of those gradients.
struct Sums {
  Scratch weight;
  float* bias;
};

// Writes a gradient: the workers' total inside the slice, and zeros outside. `parts` is the first
// worker's, and each next one lies `apart` elements on.
inline void write_total(Gradient to, int64_t rows, int64_t columns, Scratch parts, int64_t apart,
                        int workers, Context& context) {
  if (!to.data) return;
  for_each_item(
      context, to.rows, ceil_div(kLeastElements, to.columns), [](Arena&) { return nullptr; },
      [&](auto, int64_t first, int64_t count) {
        for (int64_t row = first; row < first + count; ++row) {
          float* out = to.data + row * to.columns;
          const int64_t used = row < rows ? columns : 0;
          for_each_vector(
              used, S4EXT_VISITOR(int64_t column, int lanes) {
                Floats total = {};
                for (int worker = 0; worker < workers; ++worker) {
                  total += load(parts.row(row) + worker * apart + column, kLanes);
                }
                store(out + column, total, lanes);
              });
          std::memset(out + used, 0, (to.columns - used) * sizeof(float));
        }
      });
}

// Calls work(scratch, sums, index) for each of `items`, where `sums` has an entry for each of
// `layers`. Then it writes their gradients.
template <size_t kLayers, class LayOut, class Work>
void sum_over_items(Context& context, int64_t items, const std::array<Summed, kLayers>& layers,
                    const LayOut& lay_out, const Work& work) {
  const auto workers = static_cast<int>(std::min<int64_t>(context.threads(), items));
  const auto lay_out_sums = [&](Arena& arena) {
    std::array<Sums, kLayers> sums;
    for (size_t i = 0; i < kLayers; ++i) {
      sums[i] = {arena.matrix<float>(layers[i].rows, layers[i].columns),
                 arena.take<float>(layers[i].biases)};
    }
    return sums;
  };
  Arena measure;
  lay_out_sums(measure);
  const size_t summed_bytes = measure.used();
  lay_out(measure);
  const size_t bytes = measure.used();
  char* blocks = static_cast<char*>(context.allocate(workers * bytes));
  context.run_workers(workers, [&](int worker) {
    Arena arena(blocks + worker * bytes);
    std::memset(blocks + worker * bytes, 0, summed_bytes);
    const auto sums = lay_out_sums(arena);
    const auto scratch = lay_out(arena);
    for (int64_t i = items * worker / workers; i < items * (worker + 1) / workers; ++i) {
      work(scratch, sums, i);
    }
  });

  Arena first_block(blocks);
  const auto sums = lay_out_sums(first_block);
  const auto apart = static_cast<int64_t>(bytes / sizeof(float));
  for (size_t i = 0; i < kLayers; ++i) {
    const auto& [gradients, rows, columns, biases] = layers[i];
    write_total(gradients.weight, rows, columns, sums[i].weight, apart, workers, context);
    write_total(gradients.bias, 1, biases, {sums[i].bias, 0}, apart, workers, context);
  }
}

}  // namespace
}  // namespace s4ext::cpu
