// bfloat16 weights in 12 bits each, with no loss.
//
// A weight's high byte is its sign and seven bits of its exponent, and a trained matrix uses few of
// the 256. So a panel keeps a table of its 16 commonest high bytes, and each weight keeps its low
// byte and a 4-bit index. A weight whose high byte is not in the table is an exception, and is
// listed. The weights are restored before they are multiplied, so that every sum is the very one
// that plain bfloat16 gives.
//
// A panel is a Header, its exceptions, padding to a whole step, and then the steps. A step stands
// for two of plain bfloat16's, as 64 low bytes and then 32 bytes of indices. Each 16 low bytes
// serve four outputs: 8 bytes for the first plain step, and 8 for the second. Low byte i has its
// index in byte i % 32, in the low nibble if i is under 32.
#pragma once

#include <algorithm>
#include <functional>

#include "simd/bytes.h"
#include "simd/formats/floats.h"

namespace hw::HW_ISA::compressed {

using namespace linear;
using Plain = floats::Tile<BF16>;

constexpr i64 kStepInputs = 4, kStepWeights = kStepInputs * kPanel,
              kStepSize = kStepWeights * 3 / 2;

struct Header {
  char table[16];
  uint32_t exceptions;
};

// They are in the order of their positions.
struct Exception {
  uint32_t position : 24;  // Of the weight in a plain bfloat16 panel.
  uint32_t high_byte : 8;
};

inline i64 plain_position(i64 output, i64 input) {
  return (input / 2 * kPanel + output) * 2 + input % 2;
}

// Where in its step a weight's low byte is.
inline i64 byte_of(i64 output, i64 input) {
  return output / 4 * 16 + input % 4 / 2 * 8 + output % 4 * 2 + input % 2;
}

// Gives vector `v` of each of the two plain steps, but for their exceptions.
HW_INLINE void restore_vector(U* pairs, const char* table, const char* step, int v) {
  const char* packed = step + kStepWeights;
  U indices;
#if defined(HW_AVX512)
  const U twice = U(_mm512_maskz_broadcast_i64x4(0xff, load_bits<__m256i>(packed)));
  indices = twice >> U{0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4, 4, 4, 4, 4};
#elif defined(HW_WIDE)
  for (int i = 0; i < kLanes; ++i)
    indices[i] = load_bits<uint32_t>(packed + i % 8 * 4) >> i / 8 * 4;
#else
  indices = load_bits<U>(packed + v * sizeof(U) % 32) >> v * sizeof(U) / 32 * 4;
#endif
  const Chars low = load_bits<Chars>(step + v * sizeof(U));
  const Chars high = look_up(table, Chars(indices & 0x0f0f0f0f));
  constexpr auto bytes = std::make_index_sequence<sizeof(U)>{};
  pairs[0] = interleave_bytes<0>(low, high, bytes);
  pairs[1] = interleave_bytes<1>(low, high, bytes);
}

// The exceptions of a panel, from a given weight on.
class Exceptions {
 public:
  Exceptions() = default;
  Exceptions(const char* panel, i64 header_bytes, i64 first) {
    const i64 room = (header_bytes - sizeof(Header)) / sizeof(Exception);
    next_ = panel + sizeof(Header);
    end_ = next_ + std::min<i64>(load_bits<Header>(panel).exceptions, room) * sizeof(Exception);
    while (position() < first) next_ += sizeof(Exception);
  }

  i64 position() const {
    return next_ < end_ ? i64(load_bits<Exception>(next_).position) : INT32_MAX;
  }

  // Mends the weights [first, last), which `weights` holds, and moves past them.
  void mend(char* weights, i64 first, i64 last) {
    for (; position() < last; next_ += sizeof(Exception)) {
      if (position() >= first)
        weights[(position() - first) * 2 + 1] = load_bits<Exception>(next_).high_byte;
    }
  }

 private:
  const char *next_, *end_;
};

// What InPlace is to the other formats. It counts in plain steps, which always come in twos.
class Weights {
 public:
  static constexpr i64 step_bytes = kStepSize / 2, kPlainWeights = kStepWeights / 2;
  static constexpr i64 kBufferBytes = Plain::kPassSteps * Plain::kStepBytes;
  // Restoring takes up to 8 registers. With Zen's dot product, 8 rows are still bound by reading.
  static constexpr int kStreamSums = kRegisters - 8;
  static constexpr int kStreamRows = kZenAvx512 ? 8 : 4;

  static Reading reading(i64) { return several_streams(); }

  Weights(const Tensor& packed, i64 inputs)
      : steps(inputs / 2), header_bytes((packed.shape[1] - inputs / kStepInputs) * kStepSize) {}
  explicit Weights(const Linear& whole) : Weights(whole.packed, whole.x.cols()) {}

  const char* at(const char* panel, i64 step) const {
    return panel + header_bytes + step * step_bytes;
  }

  const char* piece(char* buffer, const char* panel, i64 first, i64 count) const {
    restore(buffer, panel, first, count);
    Exceptions(panel, header_bytes, first * kPlainWeights)
        .mend(buffer, first * kPlainWeights, (first + count) * kPlainWeights);
    return buffer;
  }

  struct Cursor {
    const char* panel;
    Exceptions exceptions;
  };
  Cursor start(const char* panel) const { return {panel, {panel, header_bytes, 0}}; }

  template <int Rows, int Panels, class... Arguments>
  void stream(Arguments... arguments) const {
#if defined(HW_AMX)
    if (!matrix::vectors_match_tiles())
      return stream_through_buffers<Rows, Panels, 4 * matrix::kPairSteps>(arguments...);
    // Short turns keep the memory busy. Setting the mode for each would take too long.
    [[maybe_unused]] const matrix::FlushToZero flushing;
    stream_through_buffers<Rows, Panels, matrix::kPairSteps>(arguments...);
#else
    stream_in_registers<Rows, Panels>(arguments...);
#endif
  }

  const i64 steps, header_bytes;

 private:
  // Restores `Steps` steps of every stream into L1, multiplies them, and so on.
  template <int Rows, int Panels, int Steps>
  HW_INLINE void stream_through_buffers(float* sums, i64 sums_stride, const float* x,
                                        Cursor* cursors, i64 first, i64 count,
                                        Prefetch prefetching) const {
    for (i64 step = first; step < first + count; step += Steps) {
      const i64 last = std::min(first + count, step + Steps);
      alignas(64) char buffers[Panels][Steps * Plain::kStepBytes];
      for (i64 s = step; s < last; s += 2) {
        for (int p = 0; p < Panels; ++p) {
          prefetch_step(at(cursors[p].panel, s), prefetching);
          restore(buffers[p] + (s - step) * Plain::kStepBytes, cursors[p].panel, s, 2);
        }
      }
      const char* w[Panels];
      for (int p = 0; p < Panels; ++p) {
        cursors[p].exceptions.mend(buffers[p], step * kPlainWeights, last * kPlainWeights);
        w[p] = buffers[p];
      }
      Plain::tile<Rows, Panels>(sums, sums_stride, step > 0,
                                x + (step - first) * Plain::kWordsPerStep, w, last - step, {0, 0});
    }
  }

  // Only the steps that have an exception go through a buffer.
  template <int Rows, int Panels>
  void stream_in_registers(float* sums, i64 sums_stride, const float* x, Cursor* cursors, i64 first,
                           i64 count, Prefetch prefetching) const {
    for (i64 step = first, last = first + count; step < last; step += 2) {
      i64 stop = last;
      for (int p = 0; p < Panels; ++p)
        stop = std::min(stop, cursors[p].exceptions.position() / kStepWeights * 2);
      if (stop > step) {
        tile<Rows, Panels>(sums, sums_stride, x + (step - first) * Plain::kWordsPerStep, cursors,
                           step, stop - step, prefetching);
        if ((step = stop) == last) return;
      }
      stream_through_buffers<Rows, Panels, 2>(sums, sums_stride,
                                              x + (step - first) * Plain::kWordsPerStep, cursors,
                                              step, 2, prefetching);
    }
  }

  static HW_INLINE void prefetch_step(const char* step, const Prefetch& prefetching) {
    prefetch(uintptr_t(step) + prefetching.offset, prefetching.non_temporal);
    prefetch(uintptr_t(step) + prefetching.offset + kStepSize / 2, prefetching.non_temporal);
  }

  HW_INLINE void restore(char* to, const char* panel, i64 first, i64 count) const {
    const Header header = load_bits<Header>(panel);  // A copy, which the stores cannot alias.
    const char* step = at(panel, first);
    for (i64 done = 0; done < count; done += 2, step += kStepSize, to += 2 * Plain::kStepBytes) {
      HW_UNROLL
      for (int v = 0; v < kVectorsPerPanel; ++v) {
        U pairs[2];
        restore_vector(pairs, header.table, step, v);
        store(reinterpret_cast<float*>(to) + v * kLanes, V(pairs[0]));
        store(reinterpret_cast<float*>(to + Plain::kStepBytes) + v * kLanes, V(pairs[1]));
      }
    }
  }

  // Plain's tile, on steps with no exception.
  template <int Rows, int Panels>
  void tile(float* sums, i64 sums_stride, const float* x, const Cursor* cursors, i64 first,
            i64 count, Prefetch prefetching) const {
    constexpr int kVectors = Panels * kVectorsPerPanel;
    // Two vectors share each broadcast of x, where the registers have room for both.
    constexpr int kAtOnce =
        kVectorsPerPanel > 1 && Panels == 1 && Rows * kVectors + 8 <= kRegisters ? 2 : 1;
    V sum[Rows][kVectors];
    const char* w[Panels];
    HW_UNROLL
    for (int p = 0; p < Panels; ++p) w[p] = cursors[p].panel;
    HW_UNROLL
    for (int r = 0; r < Rows; ++r) {
      HW_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sum[r][v] = first > 0 ? load(sums + r * sums_stride + v * kLanes) : V{};
      }
    }
    i64 offset = header_bytes + first * step_bytes;
    for (; count > 0; count -= 2, offset += kStepSize, x += 2 * Plain::kWordsPerStep) {
      HW_UNROLL
      for (int v = 0; v < kVectors; v += kAtOnce) {
        const char* panel = w[v / kVectorsPerPanel];
        if (v % kVectorsPerPanel == 0) prefetch_step(panel + offset, prefetching);
        U pairs[kAtOnce][2];
        HW_UNROLL
        for (int i = 0; i < kAtOnce; ++i)
          restore_vector(pairs[i], panel, panel + offset, v % kVectorsPerPanel + i);
        HW_UNROLL
        for (int word = 0; word < 2 * Plain::kWordsPerStep; ++word) {
          V weights[kAtOnce];
          HW_UNROLL
          for (int i = 0; i < kAtOnce; ++i) {
            weights[i] = Plain::kDot ? V(pairs[i][word % 2])
                         : word % 2  ? second_of_pairs(pairs[i][word / 2])
                                     : first_of_pairs(pairs[i][word / 2]);
          }
          HW_UNROLL
          for (int r = 0; r < Rows; ++r) {
            const U input = splat_bits(load_bits<uint32_t>(x + r * Plain::kRowWords + word));
            HW_UNROLL
            for (int i = 0; i < kAtOnce; ++i) {
              V& to = sum[r][v + i];
              to = Plain::kDot ? dot_pairs(to, input, U(weights[i]))
                               : multiply_add(to, V(input), weights[i]);
            }
          }
        }
      }
    }
    HW_UNROLL
    for (int r = 0; r < Rows; ++r) {
      HW_UNROLL
      for (int v = 0; v < kVectors; ++v) store(sums + r * sums_stride + v * kLanes, sum[r][v]);
    }
  }
};

// The rows of a weight that make one panel, and the header that suits them.
struct Source {
  Source(const Tensor& weight, i64 panel)
      : rows(weight.slice(0, panel * kPanel, std::min(kPanel, weight.shape[0] - panel * kPanel))) {
    // Several counts of each, or one increment would wait for the last.
    uint32_t counts[4][256] = {};
    for (i64 output = 0; output < rows.shape[0]; ++output) {
      const auto* row = rows.at<uint16_t>(output);
      for (i64 i = 0, inputs = rows.cols(); i < inputs; ++i) ++counts[i % 4][row[i] >> 8];
    }
    uint64_t ranked[256];
    for (int byte = 0; byte < 256; ++byte) {
      ranked[byte] = uint64_t(counts[0][byte] + counts[1][byte] + counts[2][byte] + counts[3][byte])
                         << 8 |
                     byte;
    }
    std::partial_sort(ranked, ranked + 16, ranked + 256, std::greater<>());
    header.exceptions = rows.shape[0] * rows.cols();
    for (int i = 0; i < 16; ++i) {
      header.table[i] = char(ranked[i]);
      header.exceptions -= ranked[i] >> 8;
    }
  }

  i64 header_steps() const {
    // A header that long is never accepted, and positions beyond this do not fit an Exception.
    if (rows.cols() * kPanel > 1 << 24) return INT32_MAX;
    return ceil_div(sizeof(Header) + header.exceptions * sizeof(Exception), kStepSize);
  }

  const Tensor rows;
  Header header;
};

inline i64 header_steps(const Tensor& weight, i64 panel) {
  return Source(weight, panel).header_steps();
}

inline bool pack_panel(const Tensor& packed, const Tensor& weight, i64 panel) {
  const Source source(weight, panel);
  const Weights layout(packed, weight.cols());
  if (source.header_steps() * kStepSize > layout.header_bytes) return false;
  char* start = packed.at<char>(panel);
  std::memset(start, 0, packed.shape[1] * kStepSize);
  std::memcpy(start, &source.header, sizeof(Header));
  constexpr uint8_t kMissing = 16;
  uint8_t index_of[256];
  std::fill_n(index_of, 256, kMissing);
  for (int i = 0; i < 16; ++i) index_of[uint8_t(source.header.table[i])] = i;
  char *exception = start + sizeof(Header), *step = start + layout.header_bytes;
  const i64 outputs = source.rows.shape[0], stride = source.rows.stride[0];
  const auto* rows = source.rows.at<uint16_t>(0);
  for (i64 first = 0, inputs = weight.cols(); first < inputs;
       first += kStepInputs, step += kStepSize) {
    uint8_t indices[kStepWeights] = {};
    HW_UNROLL
    for (i64 pair = 0; pair < kStepInputs; pair += 2) {
      for (i64 output = 0; output < outputs; ++output) {
        HW_UNROLL
        for (i64 i = pair; i < pair + 2; ++i) {
          const uint16_t value = rows[output * stride + first + i];
          step[byte_of(output, i)] = char(value);
          if ((indices[byte_of(output, i)] = index_of[value >> 8]) != kMissing) continue;
          const Exception listed{uint32_t(plain_position(output, first + i)), uint32_t(value >> 8)};
          std::memcpy(std::exchange(exception, exception + sizeof listed), &listed, sizeof listed);
        }
      }
    }
    for (int i = 0; i < 32; ++i)
      step[kStepWeights + i] = indices[i] % 16 | indices[i + 32] % 16 << 4;
  }
  return true;
}

inline void unpack_row(char* to, DType, i64 inputs, const Tensor& packed, i64 output) {
  const Weights weights(packed, inputs);
  char* plain = reinterpret_cast<char*>(thread_scratch(inputs * kPanel / 2));
  weights.piece(plain, packed.at<char>(output / kPanel), 0, weights.steps);
  for (i64 i = 0; i < inputs; i += 2) {
    std::memcpy(to + i * 2, plain + plain_position(output % kPanel, i) * 2, 4);
  }
}

constexpr Format format(const char* name) {
  return {name,       DType::u8,           kStepInputs,
          kStepSize,  floats::takes<BF16>, multiply<Plain, Weights>,
          pack_panel, unpack_row,          header_steps};
}

}  // namespace hw::HW_ISA::compressed
