// What the C and the C++ tests share.
#include <ringshard.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(truth) \
    ((truth) ? (void)0 : (fprintf(stderr, "line %d: %s\n%s\n", __LINE__, #truth, rs_last_error()->message), exit(1)))
#define OK(call) EXPECT((call) == RS_OK)
#define FAILS(call, status, words) EXPECT((call) == (status) && strstr(rs_last_error()->message, words))
#define PATIENCE 60000000000

RS_MESSAGE(Tick, 1, (uint64_t, id) (double, price));
RS_MESSAGE(Swapped, 1, (double, price) (uint64_t, id));
RS_MESSAGE(Book, 2, (Tick, best) (Tick, levels, 2) (char, symbol, 6) (int16_t, depth) (float, weights, 2));
RS_MESSAGE_ALIGNED(Wide, 3, 64, (uint64_t, values, 8));
