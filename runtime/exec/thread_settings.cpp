#include "runtime/exec/thread_settings.h"

#include <ATen/Parallel.h>
#include <omp.h>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "runtime/exec/container.h"
#include "runtime/exec/streams.h"
#include "support/text.h"

// These exist only in a process whose libtorch has MKL, or LLVM's or Intel's OpenMP. Otherwise they are null.
extern "C" {
[[gnu::weak]] RUSHLIGHT_API int MKL_Set_Num_Threads_Local(int threads);
[[gnu::weak]] RUSHLIGHT_API int kmp_get_blocktime();
[[gnu::weak]] RUSHLIGHT_API void kmp_set_blocktime(int milliseconds);
}

namespace rushlight {
namespace {

// Long enough to bridge the gap between two nodes or two runs in a row. LLVM's default of 200 keeps the cores of a
// server busy between its requests.
constexpr int kSpinMilliseconds = 2;

int most_default_threads() {
  static const int kMost = [] {
    const std::optional<double> cores = container_limits().cores;
    return cores && !std::getenv("OMP_NUM_THREADS") ? static_cast<int>(std::ceil(*cores)) : INT32_MAX;
  }();
  return kMost;
}

}  // namespace

TeamSettings::TeamSettings(int threads) : was_dynamic_(omp_get_dynamic() != 0) {
  const int before = at::get_num_threads();
  // oneDNN divides its work for the team that it asks for, so it must ask for no more than OpenMP will grant.
  const int granted = omp_get_active_level() < omp_get_max_active_levels() ? omp_get_thread_limit() : 1;
  const int wanted = std::min(threads > 0 ? threads : std::min(before, most_default_threads()), granted);
  if (was_dynamic_) omp_set_dynamic(0);
  if (wanted != before) {
    threads_ = before;
    omp_set_num_threads(wanted);
  }
  if ((threads > 0 || threads_) && MKL_Set_Num_Threads_Local) mkl_threads_ = MKL_Set_Num_Threads_Local(wanted);
  if (const int spin = wanted > 1 && kmp_get_blocktime ? kmp_get_blocktime() : 0; spin > kSpinMilliseconds) {
    spin_milliseconds_ = spin;
    kmp_set_blocktime(kSpinMilliseconds);
  }
}

TeamSettings::~TeamSettings() {
  if (spin_milliseconds_) kmp_set_blocktime(*spin_milliseconds_);
  if (mkl_threads_) MKL_Set_Num_Threads_Local(*mkl_threads_);
  if (threads_) omp_set_num_threads(*threads_);
  if (was_dynamic_) omp_set_dynamic(1);
}

#ifdef __SSE__
FloatingPointSettings::FloatingPointSettings() {
  constexpr unsigned kSubnormalsAreZero = 0x40;
  constexpr unsigned kChangesResults = kSubnormalsAreZero | _MM_FLUSH_ZERO_MASK | _MM_ROUND_MASK;
  const unsigned control = _mm_getcsr();
  if ((control & kChangesResults) == 0) return;
  control_ = control;
  _mm_setcsr(control & ~kChangesResults);
}

FloatingPointSettings::~FloatingPointSettings() {
  if (control_) _mm_setcsr(*control_);
}
#else
FloatingPointSettings::FloatingPointSettings() = default;
FloatingPointSettings::~FloatingPointSettings() = default;
#endif

ThreadSettings::ThreadSettings(const Target& target, int threads, bool record_gradients) : team_(threads) {
  if (!record_gradients) no_autograd_.emplace();
  if (target.device.is_cpu()) return;
  current_device_.reset_device(target.device);
  // A caller's CUDA graph would replay copies from memory that is gone. This query fails while one is being captured.
  in_context([] { return "the current stream cannot take a run"; }, [&] { current_stream(target.device).query(); });
  tf32_.emplace(target.precision == Precision::kTF32);
}

}  // namespace rushlight
