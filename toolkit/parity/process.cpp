#include "toolkit/parity/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "rushlight/files.h"
#include "support/text.h"

namespace rushlight::parity {
namespace {

namespace fs = std::filesystem;

constexpr size_t kShownBytes = 2000;

pid_t start(Names words, const Workplace& place) {
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, (place / "log").c_str(), O_WRONLY | O_CREAT,
                                   S_IRUSR | S_IWUSR);
  posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
  posix_spawnattr_t settings;
  posix_spawnattr_init(&settings);
  posix_spawnattr_setflags(&settings, POSIX_SPAWN_SETPGROUP);  // So that all it starts can be stopped.
  pid_t child = 0;
  const int error = posix_spawnp(&child, arguments[0], &files, &settings, arguments.data(), environ);
  posix_spawnattr_destroy(&settings);
  posix_spawn_file_actions_destroy(&files);
  require(error == 0, "cannot start '{}': {}", words[0], std::generic_category().message(error));
  return child;
}

}  // namespace

Workplace::Workplace() {
  std::string pattern = (fs::temp_directory_path() / "rushlight-XXXXXX").string();
  require(mkdtemp(pattern.data()) != nullptr, "cannot make the folder '{}'", pattern);
  path_ = pattern;
}

Workplace::~Workplace() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

void run_process(Names words, const std::string& title, const Workplace& place, const std::stop_token& stop) {
  const pid_t child = start(std::move(words), place);
  int status = 0;
  {
    const std::stop_callback cancel(stop, [child] { kill(-child, SIGKILL); });
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
    }
  }
  require(!stop.stop_requested(), "the run was cancelled");
  if (WIFEXITED(status) && WEXITSTATUS(status) == 0) return;
  std::string log = read_file(place / "log");
  log.erase(log.find_last_not_of('\n') + 1);
  fail("{} {} {}{}{}", title, WIFEXITED(status) ? "exited with status" : "was ended by signal",
       WIFEXITED(status) ? WEXITSTATUS(status) : WTERMSIG(status), log.empty() ? "" : ":\n",
       log.substr(log.size() - std::min(log.size(), kShownBytes)));
}

}  // namespace rushlight::parity
