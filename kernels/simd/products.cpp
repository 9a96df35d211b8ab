// The matrix products, compiled for every instruction set, into the namespace that HW_ISA names.
#include <iterator>

#include "simd/attention.h"
#include "simd/formats/codebooks.h"
#include "simd/formats/compressed.h"
#include "simd/formats/float8.h"
#include "simd/formats/floats.h"
#include "simd/formats/integers.h"
#include "simd/formats/k_quants.h"
#include "simd/formats/paired_int8.h"
#include "simd/formats/tables.h"
#include "simd/formats/ternary.h"
#include "simd/peak.h"

namespace hw::HW_ISA {
namespace {

using namespace codebooks;

// The formats of packed weights. A format's tag is its place in this table.
constexpr Format kFormats[] = {
    floats::format<float>("float32"),
    floats::format<BF16>("bfloat16"),
    floats::format<F16>("float16"),
    compressed::format("compressed_bfloat16"),
    float8::format("float8"),
    integer_tile::format<integers::Symmetric<4>>("int4"),
    integer_tile::format<integers::Symmetric<5>>("int5"),
    integer_tile::format<integers::Symmetric<6>>("int6"),
    integer_tile::format<integers::Symmetric<8>>("int8"),
    integer_tile::format<integers::Symmetric<8, 4>>("int8_128"),
    integer_tile::format<integers::TwoLevel<4>>("int4_two_level"),
    integer_tile::format<integers::TwoLevel<5>>("int5_two_level"),
    integer_tile::format<integers::TwoLevel<6>>("int6_two_level"),
    integer_tile::format<integers::WithZero<4>>("int4_zero"),
    integer_tile::format<integers::WithZero<4, 4>>("int4_zero_128"),
    integer_tile::format<integers::WithZero<8>>("int8_zero"),
    integer_tile::format<integers::WithMinimum<4>>("q4_1"),
    integer_tile::format<integers::WithMinimum<5>>("q5_1"),
    integer_tile::format<k_quants::Q2>("q2_k"),
    integer_tile::format<k_quants::Symmetric<3>>("q3_k"),
    integer_tile::format<k_quants::WithMinimum<4>>("q4_k"),
    integer_tile::format<k_quants::WithMinimum<5>>("q5_k"),
    integer_tile::format<k_quants::Symmetric<6>>("q6_k"),
    integer_tile::format<tables::Iq4Nl>("iq4_nl"),
    integer_tile::format<tables::Iq4Xs>("iq4_xs"),
    integer_tile::format<tables::Mxfp4>("mxfp4"),
    integer_tile::format<tables::Nvfp4>("nvfp4"),
    integer_tile::format<Expanded<Iq1, 32>>("iq1_s"),
    integer_tile::format<Expanded<Iq1, 16>>("iq1_m"),
    integer_tile::format<Expanded<Iq2, 32>>("iq2_xxs"),
    integer_tile::format<Expanded<Iq2, 16>>("iq2_s"),
    integer_tile::format<Expanded<Iq3Xxs, 32>>("iq3_xxs"),
    integer_tile::format<Expanded<Iq3S, 32>>("iq3_s"),
    integer_tile::format<ternary::Expanded>("tq2_0"),
    integer_tile::format<CompactIq1S>("iq1_s_compact"),
    integer_tile::format<Compact<&codebook::iq1, Iq1, 0, 4, 16>>("iq1_m_compact"),
    integer_tile::format<Compact<&codebook::iq2_xxs, Iq2, 1, 0, 32>>("iq2_xxs_compact"),
    integer_tile::format<Compact<&codebook::iq2_xs, Iq2, 1, 1, 16>>("iq2_xs_compact"),
    integer_tile::format<Compact<&codebook::iq2_s, Iq2, 1, 2, 16>>("iq2_s_compact"),
    integer_tile::format<Compact<&codebook::iq3_xxs, Iq3Xxs, 1, 0, 32>>("iq3_xxs_compact"),
    integer_tile::format<Compact<&codebook::iq3_s, Iq3S, 1, 1, 32>>("iq3_s_compact"),
    integer_tile::format<ternary::Compact>("tq1_0_compact"),
    paired_int8::format("paired_int8"),
};

#if defined(HW_AMX)
constexpr auto kVectorsMatchTiles = matrix::vectors_match_tiles;
#else
constexpr auto kVectorsMatchTiles = nullptr;
#endif

}  // namespace

extern const Products product_table;
const Products product_table = {
    .formats = kFormats,
    .format_count = std::size(kFormats),
    .multiply_add = peak::multiply_add,
    .dotted_attention = attention::run_dotted,
    .vectors_match_tiles = kVectorsMatchTiles,
};

}  // namespace hw::HW_ISA
