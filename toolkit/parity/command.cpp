// A runtime in another process, spoken to through files.
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "rushlight/files.h"
#include "rushlight/parity.h"

namespace rushlight::parity {
namespace {

namespace fs = std::filesystem;

constexpr size_t kShownBytes = 2000;

class Workplace {
 public:
  Workplace() {
    std::string pattern = (fs::temp_directory_path() / "rushlight-XXXXXX").string();
    require(mkdtemp(pattern.data()) != nullptr, "cannot make the folder '{}'", pattern);
    path_ = pattern;
  }
  Workplace(const Workplace&) = delete;
  Workplace& operator=(const Workplace&) = delete;
  ~Workplace() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }
  fs::path operator/(const fs::path& name) const { return path_ / name; }

 private:
  fs::path path_;
};

// The paths reach the command as arguments, so the shell never reads them.
pid_t start(const std::string& command, const Workplace& place) {
  Names words{"sh", "-c", command + " \"$@\"", "sh", place / "model.onnx", place / "inputs", place / "outputs"};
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
  const int error = posix_spawn(&child, "/bin/sh", &files, &settings, arguments.data(), environ);
  posix_spawnattr_destroy(&settings);
  posix_spawn_file_actions_destroy(&files);
  require(error == 0, "cannot start a shell: {}", std::generic_category().message(error));
  return child;
}

void run(const std::string& command, const Workplace& place, const std::stop_token& stop) {
  const pid_t child = start(command, place);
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
  fail("`{}` {} {}{}{}", command, WIFEXITED(status) ? "exited with status" : "was ended by signal",
       WIFEXITED(status) ? WEXITSTATUS(status) : WTERMSIG(status), log.empty() ? "" : ":\n",
       log.substr(log.size() - std::min(log.size(), kShownBytes)));
}

}  // namespace

Runtime command_runtime(std::string command, std::stop_token stop) {
  return [command = std::move(command), stop = std::move(stop)](const Model& model, const Feeds& feeds) {
    const Workplace place;
    fs::create_directory(place / "inputs");
    fs::create_directory(place / "outputs");
    model.save(place / "model.onnx");
    for (size_t i = 0; const ValueInfo& input : model.graph.inputs) {
      const auto fed = feeds.find(input.name);
      if (fed != feeds.end())
        save_proto_value(place / "inputs" / text("input_{}.pb", i++), {input.name, fed->second}, input.type);
    }
    run(command, place, stop);
    std::vector<Value> outputs;
    for (const ValueInfo& output : model.graph.outputs) {
      const std::string name = text("output_{}.pb", outputs.size());
      require(fs::exists(place / "outputs" / name), "`{}` did not write {}, for '{}'", command, name, output.name);
      outputs.push_back(load_proto_value(place / "outputs" / name, output.type).value);
    }
    return outputs;
  };
}

}  // namespace rushlight::parity
