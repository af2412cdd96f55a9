/* What the NEON loops share. They use ARMv8.0 only, which every 64-bit Arm CPU has. */
#ifndef SECAGG_NEON_H
#define SECAGG_NEON_H

#include <arm_neon.h>

#include "common.h"

enum { VECTOR_BYTES = 16 };

/* A loop over the vectors of one step. Unless it is unrolled, their array may stay in memory. */
#define UNROLLED _Pragma("GCC unroll 4")

/* Memory is read and written as bytes, since a pointer to anything wider must be aligned. */
static inline uint32x4_t load_32s(const uint8_t *from) {
    return vreinterpretq_u32_u8(vld1q_u8(from));
}

static inline uint64x2_t load_64s(const uint8_t *from) {
    return vreinterpretq_u64_u8(vld1q_u8(from));
}

static inline void store_32s(uint8_t *to, uint32x4_t lanes) {
    vst1q_u8(to, vreinterpretq_u8_u32(lanes));
}

static inline void store_64s(uint8_t *to, uint64x2_t lanes) {
    vst1q_u8(to, vreinterpretq_u8_u64(lanes));
}

/* Reads four signed words of 1, 2 or 4 bytes, and no byte more. */
SPECIALISED int32x4_t load_signed(const uint8_t *from, size_t width) {
    if (width == 1) return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load32(from)))));
    if (width == 2) return vmovl_s16(vreinterpret_s16_u8(vld1_u8(from)));
    return vreinterpretq_s32_u32(load_32s(from));
}

/* The low 32 bits of four numbers. */
static inline uint32x4_t low_halves(uint64x2_t first, uint64x2_t second) {
    return vuzp1q_u32(vreinterpretq_u32_u64(first), vreinterpretq_u32_u64(second));
}

static inline uint32x4_t high_halves(uint64x2_t first, uint64x2_t second) {
    return vuzp2q_u32(vreinterpretq_u32_u64(first), vreinterpretq_u32_u64(second));
}

/* The first two of four floats if `half` is 0, or else the last two. */
SPECIALISED float64x2_t half_as_doubles(float32x4_t floats, size_t half) {
    return half ? vcvt_high_f64_f32(floats) : vcvt_f64_f32(vget_low_f32(floats));
}

#endif
