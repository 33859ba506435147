#pragma once

#include "ops/common.h"

namespace rushlight::ops {

enum class Cell : uint8_t { kRnn, kGru, kLstm };

/// RNN, GRU or LSTM, with the attributes of `node` and the inputs and outputs of the standard operator.
/// `round`, if given, is applied to the input and to each hidden state before LSTM multiplies them.
Kernel recurrent_kernel(const Node& node, Cell cell, Tensor (*round)(const Tensor&) = nullptr);

}  // namespace rushlight::ops
