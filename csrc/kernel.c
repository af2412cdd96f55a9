#include "kernel.h"

const kernel *secagg_select_kernel(const secagg_options *options) {
    if (options && options->portable) return &secagg_portable_kernel;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") &&
        __builtin_cpu_supports("fma")) {
        return &secagg_avx2_kernel;
    }
#endif
#ifdef __aarch64__
    return &secagg_neon_kernel;
#else
    return &secagg_portable_kernel;
#endif
}

const char *secagg_kernel_name(const secagg_options *options) {
    return secagg_select_kernel(options)->name;
}
