#include "rushlight/context.h"

#include <ATen/CPUGeneratorImpl.h>

#include <bit>
#include <ctime>

#include "rushlight/kernel.h"

namespace rushlight {

namespace {

thread_local Interruption* current_interruption = nullptr;

// The coarse clock costs a few nanoseconds, and is read before each node.
int64_t milliseconds_now() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
}

}  // namespace

const Value Call::kNone;

Interruption::Interruption(std::function<bool()> is_wanted)
    : is_wanted_(std::move(is_wanted)), outer_(std::exchange(current_interruption, this)) {}
Interruption::~Interruption() { current_interruption = outer_; }

Interruption* Interruption::current() { return current_interruption; }

bool Interruption::has_happened() {
  constexpr int64_t kMillisecondsBetweenQuestions = 100;
  if (has_happened_ || current_interruption != this) return has_happened_;
  const int64_t now = milliseconds_now();
  if (now < next_question_) return false;
  const bool is_first_look = std::exchange(next_question_, now + kMillisecondsBetweenQuestions) == 0;
  if (!is_first_look) has_happened_ = is_wanted_();
  return has_happened_;
}

at::Generator Context::generator(const void* owner, std::optional<float> seed) {
  at::Generator& generator = generators_[owner];
  if (!generator.defined()) {
    generator = at::detail::createCPUGenerator(seed ? std::bit_cast<uint32_t>(*seed)
                                                    : c10::detail::getNonDeterministicRandom());
  }
  return generator;
}

}  // namespace rushlight
