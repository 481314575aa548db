// A convolution, with any batch norm and ReLU. Each pass gathers a few patches at a time, which
// never leave the cache. The norm needs sums over the batch, so with one each pass goes over it
// twice.
#pragma once

namespace s4ext::cpu {
namespace {

// The rows of an item that go through the cache at once. Only a large image has more.
constexpr int64_t kPatchRows = 2 * kItemRows;

// Patches overlap, so an item is whole images. Only a norm keeps anything.
struct ConvolutionBlock {
  Operands y;
  double *sums, *squares;

  ConvolutionBlock(Arena& arena, const ConvolutionArgs& args, int64_t images)
      : y(arena.matrix<Op>(args.norm.weight ? images * args.stencil.places() : 0, args.outputs)),
        sums(arena.take<double>(args.outputs)),
        squares(arena.take<double>(args.outputs)) {}
};

class Convolution {
 public:
  explicit Convolution(const ConvolutionArgs& args)
      : args_(args),
        places_(args.stencil.places()),
        inputs_(args.stencil.inputs()),
        outputs_(args.outputs),
        items_(args, args.images, places_) {}

  size_t kept_bytes() const { return items_.kept_bytes(); }

  void forward(float* out, Context& context) const {
    const auto layer = Product::forward(args_.reader, outputs_, inputs_, context);
    const Scratch all = {out, outputs_};
    for_each_item(
        context, items_.count(), 1, [&](Arena& arena) { return patches(arena); },
        [&](const Patches& own, int64_t index, int64_t) {
          const Item item = items_[index];
          own.maps.fill(args_.x, item.first, item.units);
          std::fill_n(item.kept.sums, outputs_, 0), std::fill_n(item.kept.squares, outputs_, 0);
          for_each_part(item, [&](int64_t done, int64_t first, int64_t rows) {
            own.maps.gather(done, rows, own.rows);
            if (!args_.norm.weight) return layer(own.rows, rows, IntoRows<float>{all.from(first)});
            const Operands y = item.kept.y.from(done);
            layer(own.rows, rows, IntoScratch<Op>{y});
            add_moments(y, rows, outputs_, item.kept.sums, item.kept.squares);
          });
        });
    if (!args_.norm.weight) return;
    const BatchNormed normed = measured(context, args_.moments);
    for_each_item(
        context, items_.count(), 1, [](Arena&) { return nullptr; },
        [&](auto, int64_t index, int64_t) {
          const Item item = items_[index];
          for_each_part(item, [&](int64_t done, int64_t first, int64_t rows) {
            normed.forward(item.kept.y.from(done), rows, all.from(first));
          });
        });
  }

  void backward(const Gradients& gradients, Context& context) const {
    struct Own {
      Patches patches;
      Operands of_y;
      Scratch of_patches;
      Outer outer;
    };
    const Stencil s = args_.stencil;
    const Input of_out = {gradients.of_out, outputs_};
    float* const of_x = gradients.of_x;
    const auto layer = Product::backward(args_.reader, of_x ? outputs_ : 0, inputs_, context);
    const BatchNormed normed = args_.norm.weight ? measured(context, nullptr) : BatchNormed{};
    if (args_.norm.weight) write_norm_gradients(normed, gradients, context);
    const float share = 1.0f / static_cast<float>(args_.images * places_);
    sum_over_items(
        context, items_.count(), std::array{Summed{gradients.reader, outputs_, inputs_, outputs_}},
        [&](Arena& arena) {
          return Own{patches(arena), arena.matrix<Op>(part_rows(), outputs_),
                     arena.matrix<float>(part_rows(), inputs_),
                     Outer(arena, part_rows(), std::max(inputs_, outputs_))};
        },
        [&](const Own& own, const std::array<Sums, 1>& sums, int64_t index) {
          const Item item = items_[index];
          const int64_t image = s.height * s.width * s.channels;
          own.patches.maps.fill(args_.x, item.first, item.units);
          if (of_x) clear_rows(Scratch{of_x, image}.from(item.first), item.units);
          for_each_part(item, [&](int64_t done, int64_t first, int64_t rows) {
            if (args_.norm.weight) {
              normed.backward(item.kept.y.from(done), rows, of_out.from(first), gradients.norm,
                              share, own.of_y);
            } else {
              copy_rows(of_out.from(first), rows, outputs_, own.of_y);
            }
            own.patches.maps.gather(done, rows, own.patches.rows);
            own.outer.add(own.of_y, outputs_, own.patches.rows, inputs_, rows, sums[0].weight,
                          args_.reader.bias ? sums[0].bias : nullptr);
            if (!of_x) return;
            layer(own.of_y, rows, IntoScratch<float>{own.of_patches});
            add_patches(s, own.of_patches, first, rows, of_x);
          });
        });
  }

 private:
  using Item = Items<ConvolutionBlock, ConvolutionArgs>::Item;

  struct Patches {
    PaddedMaps maps;
    Operands rows;
  };

  int64_t part_rows() const { return std::min(kPatchRows, items_.most() * places_); }

  Patches patches(Arena& arena) const {
    return {PaddedMaps(arena, args_.stencil, items_.most()),
            arena.matrix<Op>(part_rows(), inputs_)};
  }

  // Calls visit(first row in the item, first row in the batch, rows).
  template <class Visit>
  void for_each_part(const Item& item, const Visit& visit) const {
    for (int64_t done = 0; done < item.units * places_; done += kPatchRows) {
      visit(done, item.first * places_ + done, std::min(kPatchRows, item.units * places_ - done));
    }
  }

  BatchNormed measured(Context& context, float* moments) const {
    const auto [sums, squares, means, scales] = shared_scratch(context, [&](Arena& arena) {
      return std::tuple{arena.take<double>(outputs_), arena.take<double>(outputs_),
                        arena.take<float>(outputs_), arena.take<float>(outputs_)};
    });
    std::fill_n(sums, outputs_, 0), std::fill_n(squares, outputs_, 0);
    for (int64_t index = 0; index < items_.count(); ++index) {
      const ConvolutionBlock kept = items_[index].kept;
      for (int64_t i = 0; i < outputs_; ++i) sums[i] += kept.sums[i], squares[i] += kept.squares[i];
    }
    const auto rows = static_cast<double>(args_.images * places_);
    for (int64_t i = 0; i < outputs_; ++i) {
      const double mean = sums[i] / rows, spread = std::abs(squares[i] - sums[i] * mean);
      means[i] = static_cast<float>(mean);
      scales[i] = static_cast<float>(1 / std::sqrt(spread / rows + args_.norm.eps));
      if (!moments) continue;
      moments[i] = means[i], moments[outputs_ + i] = static_cast<float>(spread / (rows - 1));
    }
    return {outputs_, args_.norm, means, scales};
  }

  void write_norm_gradients(const BatchNormed& normed, const Gradients& gradients,
                            Context& context) const {
    const Input of_out = {gradients.of_out, outputs_};
    sum_over_items(
        context, items_.count(), std::array{Summed{gradients.norm, 1, outputs_, outputs_}},
        [](Arena&) { return nullptr; },
        [&](auto, const std::array<Sums, 1>& sums, int64_t index) {
          const Item item = items_[index];
          for_each_part(item, [&](int64_t done, int64_t first, int64_t rows) {
            normed.add_gradients(item.kept.y.from(done), rows, of_out.from(first), sums[0]);
          });
        });
  }

  const ConvolutionArgs& args_;
  int64_t places_, inputs_, outputs_;
  Items<ConvolutionBlock, ConvolutionArgs> items_;
};

inline size_t convolution_kept_bytes(const ConvolutionArgs& args) {
  return Convolution(args).kept_bytes();
}

inline void convolution_forward(const ConvolutionArgs& args, float* out, Context& context) {
  Convolution(args).forward(out, context);
}

inline void convolution_backward(const ConvolutionArgs& args, const Gradients& gradients,
                                 Context& context) {
  Convolution(args).backward(gradients, context);
}

constexpr Passes<ConvolutionArgs> kConvolution = {convolution_kept_bytes, convolution_forward,
                                                  convolution_backward};

}  // namespace
}  // namespace s4ext::cpu
