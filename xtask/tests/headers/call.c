// Usage: call FUNCTION ARITY < arguments > results
//
// Calls a function of the shared headers once for every ARITY words of input, and writes one word
// for each call. Words are 32 bits in the host's byte order; a float travels as its bits.
#include <stdio.h>
#include <stdlib.h>

#include "layout.h"
#include "numbers.h"

typedef union Word {
  uint32_t u;
  int32_t i;
  float f;
} Word;

enum { MAX_ARITY = 8 };

// `member` is the part of a Word that takes the result, and `a` holds the arguments.
#define SERVE(name, member, call)                           \
  if (strcmp(function, name) == 0) {                        \
    Word a[MAX_ARITY];                                      \
    while (fread(a, sizeof(Word), arity, stdin) == arity) { \
      const Word result = {.member = (call)};               \
      fwrite(&result, sizeof result, 1, stdout);            \
    }                                                       \
    return EXIT_SUCCESS;                                    \
  }

int main(int argc, char** argv) {
  if (argc != 3) return EXIT_FAILURE;
  const char* function = argv[1];
  const size_t arity = strtoul(argv[2], NULL, 10);
  if (arity == 0 || arity > MAX_ARITY) return EXIT_FAILURE;

  SERVE("low_bf16", f, low_bf16(a[0].u))
  SERVE("high_bf16", f, high_bf16(a[0].u))
  SERVE("bf16_level", i, bf16_level(a[0].u))
  SERVE("level_value", f, level_value(a[0].i))
  SERVE("reduce_angle", f, reduce_angle(a[0].f))
  SERVE("fp4_pair", u, fp4_pair(a[0].u, a[1].u))
  SERVE("fp4_place", u, fp4_place(a[0].u, a[1].u))
  SERVE("quad_word", u, quad_word(a[0].u))
  SERVE("quad_byte", u, quad_byte(a[0].u))
  SERVE("e8m0_pair", u, e8m0_pair(a[0].u))
  SERVE("widened_scale_pair", u, widened_scale_pair(widen_scale(a[0].u & 0xffff) | widen_scale(a[0].u >> 16) << 16))

  SERVE("ceil_div", u, ceil_div(a[0].u, a[1].u))
  SERVE("swizzled_offset", u, swizzled_offset(a[0].u, a[1].u, a[2].u))
  SERVE("gated_row", u, gated_row(a[0].u, a[1].u))
  SERVE("kv_slot", u, kv_slot(a[0].u, a[1].u, a[2].u, a[3].u, a[4].u))
  SERVE("window_begin", u, window_begin(a[0].u, a[1].u))
  SERVE("split_count", u, split_count(a[0].u, a[1].u, a[2].u, a[3].u))
  SERVE("banded_tile.feature", u, banded_tile(a[0].u, a[1].u, a[2].u).feature)
  SERVE("banded_tile.token", u, banded_tile(a[0].u, a[1].u, a[2].u).token)
  SERVE("banded_place", u, banded_place(a[0].u, a[1].u, a[2].u, a[3].u))
  SERVE("blocks_of_tile.begin", u, blocks_of_tile(a[0].u, a[1].u, a[2].u).begin)
  SERVE("blocks_of_tile.end", u, blocks_of_tile(a[0].u, a[1].u, a[2].u).end)
  SERVE("code_lane", u, code_lane(a[0].u, a[1].u))
  SERVE("code_pair", u, code_pair(a[0].u, a[1].u))
  SERVE("code_word", u, code_word(a[0].u, a[1].u, a[2].u))
  SERVE("record_place", u, record_place(a[0].u))

  fprintf(stderr, "call.c has no entry for %s\n", function);
  return EXIT_FAILURE;
}
