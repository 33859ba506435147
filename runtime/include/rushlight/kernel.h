#pragma once

#include <functional>
#include <optional>
#include <span>
#include <tuple>
#include <type_traits>
#include <utility>

#include "rushlight/context.h"

namespace RUSHLIGHT_API rushlight {

/// A set of input or output positions. Positions from 63 up share one bit.
class Positions {
 public:
  constexpr Positions() = default;
  constexpr Positions(std::initializer_list<size_t> positions) {
    for (const size_t position : positions) add(position);
  }
  constexpr void add(size_t position) { bits_ |= bit(position); }
  constexpr void add(Positions others) { bits_ |= others.bits_; }
  constexpr bool has(size_t position) const { return (bits_ & bit(position)) != 0; }

  static constexpr size_t kShared = 63;

 private:
  static constexpr uint64_t bit(size_t position) { return uint64_t{1} << std::min(position, kShared); }
  uint64_t bits_ = 0;
};

/// One execution of a node.
class Call {
 public:
  /// A null input is omitted, a null output is unwanted. `expiring` inputs have no later reader.
  Call(Context& context, std::span<Value* const> inputs, std::span<Value* const> outputs, Positions expiring = {})
      : context_(context), inputs_(inputs), outputs_(outputs), expiring_(expiring) {}

  Context& context() const { return context_; }
  size_t input_count() const { return inputs_.size(); }
  size_t output_count() const { return outputs_.size(); }
  /// None if the input is omitted.
  const Value& input(size_t index) const { return index < inputs_.size() && inputs_[index] ? *inputs_[index] : kNone; }
  const Value& output(size_t index) const { return wants(index) ? *outputs_[index] : kNone; }
  /// The input, moved if nothing reads it later.
  Value take(size_t index) { return expiring_.has(index) ? std::exchange(*inputs_[index], {}) : input(index); }
  bool is_expiring(size_t index) const { return expiring_.has(index); }
  bool wants(size_t index) const { return index < outputs_.size() && outputs_[index]; }
  void set(size_t index, Value value) {
    if (wants(index)) *outputs_[index] = std::move(value);
  }

 private:
  static const Value kNone;
  Context& context_;
  std::span<Value* const> inputs_;
  std::span<Value* const> outputs_;
  Positions expiring_;
};

using OptionalTensor = std::optional<Tensor>;

namespace detail {

template <class T>
inline constexpr bool kIsOptional = false;
template <class T>
inline constexpr bool kIsOptional<std::optional<T>> = true;

template <class T>
inline constexpr bool kIsReadOnHost =
    std::is_same_v<T, Ints> || std::is_same_v<T, Doubles> || std::is_same_v<T, int64_t> || std::is_same_v<T, double>;
template <class T>
inline constexpr bool kIsReadOnHost<std::optional<T>> = kIsReadOnHost<T>;

template <class T>
decltype(auto) argument(Call& call, size_t index) {
  const Value& value = call.input(index);
  if constexpr (std::is_same_v<T, Context>) {
    return call.context();
  } else if constexpr (std::is_same_v<T, Value>) {
    return value;
  } else if constexpr (std::is_same_v<T, Tensor>) {
    return value.tensor();
  } else if constexpr (std::is_same_v<T, Strings>) {
    return value.strings();
  } else if constexpr (std::is_same_v<T, Sequence>) {
    return value.sequence();
  } else if constexpr (std::is_same_v<T, Map>) {
    return value.map();
  } else if constexpr (std::is_same_v<T, Ints>) {
    return to_ints(value.tensor());
  } else if constexpr (std::is_same_v<T, Doubles>) {
    return to_doubles(value.tensor());
  } else if constexpr (std::is_same_v<T, int64_t>) {
    return to_int(value.tensor());
  } else if constexpr (std::is_same_v<T, double>) {
    return to_double(value.tensor());
  } else if constexpr (kIsOptional<T>) {
    return value.is_none() ? T{} : T{argument<typename T::value_type>(call, index)};
  } else {
    static_assert(std::is_same_v<T, Tensors>, "not a type that a kernel can take");
    Tensors rest;
    for (size_t i = index; i < call.input_count(); ++i) rest.push_back(call.input(i).tensor());
    return rest;
  }
}

template <class Result>
void store(Call& call, Result result) {
  if constexpr (std::is_convertible_v<Result, Value>) {
    call.set(0, std::move(result));
  } else if constexpr (std::is_same_v<Result, Tensors> || std::is_same_v<Result, std::vector<Value>>) {
    require(result.size() >= call.output_count(), "it yields {} outputs, not {}", result.size(), call.output_count());
    for (size_t i = 0; i < result.size(); ++i) call.set(i, std::move(result[i]));
  } else {
    size_t index = 0;
    std::apply([&](auto&... outputs) { (call.set(index++, std::move(outputs)), ...); }, result);
  }
}

template <class Signature>
struct Adapter;

template <class Result, class... Parameters>
struct Adapter<std::function<Result(Parameters...)>> {
  static Positions host_inputs() {
    Positions positions;
    [[maybe_unused]] size_t index = 0;
    ((kIsReadOnHost<std::decay_t<Parameters>> ? positions.add(index++) : void(index++)), ...);
    return positions;
  }

  template <class Function>
  static void run(const Function& function, Call& call) {
    [&]<size_t... I>(std::index_sequence<I...>) {
      store(call, function(argument<std::decay_t<Parameters>>(call, I)...));
    }(std::index_sequence_for<Parameters...>{});
  }
};

}  // namespace detail

/// What a node does on each run. It keeps no mutable state, and is made from a function that takes
/// either a `Call&`, or one parameter for each input:
///
///   Tensor, Strings, Sequence, Map, Value     the input
///   int64_t, double, Ints, Doubles            its elements, read on the host
///   std::optional of any of those             an input that may be omitted
///   Tensors                                   all remaining inputs
///   Context&                                  last, if it is needed
///
/// and returns a value, or a tuple or vector of them.
class Kernel {
 public:
  template <class Function>
    requires(!std::is_same_v<std::decay_t<Function>, Kernel>)
  Kernel(Function function) {
    if constexpr (std::is_invocable_v<const Function&, Call&>) {
      run_ = std::move(function);
    } else {
      using Adapter = detail::Adapter<decltype(std::function{function})>;
      host_inputs_ = Adapter::host_inputs();
      run_ = [function = std::move(function)](Call& call) { Adapter::run(function, call); };
    }
  }

  void operator()(Call& call) const { run_(call); }

  /// The inputs whose elements are read on the host. Only they can decide the shape of an output.
  Positions host_inputs() const { return host_inputs_; }
  /// Says so for inputs whose parameter type does not.
  Kernel reading_on_host(Positions inputs) && {
    host_inputs_.add(inputs);
    return std::move(*this);
  }

 private:
  std::function<void(Call&)> run_;
  Positions host_inputs_;
};

}  // namespace RUSHLIGHT_API rushlight
