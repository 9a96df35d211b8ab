// Chooses among the builds of simd/ at run time.
#include "isa.h"

#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace hw {

// Weak, so that a test can build only the instruction sets that it runs.
#define HW_DECLARE(isa)                             \
  namespace isa {                                   \
  extern const Kernels table __attribute__((weak)); \
  }
HW_DECLARE(portable)
HW_DECLARE(avx2)
HW_DECLARE(avx512)
HW_DECLARE(avx512_bf16)
HW_DECLARE(neon)

namespace {

struct Isa {
  const char* name;
  const Kernels* table;
};

std::vector<Isa> detect() {
  std::vector<Isa> found;
#if defined(__x86_64__)
  // The builtin also checks that the system saves the wide registers.
#define HW_HAS __builtin_cpu_supports
  unsigned eax, ebx, ecx = 0, edx;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  const bool has_avx2 = HW_HAS("avx2") && HW_HAS("fma") && (ecx & bit_F16C);
  const bool has_avx512 = has_avx2 && HW_HAS("avx512f") && HW_HAS("avx512bw") &&
                          HW_HAS("avx512dq") && HW_HAS("avx512vl");
  if (has_avx512 && HW_HAS("avx512bf16")) found.push_back({"avx512_bf16", &avx512_bf16::table});
  if (has_avx512) found.push_back({"avx512", &avx512::table});
  if (has_avx2) found.push_back({"avx2", &avx2::table});
#elif defined(__aarch64__)
  found.push_back({"neon", &neon::table});
#endif
  found.push_back({"portable", &portable::table});
  found.erase(std::remove_if(found.begin(), found.end(), [](Isa isa) { return !isa.table; }),
              found.end());
  return found;
}

const std::vector<Isa>& supported() {
  static const std::vector<Isa> all = detect();
  return all;
}

const Kernels* selected = nullptr;

}  // namespace

const Kernels& kernels() { return selected ? *selected : *supported().front().table; }

const char* supported_isas() {
  static const std::string names = [] {
    std::string joined;
    for (const Isa& isa : supported()) joined += std::string(joined.empty() ? "" : " ") + isa.name;
    return joined;
  }();
  return names.c_str();
}

void select_isa(const char* name) {
  for (const Isa& isa : supported()) {
    if (std::strcmp(isa.name, name) == 0) {
      selected = isa.table;
      return;
    }
  }
  throw std::invalid_argument(std::string("this processor cannot run ") + name);
}

}  // namespace hw
