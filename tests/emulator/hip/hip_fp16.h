/* tests/emulator/hip/hip_fp16.h: the conversions that the kernels use. Their input is within f16's range. */
#pragma once

#include "kernels/scalar.h"

struct __half {
    uint16_t bits;
};

inline __half __ushort_as_half(unsigned short bits) {
    return {bits};
}

inline unsigned short __half_as_ushort(__half value) {
    return value.bits;
}

inline float __half2float(__half value) {
    return lks_f16_to_f32(value.bits);
}

inline __half __float2half_rn(float value) {
    return {lks_f32_to_f16(value)};
}
