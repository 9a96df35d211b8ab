// A thin layer over AMX: eight tile registers of up to 16 rows of 64 bytes, and the instructions
// that multiply them. Without HW_AVX512 it is plain C++ that follows Intel's description of each
// instruction, and stops the program where the processor would fault, so that the kernels above it
// can be tested on any machine.
#pragma once

#include <cstdlib>

#include "simd/vec.h"

namespace hw::HW_ISA::amx {

constexpr int kRows = 16, kWords = 16;

// Tiles 0 to 3 hold sums, 4 and 5 the left operands, and 6 and 7 the right ones.
constexpr int kLeft = 4, kRight = 6;

// What ldtilecfg reads.
struct alignas(64) Configuration {
  uint8_t palette = 0, start_row = 0, reserved[14] = {};
  uint16_t bytes[16] = {};
  uint8_t rows[16] = {};
};

#if defined(HW_AVX512)

HW_INLINE Configuration configuration() {
  Configuration now;
  asm volatile("sttilecfg %0" : "=m"(now));
  return now;
}

HW_INLINE void set_configuration(const Configuration& c) {
  asm volatile("ldtilecfg %0" : : "m"(c));
}

template <int Tile>
HW_INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" : : "n"(Tile));
}

// Strides are in bytes. GCC's intrinsics do not tell the compiler that these touch memory.
template <int Tile>
HW_INLINE void load(const void* from, i64 stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "n"(Tile) : "memory");
}

template <int Tile>
HW_INLINE void store(void* to, i64 stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "n"(Tile) : "memory");
}

// Sums += Left @ Right, where each word is a pair of bfloat16 values.
template <int Sums, int Left, int Right>
HW_INLINE void multiply_pairs() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(Sums), "n"(Left), "n"(Right));
}

// The same on four bytes in each word: signed in Left, and in Right only if Signed.
template <int Sums, int Left, int Right, bool Signed = false>
HW_INLINE void multiply_bytes() {
  if constexpr (Signed) {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(Sums), "n"(Left), "n"(Right));
  } else {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(Sums), "n"(Left), "n"(Right));
  }
}

#else

struct Registers {
  Configuration shape;
  uint32_t words[8][kRows][kWords];

  void check(int tile) const {
    const int rows = shape.rows[tile], bytes = shape.bytes[tile];
    if (shape.palette != 1 || rows < 1 || rows > kRows || bytes > 4 * kWords || bytes % 4)
      std::abort();
  }

  // Calls `body(sums, left, right, depth)` with each row of the sums and of the left operand.
  template <class Body>
  void multiply(int sums, int left, int right, Body body) {
    for (int tile : {sums, left, right}) check(tile);
    if (shape.rows[sums] != shape.rows[left] || shape.bytes[left] != 4 * shape.rows[right] ||
        shape.bytes[sums] != shape.bytes[right])
      std::abort();
    for (int row = 0; row < shape.rows[sums]; ++row)
      body(words[sums][row], words[left][row], words[right], shape.rows[right]);
  }
};
inline thread_local Registers registers;

inline Configuration configuration() { return registers.shape; }

inline void set_configuration(const Configuration& c) { registers = {c, {}}; }

template <int Tile>
void zero() {
  registers.check(Tile);
  std::memset(registers.words[Tile], 0, sizeof registers.words[Tile]);
}

template <int Tile>
HW_NOINLINE void load(const void* from, i64 stride) {
  zero<Tile>();
  for (int row = 0; row < registers.shape.rows[Tile]; ++row) {
    std::memcpy(registers.words[Tile][row], static_cast<const char*>(from) + row * stride,
                registers.shape.bytes[Tile]);
  }
}

template <int Tile>
HW_NOINLINE void store(void* to, i64 stride) {
  registers.check(Tile);
  for (int row = 0; row < registers.shape.rows[Tile]; ++row) {
    std::memcpy(static_cast<char*>(to) + row * stride, registers.words[Tile][row],
                registers.shape.bytes[Tile]);
  }
}

// The first and the second values of the pairs are summed apart, and only then added to the sums.
template <int Sums, int Left, int Right>
HW_NOINLINE void multiply_pairs() {
  registers.multiply(Sums, Left, Right, [](uint32_t* sums, auto* left, auto* right, int depth) {
    for (int col = 0; col < kWords; col += kLanes) {
      V first{}, second{};
      for (int k = 0; k < depth; ++k) {
        const U a = splat_bits(left[k]), b = load_bits<U>(right[k] + col);
        first += first_of_pairs(a) * first_of_pairs(b);
        second += second_of_pairs(a) * second_of_pairs(b);
      }
      const V total = load_bits<V>(sums + col) + (first + second);
      std::memcpy(sums + col, &total, sizeof total);
    }
  });
}

template <int Sums, int Left, int Right, bool Signed = false>
HW_NOINLINE void multiply_bytes() {
  registers.multiply(Sums, Left, Right, [](uint32_t* sums, auto* left, auto* right, int depth) {
    for (int col = 0; col < kWords; col += kLanes) {
      U total = load_bits<U>(sums + col);
      for (int k = 0; k < depth; ++k) {
        for (int bit = 0; bit < 32; bit += 8) {
          const U byte = load_bits<U>(right[k] + col) >> bit & 0xff;
          total += uint32_t(int8_t(left[k] >> bit)) * (Signed ? (byte ^ 128) - 128 : byte);
        }
      }
      std::memcpy(sums + col, &total, sizeof total);
    }
  });
}

#endif

// Shapes the tiles for a left operand of `rows` rows and `depth` words. With up to 16 rows, every
// tile of sums has them all. With more, tiles 2, 3 and the second left one have the rest.
inline void configure(i64 rows, i64 depth) {
  Configuration wanted;
  wanted.palette = 1;
  const i64 heights[] = {std::min<i64>(rows, kRows), rows > kRows ? rows - kRows : rows};
  for (int i = 0; i < 2; ++i) {
    wanted.rows[2 * i] = wanted.rows[2 * i + 1] = wanted.rows[kLeft + i] = heights[i];
    wanted.rows[kRight + i] = depth;
    wanted.bytes[2 * i] = wanted.bytes[2 * i + 1] = wanted.bytes[kRight + i] = 4 * kWords;
    wanted.bytes[kLeft + i] = 4 * depth;
  }
  // Setting it is slow. It is read back, not remembered, because torch sets it too.
  const Configuration now = configuration();
  if (std::memcmp(&now, &wanted, sizeof now)) set_configuration(wanted);
}

// Calls `body` with each number below N, as a compile-time constant: a tile's number must be one.
template <int N, class Body>
HW_INLINE void for_each(Body body) {
  if constexpr (N > 0) {
    for_each<N - 1>(body);
    body(std::integral_constant<int, N - 1>{});
  }
}

}  // namespace hw::HW_ISA::amx
