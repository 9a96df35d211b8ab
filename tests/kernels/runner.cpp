// Runs kernel calls sent over a pipe, so that the Python tests can drive a build that Python
// cannot load: a sanitized one, or one for another processor. Usage: runner ISA THREADS
// Or: runner --compare CANDIDATE BASELINE, which checks their results as the start-up trial does.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "api.h"

namespace {

void receive(void* to, size_t bytes) {
  if (bytes && std::fread(to, 1, bytes, stdin) != bytes) std::exit(0);
}

template <class T>
std::vector<T> receive_vector() {
  int64_t count;
  receive(&count, sizeof count);
  std::vector<T> items(count);
  receive(items.data(), count * sizeof(T));
  return items;
}

void send(const void* from, int64_t bytes) {
  std::fwrite(&bytes, sizeof bytes, 1, stdout);
  if (bytes) std::fwrite(from, 1, bytes, stdout);
}

}  // namespace

int main(int, char** argv) {
  if (std::strcmp(argv[1], "--compare") == 0) {
    const char* error = hw_compare(argv[2], argv[3], nullptr);
    return error && std::puts(error) >= 0;
  }
  const std::string isas = hw_isas(), best = isas.substr(0, isas.find(' '));
  if (hw_configure(argv[1], std::atoi(argv[2]))) return 1;
  send(best.data(), best.size());
  for (;;) {
    std::fflush(stdout);
    const auto name = receive_vector<char>();
    auto words = receive_vector<int64_t>();
    words[0] = hw_operator(name.data());
    // Each buffer is its own exact allocation, so that the sanitizer sees any overrun.
    std::vector<std::vector<char>> buffers(receive_vector<int64_t>()[0]);
    for (auto& buffer : buffers) {
      buffer = receive_vector<char>();
      for (int64_t at : receive_vector<int64_t>()) words[at] += int64_t(buffer.data());
    }
    const char* error = hw_run(words.data(), words.size(), nullptr, 0);
    send(error, error ? std::strlen(error) : 0);
    for (const auto& buffer : buffers) send(buffer.data(), buffer.size());
  }
}
