// Chooses among the builds of simd/ at run time.
#include "isa.h"

#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace hw {

// Weak, so that a test can build only the instruction sets that it runs.
#define HW_DECLARE(isa)                                      \
  namespace isa {                                            \
  extern const Kernels table __attribute__((weak));          \
  extern const Products product_table __attribute__((weak)); \
  }
HW_DECLARE(portable)
HW_DECLARE(avx2)
HW_DECLARE(avx2_vnni)
HW_DECLARE(avx512)
HW_DECLARE(avx512_vnni)
HW_DECLARE(avx512_bf16)
HW_DECLARE(neon)
HW_DECLARE(neon_dot)

namespace {

struct Isa {
  const char* name;
  const Kernels* table;
  const Products* products;
};

#if defined(__x86_64__)
bool cpuid_bit(unsigned leaf, unsigned subleaf, char which, int bit) {
  unsigned r[4] = {};
  __get_cpuid_count(leaf, subleaf, r, r + 1, r + 2, r + 3);
  return r[which - 'a'] >> bit & 1;
}
#endif

std::vector<Isa> detect() {
  std::vector<Isa> found;
#define HW_OFFER(runs, isa, base)                                                         \
  if (const Isa offer{#isa, &base::table, &isa::product_table}; offer.products && (runs)) \
  found.push_back(offer)
#if defined(__x86_64__)
  // The builtin also checks that the system saves the wide registers.
#define HW_HAS __builtin_cpu_supports
  const bool has_f16c = cpuid_bit(1, 0, 'c', 29), has_avx_vnni = cpuid_bit(7, 1, 'a', 4);
  const bool has_avx2 = HW_HAS("avx2") && HW_HAS("fma") && has_f16c;
  const bool has_avx512 = has_avx2 && HW_HAS("avx512f") && HW_HAS("avx512bw") &&
                          HW_HAS("avx512dq") && HW_HAS("avx512vl");
  const bool has_vnni = has_avx512 && HW_HAS("avx512vnni"),
             has_bf16 = has_vnni && HW_HAS("avx512bf16");
  HW_OFFER(has_bf16, avx512_bf16, avx512);
  HW_OFFER(has_vnni, avx512_vnni, avx512);
  HW_OFFER(has_avx512, avx512, avx512);
  HW_OFFER(has_avx2 && has_avx_vnni, avx2_vnni, avx2);
  HW_OFFER(has_avx2, avx2, avx2);
#elif defined(__aarch64__)
  HW_OFFER(getauxval(AT_HWCAP) & HWCAP_ASIMDDP, neon_dot, neon);
  HW_OFFER(true, neon, neon);
#endif
  HW_OFFER(true, portable, portable);
  return found;
}

const std::vector<Isa>& supported() {
  static const std::vector<Isa> all = detect();
  return all;
}

const Isa* selected = nullptr;

}  // namespace

const Kernels& kernels() { return *(selected ? *selected : supported().front()).table; }
const Products& products() { return *(selected ? *selected : supported().front()).products; }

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
      selected = &isa;
      return;
    }
  }
  throw std::invalid_argument(std::string("this processor cannot run ") + name);
}

}  // namespace hw
