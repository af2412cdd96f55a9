/* Rounding to nearest, with subnormals and no traps, whatever the caller has set. */
#ifndef SECAGG_FLOAT_MODES_H
#define SECAGG_FLOAT_MODES_H

#ifdef __x86_64__
/* All of the library's arithmetic is in the vector unit, whose modes mingw-w64's fesetenv misses. */
typedef unsigned float_modes;

/* Returns what to restore. */
static inline float_modes use_default_modes(void) {
    const float_modes defaults = 0x1f80, callers = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(defaults);
    return callers;
}

static inline void restore_modes(float_modes callers) { __builtin_ia32_ldmxcsr(callers); }
#else
#include <fenv.h>

typedef fenv_t float_modes;

static inline float_modes use_default_modes(void) {
    float_modes callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    return callers;
}

static inline void restore_modes(float_modes callers) { fesetenv(&callers); }
#endif

#endif
