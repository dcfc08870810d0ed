/* What every C file starts from. Callers ask `vm_has_avx2` before they call anything else. */
#include <immintrin.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2,fma,bmi,bmi2,popcnt")))
#define INLINE AVX2 static inline __attribute__((always_inline))
#define EACH(name, count) _Pragma("GCC unroll 8") for (int name = 0; name < (count); name++)
#define IN_BOTH_HALVES(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)

typedef struct {
    uint8_t *pixels;
    int64_t width, height, stride;
} Picture;

typedef __m256i Vector;

/* Arithmetic is on 16 values of 16 bits. */
INLINE Vector load(const void *from) { return _mm256_loadu_si256(from); }
INLINE void store(void *to, Vector values) { _mm256_storeu_si256(to, values); }
INLINE Vector add(Vector a, Vector b) { return _mm256_add_epi16(a, b); }
INLINE Vector subtract(Vector a, Vector b) { return _mm256_sub_epi16(a, b); }
INLINE Vector all(int value) { return _mm256_set1_epi16((short)value); }
INLINE Vector widened(const uint8_t *from) {
    return _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)from));
}
