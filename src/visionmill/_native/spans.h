/* What the warps share: which pixels of a row show the source, and where each one samples. */
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2,fma")))
#define INLINE AVX2 __attribute__((always_inline)) static inline
#define LOAD(from) _mm256_loadu_si256((const __m256i *)(from))
#define STORE(to, value) _mm256_storeu_si256((__m256i *)(to), value)
#define IN_BOTH_HALVES(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)

/* Rows are done in runs that stay in the first cache. A run is worked on in whole eights. */
enum { RUN = 256, MOST_CORNERS = 32, ROWS_AHEAD = 8 };

typedef struct {
    uint8_t *pixels;
    int64_t width, height, stride;
} Picture;

/* From the output to the source, both with pixel centres on halves. */
typedef struct {
    double a, b, c, d, e, f;
} Affine;

typedef struct {
    int64_t count;
    struct { double x, y; } corners[MOST_CORNERS]; /* only `count` of them are there */
} Ring;

typedef struct {
    int count;
    struct { double x, y, slope, top, bottom; } edges[MOST_CORNERS];
} Outline;

typedef struct {
    int left, right;
} Span;

INLINE void trace(Outline *outline, const Ring *ring) {
    const double centre = 0.5 + 1e-6; /* as in rings.py */
    outline->count = 0;
    for (int at = 0; at < ring->count && at < MOST_CORNERS; at++) {
        int before = at ? at - 1 : (int)ring->count - 1;
        double x0 = ring->corners[before].x - centre, y0 = ring->corners[before].y - centre;
        double x1 = ring->corners[at].x - centre, y1 = ring->corners[at].y - centre;
        if (y0 == y1) continue;
        int edge = outline->count++;
        outline->edges[edge].x = x0;
        outline->edges[edge].y = y0;
        outline->edges[edge].slope = (x1 - x0) / (y1 - y0);
        outline->edges[edge].top = y0 < y1 ? y0 : y1;
        outline->edges[edge].bottom = y0 < y1 ? y1 : y0;
    }
}

INLINE int column_from(double x, int width) {
    if (!(x > 0)) return 0;
    return x >= width ? width : (int)x + ((int)x < x);
}

/* The pixels of a row whose centres lie inside a convex outline. */
INLINE Span span_of(const Outline *outline, int row, int width) {
    double left = width, right = 0;
    for (int at = 0; at < outline->count; at++) {
        if (row < outline->edges[at].top || row >= outline->edges[at].bottom) continue;
        double x = outline->edges[at].x + outline->edges[at].slope * (row - outline->edges[at].y);
        left = x < left ? x : left;
        right = x > right ? x : right;
    }
    Span span = {column_from(left, width), column_from(right, width)};
    return span.left < span.right ? span : (Span){0, 0};
}

INLINE int run_length(int64_t from, int64_t end) { return end - from < RUN ? end - from : RUN; }

/* Places are in 65,536ths of a pixel. Sums wrap, so only the final place must be in range. */
INLINE uint32_t fixed(double place) { return (uint32_t)_mm_cvtsd_si64(_mm_set_sd(place * 65536)); }

typedef struct {
    Affine backward;
    const Picture *source;
    int pixel_bytes;
    int64_t ahead; /* bytes from a pixel's place to that of one some rows below it */
    uint32_t step_x[RUN], step_y[RUN];
    /* Of the last run located: the byte of each pixel's upper left neighbour, and how far right
       (low half) and down (high half) of it the pixel lies, in 32,768ths. */
    int32_t offsets[RUN];
    uint32_t fractions[RUN];
} Sampler;

INLINE void prepare(Sampler *sampler, const Picture *source, int pixel_bytes, Affine backward) {
    sampler->backward = backward;
    sampler->source = source;
    sampler->pixel_bytes = pixel_bytes;
    sampler->ahead = ((int32_t)fixed(ROWS_AHEAD * backward.b) >> 16) * pixel_bytes
                     + ((int32_t)fixed(ROWS_AHEAD * backward.e) >> 16) * source->stride;
    for (int at = 0; at < RUN; at++) {
        sampler->step_x[at] = fixed(at * backward.a);
        sampler->step_y[at] = fixed(at * backward.d);
    }
}

INLINE __m256i clamped(__m256i start, const uint32_t *steps, __m256i most) {
    __m256i place = _mm256_add_epi32(start, LOAD(steps));
    return _mm256_min_epi32(_mm256_max_epi32(place, _mm256_setzero_si256()), most);
}

/* Places are held inside the source, whatever the matrix: that repeats its edges, and is what
   keeps every read in bounds. */
INLINE void locate(Sampler *sampler, int column, int row, int count) {
    Affine m = sampler->backward;
    double u = column + 0.5, v = row + 0.5;
    __m256i x0 = _mm256_set1_epi32((int)fixed(m.a * u + m.b * v + m.c - 0.5));
    __m256i y0 = _mm256_set1_epi32((int)fixed(m.d * u + m.e * v + m.f - 0.5));
    __m256i most_x = _mm256_set1_epi32((int)((sampler->source->width - 1) << 16) - 1);
    __m256i most_y = _mm256_set1_epi32((int)((sampler->source->height - 1) << 16) - 1);
    __m256i stride = _mm256_set1_epi32((int)sampler->source->stride);
    __m256i by_column = _mm256_set1_epi32(sampler->pixel_bytes << 16);
    for (int at = 0; at < count; at += 8) {
        __m256i x = clamped(x0, sampler->step_x + at, most_x);
        __m256i y = clamped(y0, sampler->step_y + at, most_y);
        __m256i down = _mm256_mullo_epi32(_mm256_srli_epi32(y, 16), stride);
        STORE(sampler->offsets + at, _mm256_add_epi32(down, _mm256_madd_epi16(x, by_column)));
        __m256i both = _mm256_blend_epi16(x, _mm256_slli_epi32(y, 16), 0xAA);
        STORE(sampler->fractions + at, _mm256_srli_epi16(both, 1));
    }
}

/* The CPU cannot foresee a slanted walk through the source. A prefetch never faults. */
INLINE void look_ahead(const Sampler *sampler, int at) {
    uintptr_t below = (uintptr_t)sampler->source->pixels + sampler->offsets[at] + sampler->ahead;
    _mm_prefetch((const char *)below, _MM_HINT_T0);
}

INLINE __m256i eight_bytes(const uint8_t *from) {
    int64_t bytes;
    memcpy(&bytes, from, 8);
    return _mm256_set1_epi64x(bytes);
}

/* Eight bytes at each of offsets 0, 1, 4 and 5. Plain loads beat the gather instruction. */
INLINE __m256i gather_four(const uint8_t *from, const int32_t *offsets) {
    __m256i low = _mm256_blend_epi32(
        eight_bytes(from + offsets[0]), eight_bytes(from + offsets[1]), 0x0C);
    __m256i high = _mm256_blend_epi32(
        eight_bytes(from + offsets[4]), eight_bytes(from + offsets[5]), 0xC0);
    return _mm256_blend_epi32(low, high, 0xF0);
}

/* Between two 16-bit values. */
INLINE __m256i between(__m256i first, __m256i second, __m256i fraction) {
    return _mm256_add_epi16(first, _mm256_mulhrs_epi16(_mm256_sub_epi16(second, first), fraction));
}

/* Between the two bytes of each pair, in 64ths of a level. */
INLINE __m256i within_pairs(__m256i pairs, __m256i fraction) {
    __m256i first = _mm256_maddubs_epi16(pairs, _mm256_set1_epi16(64));
    __m256i rise = _mm256_maddubs_epi16(pairs, _mm256_set1_epi16(64 << 8 | (uint8_t)-64));
    return _mm256_add_epi16(first, _mm256_mulhrs_epi16(rise, fraction));
}
