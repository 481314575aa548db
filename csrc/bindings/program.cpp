#include "bindings/program.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <exception>
#include <mutex>
#include <tuple>

#include "bindings/operators.h"

namespace s4ext::bindings {
namespace {

// In the order of OPERATIONS in s4ext/evaluation/tracing.py.
enum class Opcode : int64_t {
  linear,
  norm,
  mlp,
  attention,
  attend,
  depthwise,
  elementwise,
  merge,
  allocate,
  release,
  copy,
  zero,
  relu,
};

constexpr int64_t kNoTensor = -1;
constexpr std::chrono::milliseconds kTimeSlice{100};

std::span<const int64_t> words_of(const Tensor& code, int64_t dims) {
  const View view = view_of(code);
  require(view.defined && !view.device.is_cuda && view.type == ScalarType::Long &&
              view.dim() == dims && view.is_contiguous() && view.span() <= view.stored,
          "a program is a vector and a matrix of int64, contiguous and on the host");
  return {static_cast<const int64_t*>(view.data), static_cast<size_t>(view.span())};
}

class Words {
 public:
  explicit Words(const Tensor& code) : words_(words_of(code, 1)) {}

  void go_to(int64_t place) { place_ = place; }

  int64_t next() {
    require(place_ < words_.size(), "the program ends too early");
    return words_[place_++];
  }

  Shape list() {
    const auto length = static_cast<size_t>(next());
    require(length <= words_.size() - place_, "the program ends too early");
    place_ += length;
    return {words_.subspan(place_ - length, length)};
  }

 private:
  std::span<const int64_t> words_;
  size_t place_ = 0;
};

struct Buffer {
  explicit Buffer(const Tensor& tensor) : tensor(tensor), whole(output_of(tensor)) {}

  Buffer part(int64_t index, int64_t parts) const {
    require(whole.is_contiguous() && whole.span() <= whole.stored && whole.span() % parts == 0,
            "a tensor of shape ", whole.sizes, " does not divide among ", parts, " lanes");
    Buffer part = *this;
    part.whole.stored = whole.span() / parts;
    part.offset = index * part.whole.stored;
    part.whole.data = static_cast<char*>(whole.data) + part.offset * whole.element_bytes;
    return part;
  }

  Tensor tensor;
  View whole;
  int64_t offset = 0;  // of `whole` in the tensor
};

// Ends all lanes after the same call: the furthest that any has begun when the time is up.
class TimeSlice {
 public:
  explicit TimeSlice(int64_t first) : end_(first + 1) {}

  bool admits(int64_t call) {
    const std::lock_guard lock(mutex_);
    if (call == end_ && std::chrono::steady_clock::now() <= deadline_) ++end_;
    return call < end_;
  }

  int64_t end() const { return end_; }

 private:
  std::chrono::steady_clock::time_point deadline_ = std::chrono::steady_clock::now() + kTimeSlice;
  std::mutex mutex_;
  int64_t end_;
};

class Machine {
 public:
  // `own` stand in for the first of the `buffers`.
  Machine(const Tensor& routines, const std::vector<Buffer>& buffers, std::vector<Buffer> own,
          bool alone)
      : code_(routines),
        call_(buffers.front().tensor, alone),
        buffers_(buffers),
        own_(std::move(own)) {}

  void run_call(std::span<const int64_t> call) {
    code_.go_to(call[0]);
    const auto outputs = static_cast<size_t>(code_.next());
    require(outputs <= call.size() - 2, "a call has too few outputs");
    bound_.clear();
    for (const size_t place : call.subspan(1, 1 + outputs)) bound_.push_back(&buffer_at(place));
    for (const size_t place : code_.list()) bound_.push_back(&buffer_at(place));
    temporaries_.clear();
    temporaries_.resize(code_.next());
    for (int64_t operations = code_.next(); operations > 0; --operations) run_operation();
  }

 private:
  template <class T>
  struct As {};

  void run_operation() {
    switch (static_cast<Opcode>(code_.next())) {
      case Opcode::linear:
        return run(linear);
      case Opcode::norm:
        return run(norm);
      case Opcode::mlp:
        return run(mlp);
      case Opcode::attention:
        return run(attention);
      case Opcode::attend:
        return run(attend);
      case Opcode::depthwise:
        return run(depthwise);
      case Opcode::elementwise:
        return run(elementwise);
      case Opcode::merge:
        return run(merge);
      case Opcode::allocate:
        return allocate();
      case Opcode::release:
        return temporary(code_.next()).reset();
      case Opcode::copy:
        return copy();
      case Opcode::zero:
        return in_place("aten::zero_");
      case Opcode::relu:
        return in_place("aten::relu_");
    }
    throw std::invalid_argument("the program has an unknown operation");
  }

  template <class... Arguments>
  void run(void (*operation)(Call&, Arguments...)) {
    // Braces read them from left to right.
    const std::tuple<std::decay_t<Arguments>...> arguments{read(As<std::decay_t<Arguments>>{})...};
    std::apply([&](const auto&... each) { operation(call_, each...); }, arguments);
    call_.next();
  }

  void allocate() {
    std::optional<Buffer>& buffer = temporary(code_.next());
    const int64_t elements = code_.next();
    const ScalarType type = code_.next() ? ScalarType::Float : call_.scalar_type();
    buffer.emplace(torch::stable::new_empty(buffers_.front().tensor, {elements}, type));
  }

  void copy() {
    Tensor to = read_tensor();
    torch::stable::copy_(to, read_tensor());
  }

  void in_place(const char* name) {
    StableIValue stack = torch::stable::detail::from(read_tensor());
    TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(name, "", &stack, TORCH_ABI_VERSION));
    torch::stable::detail::to<Tensor>(stack);  // Takes over the result, to free it.
  }

  const Buffer& buffer_at(size_t place) const {
    return place < own_.size() ? own_[place] : buffers_.at(place);
  }

  std::optional<Buffer>& temporary(size_t number) {
    return temporaries_.at(number - bound_.size());
  }

  const Buffer& in_register(size_t number) {
    return number < bound_.size() ? *bound_[number] : temporary(number).value();
  }

  View read_part(const Buffer& buffer) {
    View view = buffer.whole;
    const int64_t offset = code_.next();
    view.sizes = code_.list();
    view.strides = code_.list();
    const auto is_negative = [](int64_t value) { return value < 0; };
    require(view.sizes.size() == view.strides.size() && offset >= 0 &&
                std::ranges::none_of(view.sizes, is_negative) &&
                std::ranges::none_of(view.strides, is_negative) &&
                view.span() <= view.stored - offset,
            "the program's tensor of shape ", view.sizes, " lies outside its storage");
    view.data = static_cast<char*>(view.data) + offset * view.element_bytes;
    view.stored -= offset;
    return view;
  }

  Tensor read_tensor() {
    const Buffer& buffer = in_register(code_.next());
    const View view = read_part(buffer);
    AtenTensorHandle part = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(
        buffer.tensor.get(), view.dim(), view.sizes.data(), view.strides.data(),
        buffer.offset + buffer.whole.stored - view.stored, &part));
    return Tensor(part);
  }

  int64_t read(As<int64_t>) { return code_.next(); }
  bool read(As<bool>) { return code_.next() != 0; }
  double read(As<double>) { return std::bit_cast<double>(code_.next()); }
  View read(As<View>) { return read(As<OptionalView>{}).value_or(View{}); }
  Output read(As<Output>) { return {read(As<View>{})}; }

  OptionalView read(As<OptionalView>) {
    const int64_t number = code_.next();
    return number == kNoTensor ? OptionalView{} : read_part(in_register(number));
  }

  template <class Item>
  std::vector<Item> read(As<std::vector<Item>>) {
    std::vector<Item> items;
    for (int64_t left = code_.next(); left > 0; --left) items.push_back(read(As<Item>{}));
    return items;
  }

  Words code_;
  Call call_;
  const std::vector<Buffer>& buffers_;
  std::vector<Buffer> own_;
  std::vector<const Buffer*> bound_;
  std::vector<std::optional<Buffer>> temporaries_;
};

void for_each_lane(int64_t lanes, const std::function<void(int64_t)>& run) {
  if (lanes == 1) return run(0);
  // torch's loop would lose an exception's type and words.
  std::vector<std::exception_ptr> errors(lanes);
  torch::stable::parallel_for(0, lanes, 1, [&](int64_t begin, int64_t end) {
    try {
      for (int64_t lane = begin; lane < end; ++lane) run(lane);
    } catch (...) {
      errors[begin] = std::current_exception();
    }
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace

int64_t run_program(Tensor routines, Tensor calls, std::vector<Tensor> tensors, int64_t first,
                    int64_t lanes, int64_t divided) {
  const std::span<const int64_t> words = words_of(calls, 2);
  const int64_t count = calls.size(0), width = calls.size(1);
  require(!tensors.empty() && width > 2 && first >= 0, "a program needs tensors, and whole calls");
  require(lanes >= 1 && (lanes == 1 || !tensors.front().is_cuda()) && divided >= 0 &&
              divided <= std::ssize(tensors),
          "a program runs in one lane, or on a CPU in several that divide some of its tensors");
  const std::vector<Buffer> buffers(tensors.begin(), tensors.end());
  TimeSlice slice(first);
  for_each_lane(lanes, [&](int64_t lane) {
    std::vector<Buffer> own;
    for (int64_t i = 0; i < divided; ++i) own.push_back(buffers[i].part(lane, lanes));
    Machine machine(routines, buffers, std::move(own), lanes > 1);
    for (int64_t next = first; next < count && slice.admits(next); ++next) {
      machine.run_call(words.subspan(next * width, width));
    }
  });
  return std::min(slice.end(), count);
}

}  // namespace s4ext::bindings
