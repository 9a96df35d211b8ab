# The one recipe for the kernels: setup.py builds the library with it, and the tests build
# their sanitized and cross-compiled runners with it.
OUT ?= ../build/kernels
OPT ?= -O2
FLAGS := -std=c++17 $(OPT) -fPIC -pthread -fvisibility=hidden -ffp-contract=fast -fno-math-errno \
	-Wall -Wextra -I. -MMD $(CXXFLAGS)

# Each row of isas.def for this architecture, as name:base. They stay in that order, because the
# linker keeps the first copy of a shared inline function, and no instruction set may end up calling
# code that was compiled for a more demanding one.
ARCH := $(firstword $(subst -, ,$(shell $(CXX) -dumpmachine)))
ROWS := $(shell sed -nE 's/^ISA.(\w+), (any|tests|$(ARCH)), (\w+),.*/\1:\3/p' isas.def)
ISAS := $(shell sed -nE 's/^ISA.(\w+), (any|$(ARCH)),.*/\1/p' isas.def)
base = $(patsubst $(1):%,%,$(filter $(1):%,$(ROWS)))
own_flags = $(shell sed -nE 's/^ISA.$(1),.*"(.*)".$$/\1/p' isas.def)
flags = $(foreach isa,$(sort $(1) $(call base,$(1))),$(call own_flags,$(isa))) $(ISA_FLAGS)

SIMD := $(foreach isa,$(ISAS),$(patsubst %,kernels-%,$(filter $(isa),$(call base,$(isa)))) products-$(isa))
OBJECTS := $(patsubst %.cpp,$(OUT)/%.o,$(wildcard *.cpp ops/*.cpp)) $(SIMD:%=$(OUT)/simd/%.o)

$(OUT)/libkernels.so: $(OBJECTS)
	$(CXX) $(FLAGS) -shared $^ -o $@ $(LDFLAGS)

# A program around the same objects: make MAIN=main.cpp $OUT/main
$(OUT)/main: $(MAIN) $(OBJECTS)
	$(CXX) $(FLAGS) $(MAIN) $(OBJECTS) -o $@ $(LDFLAGS)

$(OUT)/simd/kernels-%.o: simd/kernels.cpp Makefile isas.def
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -DHW_ISA=$* $(call flags,$*) -c $< -o $@

$(OUT)/simd/products-%.o: simd/products.cpp Makefile isas.def
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -DHW_ISA=$* $(call flags,$*) -c $< -o $@

$(OUT)/%.o: %.cpp Makefile isas.def
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -c $< -o $@

-include $(wildcard $(OBJECTS:.o=.d))
%.d: ;
# A header that has since moved must not stop a build.
%.h: ;
