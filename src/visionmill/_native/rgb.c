/* 8-bit RGB: a bilinear warp, true HSV and the padding in one pass; and halving. */
#ifdef __x86_64__
#include "spans.h"

int vm_has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
}

typedef struct {
    double degrees, saturation, value;
} Hsv;

/* A run has room after it, as vectors of 16 bytes hold 12 of pixels. */
typedef uint8_t Run[3 * RUN + 8];

/* Not `_mm256_loadu2_m128i`, which gcc lacks before version 10. */
INLINE Vector load_halves(const uint8_t *low, const uint8_t *high) {
    Vector first = _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)low));
    return _mm256_inserti128_si256(first, _mm_loadu_si128((const __m128i *)high), 1);
}

INLINE void store_eight(uint8_t *to, Vector twelves) {
    _mm_storeu_si128((__m128i *)to, _mm256_castsi256_si128(twelves));
    _mm_storeu_si128((__m128i *)(to + 12), _mm256_extracti128_si256(twelves, 1));
}

/* Pixels 0, 1, 4 and 5 of eight, as four 16-bit bands each. */
INLINE Vector sample_four(const Picture *source, const int32_t *offsets, Vector across,
                           Vector down) {
    /* Six of the eight bytes are used. The lower row's spare two come first, so that both rows'
       lie inside the source. */
    Vector upper = _mm256_shuffle_epi8(gather_four(source->pixels, offsets),
        IN_BOTH_HALVES(0, 3, 1, 4, 2, 5, -1, -1, 8, 11, 9, 12, 10, 13, -1, -1));
    Vector lower = _mm256_shuffle_epi8(gather_four(source->pixels + source->stride - 2, offsets),
        IN_BOTH_HALVES(2, 5, 3, 6, 4, 7, -1, -1, 10, 13, 11, 14, 12, 15, -1, -1));
    Vector fine = between(within_pairs(upper, across), within_pairs(lower, across), down);
    return _mm256_mulhrs_epi16(fine, all(1 << 9));
}

INLINE Vector spread(Vector fractions, char byte) {
    Vector which = IN_BOTH_HALVES(0, 1, 0, 1, 0, 1, 0, 1, 4, 5, 4, 5, 4, 5, 4, 5);
    return _mm256_shuffle_epi8(fractions, _mm256_add_epi8(which, _mm256_set1_epi8(byte)));
}

INLINE void sample(const Sampler *sampler, uint8_t *run, int count) {
    const Picture source = *sampler->source;
    for (int at = 0; at < count; at += 8) {
        const int32_t *offsets = sampler->offsets + at;
        look_ahead(sampler, at);
        Vector fractions = load(sampler->fractions + at);
        Vector rgba = _mm256_packus_epi16(
            sample_four(&source, offsets, spread(fractions, 0), spread(fractions, 2)),
            sample_four(&source, offsets + 2, spread(fractions, 8), spread(fractions, 10)));
        store_eight(run + 3 * at, _mm256_shuffle_epi8(rgba,
            IN_BOTH_HALVES(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1)));
    }
}

INLINE __m256 band_of(Vector twelves, char band) {
    const char no = -128;
    Vector which = IN_BOTH_HALVES(0, no, no, no, 3, no, no, no, 6, no, no, no, 9, no, no, no);
    which = _mm256_add_epi8(which, _mm256_set1_epi8(band));
    return _mm256_cvtepi32_ps(_mm256_shuffle_epi8(twelves, which));
}

INLINE __m256 clamp(__m256 value, __m256 least, __m256 most) {
    return _mm256_min_ps(_mm256_max_ps(value, least), most);
}

/* hexcone.py has the method. `sign` is that of the turn. */
INLINE void scale_hsv_signed(const uint8_t *from, uint8_t *to, int count, Hsv hsv, int sign) {
    __m256 unturned = _mm256_set1_ps((float)(1 - sign * hsv.degrees / 60));
    __m256 saturation = _mm256_set1_ps((float)hsv.saturation);
    __m256 value = _mm256_set1_ps((float)hsv.value);
    for (int at = 0; at < count; at += 8) {
        Vector twelves = load_halves(from + 3 * at, from + 3 * at + 12);
        __m256 r = band_of(twelves, 0), g = band_of(twelves, 1), b = band_of(twelves, 2);
        __m256 top = _mm256_max_ps(_mm256_max_ps(r, g), b);
        __m256 bottom = _mm256_min_ps(_mm256_min_ps(r, g), b);
        __m256 chroma = top - bottom, rest = chroma * unturned, less_rest = -rest;
        __m256 new_top = _mm256_min_ps(top * value, _mm256_set1_ps(255));
        __m256 limit = _mm256_max_ps(_mm256_max_ps(top, _mm256_set1_ps(1)), chroma * saturation);
        __m256 gain = new_top * saturation / limit;
#define TURNED(band, before, after) __extension__({ \
            __m256 lead = sign > 0 ? before - after : after - before; \
            __m256 moved = clamp(band + lead - clamp(lead, less_rest, rest), bottom, top); \
            _mm256_cvtps_epi32(_mm256_fmadd_ps(moved - top, gain, new_top)); })
        Vector red = TURNED(r, b, g), green = TURNED(g, r, b), blue = TURNED(b, g, r);
        Vector bands = _mm256_packus_epi16(
            _mm256_packs_epi32(red, green), _mm256_packs_epi32(blue, blue));
        store_eight(to + 3 * at, _mm256_shuffle_epi8(bands,
            IN_BOTH_HALVES(0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11, -1, -1, -1, -1)));
    }
}

AVX2 static void scale_hsv(const uint8_t *from, uint8_t *to, int count, Hsv hsv) {
    if (hsv.degrees > 0) scale_hsv_signed(from, to, count, hsv, 1);
    else scale_hsv_signed(from, to, count, hsv, -1);
}

INLINE void fill_span(uint8_t *row, int left, int right, const uint8_t *solid) {
    for (int x = left; x < right; x += RUN) memcpy(row + 3 * x, solid, 3 * run_length(x, right));
}

typedef struct {
    Picture source, out;
    Affine backward;
    Hsv hsv;
    int64_t fill; /* red in the lowest byte; negative leaves what is outside the ring as it is */
    Ring ring;
} Warp;

AVX2 void vm_warp_rgb(const Warp *warp) {
    const Picture out = warp->out;
    const int recolours = warp->hsv.degrees || warp->hsv.saturation != 1 || warp->hsv.value != 1;
    Outline outline;
    Sampler sampler;
    Run plain, coloured, solid;
    trace(&outline, &warp->ring);
    prepare(&sampler, &warp->source, 3, warp->backward);
    for (int x = 0; x < RUN; x++) memcpy(solid + 3 * x, &warp->fill, 3);
    for (int y = 0; y < out.height; y++) {
        uint8_t *row = out.pixels + y * out.stride;
        Span span = span_of(&outline, y, (int)out.width);
        if (warp->fill >= 0) fill_span(row, 0, span.left, solid);
        for (int x = span.left; x < span.right; x += RUN) {
            int count = run_length(x, span.right);
            locate(&sampler, x, y, count);
            sample(&sampler, plain, count);
            if (recolours) scale_hsv(plain, coloured, count, warp->hsv);
            memcpy(row + 3 * x, recolours ? coloured : plain, 3 * count);
        }
        if (warp->fill >= 0) fill_span(row, span.right, (int)out.width, solid);
    }
}

typedef struct {
    Picture source, out;
    Hsv hsv;
} Recolouring;

AVX2 void vm_scale_hsv(const Recolouring *job) {
    Run plain = {0}, coloured;
    for (int64_t y = 0; y < job->out.height; y++) {
        for (int64_t x = 0; x < job->out.width; x += RUN) {
            int count = run_length(x, job->out.width);
            memcpy(plain, job->source.pixels + y * job->source.stride + 3 * x, 3 * count);
            scale_hsv(plain, coloured, count, job->hsv);
            memcpy(job->out.pixels + y * job->out.stride + 3 * x, coloured, 3 * count);
        }
    }
}

/* The sums of eight pixels' pairs, two in each half. */
INLINE Vector pair_sums(const uint8_t *from) {
    Vector pairs = _mm256_shuffle_epi8(load_halves(from, from + 24),
        IN_BOTH_HALVES(0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11, -1, -1, -1, -1));
    return _mm256_maddubs_epi16(pairs, _mm256_set1_epi8(1));
}

INLINE Vector means(const uint8_t *upper, const uint8_t *lower) {
    Vector sums = add(pair_sums(upper), pair_sums(lower));
    return _mm256_mulhrs_epi16(sums, all(1 << 13));
}

INLINE void halve_across(const uint8_t *upper, const uint8_t *lower, int64_t width, uint8_t *to) {
    int64_t x = 0;
    for (; x + 20 <= width; x += 16, to += 24) {
        const uint8_t *above = upper + 3 * x, *below = lower + 3 * x;
        Vector sixes = _mm256_packus_epi16(means(above, below), means(above + 12, below + 12));
        store_eight(to, _mm256_shuffle_epi8(sixes,
            IN_BOTH_HALVES(0, 1, 2, 3, 4, 5, 8, 9, 10, 11, 12, 13, -1, -1, -1, -1)));
    }
    for (; x < width; x += 2) {
        int next = x + 1 < width ? 3 : 0;
        for (int64_t at = 3 * x; at < 3 * x + 3; at++)
            *to++ = (upper[at] + upper[at + next] + lower[at] + lower[at + next] + 2) >> 2;
    }
}

INLINE void halve_down(const uint8_t *upper, const uint8_t *lower, int64_t width, uint8_t *to) {
    int64_t at = 0;
    for (; at + 32 <= 3 * width; at += 32)
        store(to + at, _mm256_avg_epu8(load(upper + at), load(lower + at)));
    for (; at < 3 * width; at++) to[at] = (upper[at] + lower[at] + 1) >> 1;
}

typedef struct {
    Picture source, out;
} Halving;

/* Along each axis on which the output is shorter. */
AVX2 void vm_halve_rgb(const Halving *job) {
    const Picture source = job->source, out = job->out;
    const int rows = out.height < source.height ? 2 : 1;
    for (int64_t y = 0; y < out.height; y++) {
        const uint8_t *upper = source.pixels + rows * y * source.stride;
        const uint8_t *lower = upper + (rows == 2 && 2 * y + 1 < source.height ? source.stride : 0);
        uint8_t *to = out.pixels + y * out.stride;
        if (out.width < source.width) halve_across(upper, lower, source.width, to);
        else halve_down(upper, lower, source.width, to);
    }
}
#endif
