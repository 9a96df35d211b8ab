// The codebooks of GGUF's IQ1, IQ2 and IQ3 types, which Python loads from the gguf package.
#pragma once

#include <cstdint>

namespace hw {

struct Codebook {
  static constexpr int kMostEntries = 4096;

  // An entry stands for this many inputs: four, one in each byte, or eight, where the last four are
  // in the high nibbles. Each is the place of a value in its format's table, and is below 8.
  const int inputs;
  bool loaded = false;
  alignas(64) uint32_t entries[kMostEntries] = {};

  // The same in 16 bits, for IQ2 and IQ3, whose places have 2 and 3 bits. The upper half of an
  // entry is moved down by this many, into the bits that the lower half does not use.
  static constexpr int fold(int inputs) { return inputs == 8 ? 14 : 12; }
  alignas(64) uint16_t folded[kMostEntries] = {};
};

// Every instruction set reads the same ones.
namespace codebook {
inline Codebook iq1{8}, iq2_xxs{8}, iq2_xs{8}, iq2_s{8}, iq3_xxs{4}, iq3_s{4};
}

}  // namespace hw
