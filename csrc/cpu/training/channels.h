// What lies between an MLP's two layers. branch.h says what each part does.
#pragma once

namespace s4ext::cpu {
namespace {

class Channels {
 public:
  struct Block {
    Operands inner, slopes;

    Block(Arena& arena, const BranchArgs& args, int64_t rows)
        : inner(arena.matrix<Op>(rows, args.units)), slopes(arena.matrix<Op>(rows, args.units)) {}
  };

  Channels(Arena&, const BranchArgs& args, int64_t) : activation_(args.activation) {}

  void forward(const Product& reader, Operands normed, int64_t rows, const Block& kept) const {
    const auto through = [&]<class Activate>(Activate activate) {
      reader(normed, rows,
             Activating<Activate, IntoScratch<Op>>{activate, kept.slopes, {kept.inner}});
    };
    if (activation_ == Activation::gelu) return through(GeluWithSlope{});
    through(SigmoidWithSlope{sigmoid_of(activation_)});
  }

  void backward(const Product& writer, Operands of_out, int64_t rows, const Block& kept,
                Operands of_read) const {
    writer(of_out, rows, TimesSlopes{kept.slopes, of_read});
  }

 private:
  Activation activation_;
};

}  // namespace
}  // namespace s4ext::cpu
