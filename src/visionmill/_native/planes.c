/* A variant's YCbCr 4:2:0 planes in one pass: warp, colour, noise and padding. */
#ifdef __x86_64__
#include "spans.h"

/* The sources hold each value beside the one below it, so one load gets all four neighbours:
   luma has two bytes a pixel, and chroma four, blue first. Their heights count that last row. */
typedef struct {
    Picture luma_source, chroma_source, luma, blue, red;
    Affine backward;
    double gain, sigma, offset;
    double chroma[2][3]; /* new blue and red: by blue, by red, and a shift */
    int64_t fill[3];
    const uint8_t *noise;
    const int64_t *noise_starts; /* where in `noise` each stretch of rows begins */
    int64_t stretch_rows;
    Ring ring;
} Variant;

INLINE Vector four_bytes(const uint8_t *from) {
    int32_t bytes;
    memcpy(&bytes, from, 4);
    return _mm256_set1_epi32(bytes);
}

INLINE Vector gather_eight(const uint8_t *from, const int32_t *offsets) {
#define PAIR(at) _mm256_blend_epi32( \
        four_bytes(from + offsets[at]), four_bytes(from + offsets[at + 1]), 0xAA)
    return _mm256_blend_epi32(_mm256_blend_epi32(PAIR(0), PAIR(2), 0xCC),
                              _mm256_blend_epi32(PAIR(4), PAIR(6), 0xCC), 0xF0);
}

INLINE Vector downwards(Vector fractions) {
    return _mm256_shuffle_epi8(fractions,
        IN_BOTH_HALVES(2, 3, 2, 3, 6, 7, 6, 7, 10, 11, 10, 11, 14, 15, 14, 15));
}

INLINE void store_levels(uint8_t *to, __m256 levels) {
    Vector whole = _mm256_cvtps_epi32(levels);
    __m128i words = _mm_packs_epi32(
        _mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
    _mm_storel_epi64((__m128i *)to, _mm_packus_epi16(words, words));
}

INLINE __m256 low_halves(Vector pairs) {
    return _mm256_cvtepi32_ps(_mm256_madd_epi16(pairs, _mm256_set1_epi32(1)));
}

INLINE void sample_luma(const Variant *job, const Sampler *sampler, const uint8_t *noise,
                        uint8_t *run, int count) {
    const uint8_t *source = job->luma_source.pixels;
    __m256 gain = _mm256_set1_ps((float)(job->gain / 64));
    __m256 sigma = _mm256_set1_ps((float)job->sigma), offset = _mm256_set1_ps((float)job->offset);
    for (int at = 0; at < count; at += 8) {
        look_ahead(sampler, at);
        Vector fractions = load(sampler->fractions + at);
        Vector left = within_pairs(
            gather_eight(source, sampler->offsets + at), downwards(fractions));
        __m256 luma = low_halves(between(left, _mm256_srli_epi32(left, 16), fractions));
        Vector grain = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(noise + at)));
        __m256 shift = _mm256_fmadd_ps(_mm256_cvtepi32_ps(grain), sigma, offset);
        store_levels(run + at, _mm256_fmadd_ps(luma, gain, shift));
    }
}

INLINE void sample_chroma(const Variant *job, const Sampler *sampler, uint8_t runs[2][RUN],
                          int count) {
    const uint8_t *source = job->chroma_source.pixels;
    __m256 mix[2][3];
    for (int plane = 0; plane < 2; plane++)
        for (int by = 0; by < 3; by++)
            mix[plane][by] = _mm256_set1_ps((float)(job->chroma[plane][by] / (by < 2 ? 64 : 1)));
    for (int at = 0; at < count; at += 8) {
        look_ahead(sampler, at);
        __m256 first = _mm256_castsi256_ps(gather_four(source, sampler->offsets + at));
        __m256 second = _mm256_castsi256_ps(gather_four(source, sampler->offsets + at + 2));
        Vector fractions = load(sampler->fractions + at), down = downwards(fractions);
        Vector across = _mm256_blend_epi16(fractions, _mm256_slli_epi32(fractions, 16), 0xAA);
        Vector both = between(
            within_pairs(_mm256_castps_si256(_mm256_shuffle_ps(first, second, 0x88)), down),
            within_pairs(_mm256_castps_si256(_mm256_shuffle_ps(first, second, 0xDD)), down),
            across);
        __m256 blue = low_halves(both), red = _mm256_cvtepi32_ps(_mm256_srai_epi32(both, 16));
        for (int plane = 0; plane < 2; plane++) {
            __m256 rest = _mm256_fmadd_ps(red, mix[plane][1], mix[plane][2]);
            store_levels(runs[plane] + at, _mm256_fmadd_ps(blue, mix[plane][0], rest));
        }
    }
}

INLINE uint8_t *padded_row(const Picture *plane, int y, Span span, int64_t fill) {
    uint8_t *row = plane->pixels + y * plane->stride;
    memset(row, (int)fill, span.left);
    memset(row + span.right, (int)fill, plane->width - span.right);
    return row;
}

AVX2 void vm_warp_planes(const Variant *job) {
    const int width = (int)job->luma.width;
    Outline outline;
    Sampler luma, chroma;
    uint8_t runs[2][RUN] = {0};
    /* Chroma sits in the middle of each 2 x 2 block, so its coordinates are exactly halved. */
    Affine halved = job->backward;
    halved.c /= 2;
    halved.f /= 2;
    trace(&outline, &job->ring);
    prepare(&luma, &job->luma_source, 2, job->backward);
    prepare(&chroma, &job->chroma_source, 4, halved);
    for (int y = 0; y < job->luma.height; y++) {
        Span span = span_of(&outline, y, width);
        uint8_t *row = padded_row(&job->luma, y, span, job->fill[0]);
        const uint8_t *noise = job->noise + job->noise_starts[y / job->stretch_rows]
                               + y % job->stretch_rows * width;
        for (int x = span.left; x < span.right; x += RUN) {
            int count = run_length(x, span.right);
            locate(&luma, x, y, count);
            memcpy(runs[1], noise + x, count); /* it is read in whole eights */
            sample_luma(job, &luma, runs[1], runs[0], count);
            memcpy(row + x, runs[0], count);
        }
        if (y % 2) continue;
        /* Each block goes by its first pixel. */
        span = (Span){(span.left + 1) / 2, (span.right + 1) / 2};
        uint8_t *blue = padded_row(&job->blue, y / 2, span, job->fill[1]);
        uint8_t *red = padded_row(&job->red, y / 2, span, job->fill[2]);
        for (int x = span.left; x < span.right; x += RUN) {
            int count = run_length(x, span.right);
            locate(&chroma, x, y / 2, count);
            sample_chroma(job, &chroma, runs, count);
            memcpy(blue + x, runs[0], count);
            memcpy(red + x, runs[1], count);
        }
    }
}
#endif
