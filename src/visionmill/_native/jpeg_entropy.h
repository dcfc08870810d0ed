/* A JPEG's Huffman codes. One look-up takes several coefficients, which is what makes it fast. */

enum {
    PEEK = 11,    /* bits that a look-up sees */
    ENDS = 128,   /* added to a step that ends with the block's end code */
    TOO_LONG = 64, /* a step that no block has room for */
    CHUNK = 16384,
    MOST_MCU_BYTES = 2048, /* 6 blocks of 64 codes of 31 bits, and a word read ahead */
};

typedef struct {
    uint8_t bits, step, first_step, second_step;
    int16_t first, second;
} Pair;

typedef struct {
    uint8_t bits, step;
} Leap;

typedef struct {
    uint16_t short_codes[1 << PEEK]; /* symbol << 8 | length; 0 for a longer code */
    int32_t limit[17], offset[17];   /* by length: the first code too large; symbol less code */
    uint8_t stored[16 + 256];        /* as the file has it */
    bool is_ready;
} Code;

typedef struct {
    Code dc, ac;
    Pair pairs[1 << PEEK];
    Leap leaps[1 << PEEK];
} Codes;

/* The next `count` bits are at the top of `word`. */
typedef struct {
    uint64_t word;
    const uint8_t *next;
    unsigned count;
} Bits;

/* The scan's bytes up to the next marker, less their stuffing, a chunk at a time. */
typedef struct {
    const uint8_t *file, *file_end;
    uint8_t *end;
    bool is_at_marker;
    uint8_t bytes[CHUNK + 2 * MOST_MCU_BYTES];
} Stream;

/* Two blocks lie side by side, so a row is 16 values long. */
static const uint8_t PLACE[64] = {
    0,  1,  16, 32,  17,  2,  3,   18,  33,  48,  64,  49, 34,  19,  4,   5,
    20, 35, 50, 65,  80,  96, 81,  66,  51,  36,  21,  6,  7,   22,  37,  52,
    67, 82, 97, 112, 113, 98, 83,  68,  53,  38,  23,  39, 54,  69,  84,  99,
    114, 115, 100, 85, 70, 55, 71, 86,  101, 116, 117, 102, 87, 103, 118, 119,
};

/* The value that the top `size` bits stand for. */
INLINE int signed_value(uint64_t word, int size) {
    int negative = (int)~((int64_t)word >> 63);
    return (int)(word >> 1 >> (63 - size)) + (negative & (1 - (1 << size)));
}

INLINE bool ends_block(int symbol) { return !(symbol & 15) && symbol != 0xF0; }

static bool holds(const Code *code, const uint8_t *stored) {
    return code->is_ready && !memcmp(code->stored, stored, 16) &&
           !memcmp(code->stored, stored, 16 + symbol_count(stored));
}

static bool prepare_code(Code *code, const uint8_t *stored, int largest_symbol) {
    memset(code, 0, sizeof *code);
    memcpy(code->stored, stored, 16 + symbol_count(stored));
    for (int length = 1, next = 0, index = 16; length <= 16; length++, next <<= 1) {
        code->offset[length] = index - next;
        code->limit[length] = next + stored[length - 1];
        if (code->limit[length] >= 1 << length) return false;
        for (; next < code->limit[length]; next++, index++) {
            if (stored[index] > largest_symbol) return false;
            if (length > PEEK) continue;
            for (int at = next << (PEEK - length); at < (next + 1) << (PEEK - length); at++)
                code->short_codes[at] = (uint16_t)(stored[index] << 8 | length);
        }
    }
    return code->is_ready = true;
}

/* What these bits hold: two coefficients with their values, and any number to be passed over. */
AVX2 static void prepare_steps(Codes *codes, int peeked) {
    Pair pair = {0, TOO_LONG, 1, 1, 0, 0};
    Leap leap = {0, TOO_LONG};
    uint64_t word = (uint64_t)peeked << (64 - PEEK);
    for (int bits = 0, step = 0, values = 0; bits < PEEK && step < 32;) {
        int entry = codes->ac.short_codes[word << bits >> (64 - PEEK)];
        int length = entry & 255, symbol = entry >> 8, size = symbol & 15;
        if (!length || bits + length > PEEK || bits + length + size > 14) break;
        bits += length + size;
        step += ends_block(symbol) ? ENDS : (symbol >> 4) + 1;
        leap = (Leap){(uint8_t)bits, (uint8_t)step};
        values += step < ENDS;
        if (bits > PEEK || values > 2) continue;
        pair.bits = leap.bits, pair.step = leap.step;
        if (step >= ENDS) break;
        pair.second = (int16_t)signed_value(word << (bits - size), size);
        pair.second_step = leap.step;
        if (values == 1) pair.first = pair.second, pair.first_step = leap.step;
    }
    codes->pairs[peeked] = pair, codes->leaps[peeked] = leap;
}

/* Most files of a dataset have the same codes, so the last ones are kept. */
AVX2 static bool prepare_codes(Codes *codes, const Component *component) {
    if (!holds(&codes->dc, component->dc) && !prepare_code(&codes->dc, component->dc, 11))
        return false;
    if (holds(&codes->ac, component->ac)) return true;
    if (!prepare_code(&codes->ac, component->ac, 255)) return false;
    for (int peeked = 0; peeked < 1 << PEEK; peeked++) prepare_steps(codes, peeked);
    return true;
}

static void unstuff(Stream *stream) {
    while (!stream->is_at_marker && stream->end < stream->bytes + CHUNK) {
        size_t left = (size_t)(stream->file_end - stream->file);
        size_t room = (size_t)(stream->bytes + CHUNK - stream->end);
        size_t count = left < room ? left : room;
        const uint8_t *found = memchr(stream->file, 0xFF, count);
        if (found) count = (size_t)(found - stream->file);
        memcpy(stream->end, stream->file, count);
        stream->end += count, stream->file += count, left -= count;
        if (left < 2 || (found && found[1])) stream->is_at_marker = true;
        else if (found) *stream->end++ = 0xFF, stream->file += 2;
    }
}

INLINE Bits start_stream(Stream *stream) {
    stream->end = stream->bytes, stream->is_at_marker = false;
    unstuff(stream);
    return (Bits){0, stream->bytes, 0};
}

/* Makes it safe to read an MCU, whatever its bits are. False if the data have run out. */
INLINE bool reserve_mcu(Stream *stream, Bits *bits) {
    ptrdiff_t left = stream->end - bits->next;
    if (left >= MOST_MCU_BYTES) return true;
    if (stream->is_at_marker) return left > -8;
    memmove(stream->bytes, bits->next, (size_t)left);
    bits->next = stream->bytes, stream->end = stream->bytes + left;
    unstuff(stream);
    return true;
}

/* Whether the bits ended in the last byte before this marker, which is then passed. */
INLINE bool ends_at(Stream *stream, const Bits *bits, int marker) {
    ptrdiff_t unread = (stream->end - bits->next) * 8 + (ptrdiff_t)bits->count;
    if (!stream->is_at_marker || unread < 0 || unread > 7) return false;
    if (stream->file_end - stream->file < 2) return false;
    stream->file += 2;
    return big_endian_16(stream->file - 2) == marker;
}

/* To 56 bits or more. */
INLINE void refill(Bits *bits) {
    uint64_t more;
    memcpy(&more, bits->next, 8);
    bits->word |= __builtin_bswap64(more) >> bits->count;
    bits->next += (63 - bits->count) >> 3;
    bits->count |= 56;
}

INLINE void drop(Bits *bits, unsigned count) { bits->word <<= count, bits->count -= count; }

/* One symbol and the value after it; -1 for bits that are no code. */
INLINE int read_symbol(Bits *bits, const Code *code, int *value) {
    refill(bits);
    int entry = code->short_codes[bits->word >> (64 - PEEK)];
    int length = entry & 255, symbol = entry >> 8;
    if (__builtin_expect(!entry, 0)) {
        for (length = PEEK + 1; (int)(bits->word >> (64 - length)) >= code->limit[length];)
            if (++length > 16) return -1;
        symbol = code->stored[(int)(bits->word >> (64 - length)) + code->offset[length]];
    }
    *value = signed_value(bits->word << length, symbol & 15);
    drop(bits, (unsigned)(length + (symbol & 15)));
    return symbol;
}

/* Into a `block` of zeros; without one, the codes are only checked. False for damage. */
INLINE bool read_block(Bits *bits, const Codes *codes, int *dc, int16_t *block, bool keeps) {
    int value;
    if (read_symbol(bits, &codes->dc, &value) < 0) return false;
    *dc += value;
    if (*dc != (int16_t)*dc) return false;
    if (keeps) block[0] = (int16_t)*dc;
    for (size_t at = 0;;) {
        size_t peeked, reached;
        refill(bits);
#pragma GCC unroll 4
        for (int turn = 0; turn < 4; turn++) {
            peeked = bits->word >> (64 - PEEK);
            const Pair *pair = &codes->pairs[peeked];
            reached = at + (keeps ? pair->step : codes->leaps[peeked].step);
            if (reached >= 63) goto near_the_end;
            drop(bits, keeps ? pair->bits : codes->leaps[peeked].bits);
            if (keeps) block[PLACE[at + pair->first_step]] = pair->first;
            if (keeps) block[PLACE[at + pair->second_step]] = pair->second;
            at = reached;
        }
        continue;
    near_the_end:
        if (reached - ENDS < 63) {
            const Pair *pair = &codes->pairs[peeked];
            drop(bits, keeps ? pair->bits : codes->leaps[peeked].bits);
            if (keeps) block[PLACE[at + pair->first_step]] = pair->first;
            if (keeps) block[PLACE[at + pair->second_step]] = pair->second;
            return true;
        }
        /* A long code; or a full block, after which the bits are another code's. */
        int symbol = read_symbol(bits, &codes->ac, &value);
        if (symbol < 0) return false;
        if (ends_block(symbol)) return true;
        at += (size_t)(symbol >> 4) + 1;
        if (at > 63) return false;
        if (keeps) block[PLACE[at]] = (int16_t)value;
        if (at == 63) return true;
    }
}
