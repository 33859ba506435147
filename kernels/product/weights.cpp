#include "kernels/product/weights.h"

#include <map>

namespace rushlight::kernels {
namespace {

// Weights are the same if their tensors lie in the same way in the same memory, and are read with the same numbers.
using Key = std::vector<intptr_t>;

Key key_of(std::initializer_list<const Tensor*> tensors, Key numbers) {
  for (const Tensor* tensor : tensors) {
    if (!tensor->defined()) continue;
    numbers.push_back(reinterpret_cast<intptr_t>(tensor->const_data_ptr()));
    numbers.push_back(static_cast<intptr_t>(tensor->scalar_type()));
    for (const at::IntArrayRef list : {tensor->sizes(), tensor->strides()})
      numbers.insert(numbers.end(), list.begin(), list.end());
  }
  return numbers;
}

}  // namespace

struct Weights::State {
  using Pack = std::function<Packed(bool& is_overwritten)>;

  // The weights that are not packed yet.
  static inline std::mutex waiting_mutex;
  static inline auto& waiting = *new std::map<Key, std::weak_ptr<State>>;

  static std::shared_ptr<State> shared(const Key& key, Pack pack) {
    const std::scoped_lock lock(waiting_mutex);
    std::weak_ptr<State>& entry = waiting[key];
    std::shared_ptr<State> state = entry.lock();
    if (!state) entry = state = std::make_shared<State>(key, std::move(pack));
    return state;
  }

  State(Key given_key, Pack given_pack) : key(std::move(given_key)), pack(std::move(given_pack)) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { stop_waiting(); }

  void stop_waiting() const {
    const std::scoped_lock lock(waiting_mutex);
    if (pack) waiting.erase(key);
  }

  Packed pack_once() {
    require(!is_overwritten, "an earlier run ran out of memory while packing the weights");
    Packed result = pack(is_overwritten);
    stop_waiting();
    pack = nullptr;
    return result;
  }

  Key key;
  Pack pack;  // It holds the first form.
  bool is_overwritten = false;
  Lazy<Packed> packed;
};

Weights::Weights(const Tensor& matrix, int64_t taps)
    : depth_(matrix.size(0)),
      columns_(matrix.size(1)),
      padded_depth_(matrix.scalar_type() == at::kChar ? round_up(depth_, simd::kWord) : depth_),
      state_(State::shared(key_of({&matrix}, {taps}),
                           [=](bool& is_overwritten) { return pack_matrix(matrix, taps, is_overwritten); })) {}

Weights::Weights(const Codes& codes)
    : depth_(codes.depth),
      columns_(codes.scales.size(1)),
      padded_depth_(round_up(depth_, codes.block_size)),
      state_(State::shared(key_of({&codes.codes, &codes.scales, &codes.zero_points},
                                  {codes.depth, codes.bits, codes.block_size, codes.allows_rounding}),
                           [=](bool&) { return pack_codes(codes); })) {}

const Panels& Weights::panels() const {
  return state_->packed.get([&] { return state_->pack_once(); }).panels;
}

void Weights::multiply(const Tensor& x, const Destination& y) const {
  const int32_t zero = y.scaling ? y.scaling->input_zero_point : 0;
  const Tensor rows = dense(padded_depth_ == depth_ ? x : at::constant_pad_nd(x, {0, padded_depth_ - depth_}, zero));
  kernels::multiply({rows.const_data_ptr(), x.numel() / depth_, padded_depth_ * rows.element_size()}, panels(), y);
}

}  // namespace rushlight::kernels
