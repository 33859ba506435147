#include "ops/tokenizer/pattern.h"

#include <oniguruma.h>

#include <array>
#include <mutex>

#include "rushlight/error.h"
#include "support/text.h"

namespace rushlight::ops::tokenizer {
namespace {

const OnigUChar* bytes_of(std::string_view text) { return reinterpret_cast<const OnigUChar*>(text.begin()); }

std::string message_of(int code, OnigErrorInfo* details) {
  std::array<OnigUChar, ONIG_MAX_ERROR_MESSAGE_LEN> message{};
  return {message.begin(), message.begin() + onig_error_code_to_str(message.data(), code, details)};
}

}  // namespace

Pattern::Pattern(std::string_view expression, bool is_literal) {
  static std::mutex mutex;  // Oniguruma fills its tables as patterns first need them.
  const std::scoped_lock lock(mutex);
  OnigEncoding encoding = ONIG_ENCODING_UTF8;
  onig_initialize(&encoding, 1);
  OnigRegex compiled = nullptr;
  OnigErrorInfo details{};
  const int status =
      onig_new(&compiled, bytes_of(expression), bytes_of(expression) + expression.size(), ONIG_OPTION_NONE, encoding,
               is_literal ? ONIG_SYNTAX_ASIS : ONIG_SYNTAX_ONIGURUMA, &details);
  if (status != ONIG_NORMAL) fail("'{}' is not a valid pattern: {}", expression, message_of(status, &details));
  compiled_.reset(compiled, onig_free);
}

std::vector<Pattern::Stretch> Pattern::cut(std::string_view text) const {
  require(text.size() < INT32_MAX, "a text is longer than 2 GB");
  const std::shared_ptr<OnigRegion> region(onig_region_new(), [](OnigRegion* own) { onig_region_free(own, 1); });
  const OnigUChar* first = bytes_of(text);
  const OnigUChar* last = first + text.size();
  std::vector<Stretch> stretches;
  size_t done = 0;
  const auto take = [&](size_t end, bool is_match) {
    if (end > done) stretches.push_back({text.substr(done, end - done), is_match});
    done = end;
  };
  for (size_t from = 0; from < text.size();) {
    const int found = onig_search(compiled_.get(), first, last, first + from, last, region.get(), ONIG_OPTION_NONE);
    if (found == ONIG_MISMATCH) break;
    if (found < 0) fail("a pattern gave up on the text: {}", message_of(found, nullptr));
    take(static_cast<size_t>(found), false);
    take(static_cast<size_t>(region->end[0]), true);
    // After an empty match, the search goes on from the next character.
    const bool steps = region->end[0] == found && done < text.size();
    from = done + (steps ? static_cast<size_t>(ONIGENC_MBC_ENC_LEN(ONIG_ENCODING_UTF8, first + done)) : 0);
  }
  take(text.size(), false);
  return stretches;
}

}  // namespace rushlight::ops::tokenizer
