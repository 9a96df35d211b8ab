// Chooses among the builds of simd/ at run time.
#include "isa.h"

#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace hw {

// Weak, so that a test can build only the instruction sets that it runs.
#define ISA(name, architecture, base, runs, trial, flags)    \
  namespace name {                                           \
  extern const Kernels table __attribute__((weak));          \
  extern const Products product_table __attribute__((weak)); \
  }
#include "isas.def"
#undef ISA

namespace {

#if defined(__x86_64__)
#define HW_ONLY_ON_x86_64(row) row,
#define HW_ONLY_ON_aarch64(row)

bool cpuid_bit(unsigned leaf, unsigned subleaf, char which, int bit) {
  unsigned r[4] = {};
  __get_cpuid_count(leaf, subleaf, r, r + 1, r + 2, r + 3);
  return r[which - 'a'] >> bit & 1;
}

// The builtin also checks that the system saves the wide registers.
#define HW_HAS __builtin_cpu_supports
bool has_f16c() { return cpuid_bit(1, 0, 'c', 29); }
bool has_avx2() { return HW_HAS("avx2") && HW_HAS("fma") && has_f16c(); }
bool has_avx_vnni() { return has_avx2() && cpuid_bit(7, 1, 'a', 4); }
bool has_avx512() {
  return has_avx2() && HW_HAS("avx512f") && HW_HAS("avx512bw") && HW_HAS("avx512dq") &&
         HW_HAS("avx512vl");
}
bool has_avx512_vnni() { return has_avx512() && HW_HAS("avx512vnni"); }
bool has_avx512_bf16() { return has_avx512_vnni() && HW_HAS("avx512bf16"); }

// Linux kills a process that uses the tile registers without asking first. The numbers are
// ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA, of its Documentation/arch/x86/xstate.rst.
bool may_use_tiles() { return syscall(SYS_arch_prctl, 0x1023, 18) == 0; }
bool has_amx() {
  const bool bfloat16 = cpuid_bit(7, 0, 'd', 22), tiles = cpuid_bit(7, 0, 'd', 24),
             int8 = cpuid_bit(7, 0, 'd', 25);
  return has_avx512_bf16() && tiles && bfloat16 && int8 && may_use_tiles();
}
#elif defined(__aarch64__)
#define HW_ONLY_ON_x86_64(row)
#define HW_ONLY_ON_aarch64(row) row,

bool has_neon_dot() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
bool has_neon_i8mm() { return has_neon_dot() && getauxval(AT_HWCAP2) & HWCAP2_I8MM; }
bool has_neon_bf16() { return has_neon_i8mm() && getauxval(AT_HWCAP2) & HWCAP2_BF16; }
#else
#define HW_ONLY_ON_x86_64(row)
#define HW_ONLY_ON_aarch64(row)
#endif
#define HW_ONLY_ON_any(row) row,
#define HW_ONLY_ON_tests(row) row,

// Best first.
std::vector<Isa> all_isas() {
#define ISA(name, architecture, base, runs, trial, flags) \
  HW_ONLY_ON_##architecture((Isa{#name, &base::table, &name::product_table, runs, trial}))
  const std::vector<Isa> rows = {
#include "isas.def"
  };
#undef ISA
  return {rows.rbegin(), rows.rend()};
}

// Those that were built, and that `wanted` accepts.
template <class Wanted>
std::vector<Isa> built(Wanted wanted) {
  std::vector<Isa> found;
  for (const Isa& isa : all_isas()) {
    if (isa.products && wanted(isa)) found.push_back(isa);
  }
  return found;
}

std::string names_of(const std::vector<Isa>& isas) {
  std::string joined;
  for (const Isa& isa : isas) joined += std::string(joined.empty() ? "" : " ") + isa.name;
  return joined;
}

const std::vector<Isa>& supported() {
  static const std::vector<Isa> all = built([](const Isa& isa) { return isa.runs; });
  return all;
}

const Isa*& selected() {
  static const Isa* isa = &*std::find_if(supported().begin(), supported().end(),
                                         [](const Isa& isa) { return !isa.needs_trial; });
  return isa;
}

}  // namespace

const Isa& find_isa(const char* name) {
  for (const Isa& isa : supported()) {
    if (std::strcmp(isa.name, name) == 0) return isa;
  }
  throw std::invalid_argument(std::string("this processor cannot run ") + name);
}

void select_isa(const char* name) { selected() = &find_isa(name); }

const Kernels& kernels() { return *selected()->table; }
const Products& products() { return *selected()->products; }

const char* supported_isas() {
  static const std::string names = names_of(supported());
  return names.c_str();
}

const char* known_isas() {
  static const std::string names = names_of(built([](const Isa&) { return true; }));
  return names.c_str();
}

const char* isas_needing_trial() {
  static const std::string names = names_of(built([](const Isa& isa) { return isa.needs_trial; }));
  return names.c_str();
}

}  // namespace hw
