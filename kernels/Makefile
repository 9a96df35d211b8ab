# The one recipe for the kernels: setup.py builds the library with it, and the tests build
# their sanitized and cross-compiled runners with it.
OUT ?= ../build/kernels
OPT ?= -O2
FLAGS := -std=c++17 $(OPT) -fPIC -pthread -fvisibility=hidden -ffp-contract=fast -fno-math-errno \
	-Wall -Wextra -I. -MMD $(CXXFLAGS)

# Least demanding first. The linker keeps the first copy of a shared inline function, so in
# this order no instruction set ends up calling code that was compiled for a higher one.
MACHINE := $(shell $(CXX) -dumpmachine)
ISAS := portable
ifneq ($(filter x86_64%,$(MACHINE)),)
ISAS += avx2 avx2_vnni avx512 avx512_vnni avx512_bf16
endif
ifneq ($(filter aarch64%,$(MACHINE)),)
ISAS += neon neon_dot
endif

ISA_portable := -ffp-contract=off
ISA_avx2 := -DHW_AVX2 -mavx2 -mfma -mf16c
ISA_avx2_vnni := $(ISA_avx2) -DHW_VNNI
ISA_avx512 := -DHW_AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c
ISA_avx512_vnni := $(ISA_avx512) -DHW_VNNI
ISA_avx512_bf16 := $(ISA_avx512_vnni) -DHW_BF16_DOT -mavx512bf16
ISA_neon := -DHW_NEON
ISA_neon_dot := $(ISA_neon) -DHW_NEON_DOT -march=armv8.2-a+dotprod

# The others differ from one of these only in their matrix products.
BASES := portable avx2 avx512 neon
SIMD := $(foreach isa,$(ISAS),$(patsubst %,kernels-%,$(filter $(isa),$(BASES))) products-$(isa))
OBJECTS := $(patsubst %.cpp,$(OUT)/%.o,$(wildcard *.cpp ops/*.cpp)) $(SIMD:%=$(OUT)/simd/%.o)

$(OUT)/libkernels.so: $(OBJECTS)
	$(CXX) $(FLAGS) -shared $^ -o $@ $(LDFLAGS)

# A program around the same objects: make MAIN=main.cpp $OUT/main
$(OUT)/main: $(MAIN) $(OBJECTS)
	$(CXX) $(FLAGS) $(MAIN) $(OBJECTS) -o $@ $(LDFLAGS)

$(OUT)/simd/kernels-%.o: simd/kernels.cpp Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -DHW_ISA=$* $(ISA_$*) -c $< -o $@

$(OUT)/simd/products-%.o: simd/products.cpp Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -DHW_ISA=$* $(ISA_$*) -c $< -o $@

$(OUT)/%.o: %.cpp Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -c $< -o $@

-include $(wildcard $(OBJECTS:.o=.d))
%.d: ;
