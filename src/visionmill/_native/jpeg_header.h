/* The segments before a JPEG's scan. Anything but a plain baseline picture is declined. */

typedef struct {
    const uint8_t *quantisers;  /* 64, in zigzag order */
    const uint8_t *dc, *ac;     /* 16 counts of codes, then their symbols */
} Component;

typedef struct {
    int width, height, components;
    int wide, high; /* luma blocks in an MCU; chroma has one */
    int restart_interval;
    Component component[3];
    const uint8_t *scan;
} Header;

typedef struct {
    const uint8_t *frame, *quantisers[4], *codes[2][4];
} Segments;

static int big_endian_16(const uint8_t *at) { return at[0] << 8 | at[1]; }

static int symbol_count(const uint8_t *counts) {
    int total = 0;
    for (int length = 0; length < 16; length++) total += counts[length];
    return total;
}

static bool read_quantisers(Segments *seen, const uint8_t *at, int length) {
    for (; length >= 65 && at[0] < 4; at += 65, length -= 65) seen->quantisers[at[0]] = at + 1;
    return length == 0;
}

static bool read_codes(Segments *seen, const uint8_t *at, int length) {
    while (length >= 17 && !(at[0] & ~0x13)) {
        int size = 17 + symbol_count(at + 1);
        if (size > length || size > 17 + 256) return false;
        seen->codes[at[0] >> 4][at[0] & 3] = at + 1;
        at += size, length -= size;
    }
    return length == 0;
}

static bool read_frame(Header *header, const uint8_t *at, int length) {
    if (length < 9 || at[0] != 8 || length != 6 + 3 * at[5]) return false;
    header->height = big_endian_16(at + 1), header->width = big_endian_16(at + 3);
    header->components = at[5];
    /* libjpeg has another way to upsample the narrowest pictures, and refuses the widest. */
    if (header->width < 8 || header->width > 65500 || header->height > 65500) return false;
    int sampling = at[7];
    if (sampling != 0x11 && sampling != 0x21 && sampling != 0x22) return false;
    if (header->components == 1) {
        header->wide = header->high = 1;
        return true;
    }
    header->wide = sampling >> 4, header->high = sampling & 15;
    /* Components with other names may be red, green and blue. */
    return header->components == 3 && at[6] <= 1 && at[9] == at[6] + 1 && at[12] == at[6] + 2 &&
           at[10] == 0x11 && at[13] == 0x11;
}

static bool read_scan(Header *header, const Segments *seen, const uint8_t *at, int length) {
    int count = header->components;
    if (!seen->frame || length != 4 + 2 * count || at[0] != count) return false;
    for (int index = 0; index < count; index++) {
        const uint8_t *in_frame = seen->frame + 6 + 3 * index, *in_scan = at + 1 + 2 * index;
        if (in_scan[0] != in_frame[0] || in_frame[2] > 3 || in_scan[1] & ~0x33) return false;
        Component *component = &header->component[index];
        component->quantisers = seen->quantisers[in_frame[2]];
        component->dc = seen->codes[0][in_scan[1] >> 4];
        component->ac = seen->codes[1][in_scan[1] & 3];
        if (!component->quantisers || !component->dc || !component->ac) return false;
    }
    header->scan = at + length;
    return at[length - 3] == 0 && at[length - 2] == 63 && at[length - 1] == 0;
}

static bool read_header(Header *header, const uint8_t *at, const uint8_t *end) {
    Segments seen = {0};
    if (end - at < 2 || big_endian_16(at) != 0xFFD8) return false;
    for (at += 2; end - at >= 4 && at[0] == 0xFF;) {
        int marker = at[1], length = big_endian_16(at + 2) - 2;
        at += 4;
        if (length < 0 || length > end - at) return false;
        switch (marker) {
        case 0xDA:
            return read_scan(header, &seen, at, length);
        case 0xC0:
        case 0xC1:
            if (seen.frame || !read_frame(header, at, length)) return false;
            seen.frame = at;
            break;
        case 0xC4:
            if (!read_codes(&seen, at, length)) return false;
            break;
        case 0xDB:
            if (!read_quantisers(&seen, at, length)) return false;
            break;
        case 0xDD:
            if (length != 2) return false;
            header->restart_interval = big_endian_16(at);
            break;
        case 0xEE: /* Adobe's segment may say that the colours are not YCbCr. */
            if (length >= 12 && !memcmp(at, "Adobe", 5) && at[11] != 1) return false;
            break;
        default:
            if (marker != 0xFE && (marker & 0xF0) != 0xE0) return false;
        }
        at += length;
    }
    return false;
}
