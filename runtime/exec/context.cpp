#include "rushlight/context.h"

#include <ATen/CPUGeneratorImpl.h>

#include <bit>

#include "rushlight/kernel.h"

namespace rushlight {

const Value Call::kNone;

at::Generator Context::generator(const void* owner, std::optional<float> seed) {
  at::Generator& generator = generators_[owner];
  if (!generator.defined()) {
    generator = at::detail::createCPUGenerator(seed ? std::bit_cast<uint32_t>(*seed)
                                                    : c10::detail::getNonDeterministicRandom());
  }
  return generator;
}

}  // namespace rushlight
