/* Arithmetic on long double, which Rust does not have. */
#include <stddef.h>

_Static_assert(sizeof(long double) == 16, "reduce.rs carries a long double in 16 bytes");

#define COMBINE(name, result)                                                                  \
    void farspan_long_double_##name(long double *into, const long double *from, size_t count) { \
        for (size_t i = 0; i < count; i++) {                                                   \
            long double a = into[i], b = from[i];                                              \
            into[i] = result;                                                                  \
        }                                                                                      \
    }

COMBINE(sum, a + b)
COMBINE(prod, a * b)
COMBINE(max, b > a ? b : a)
COMBINE(min, b < a ? b : a)
