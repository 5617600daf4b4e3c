/* The part of sort.h that depends on the keys' type. It is included once for each.
 *
 * Arrays of keys are padded with the highest key, to whole words of GK_WORD. */

#define load_key GK_KEYED(load)
#define store_key GK_KEYED(store)
#define splat_key GK_KEYED(splat)
#define lt_key GK_KEYED(lt)
#define le_key GK_KEYED(le)
#define min_key GK_KEYED(min)
#define where_key GK_KEYED(where)

/* Each lane has a sorted list of its `count` smallest keys so far. This adds the next key. */
GK_INLINE void GK_KEYED(gk_insert)(vkey *best, vi32 *places, int count, vkey key, int32_t place) {
    if (place < count) {
        GK_UNROLLED for (int k = 0; k < count; k++)
            if (k >= place) best[k] = splat_key(GK_HIGHEST_KEY), places[k] = splat_i32(place);
    }
    vbool is_less = lt_key(key, best[count - 1]);
    GK_UNROLLED for (int k = count - 1; k > 0; k--) {
        vbool moves = lt_key(key, best[k - 1]);
        best[k] = where_key(moves, best[k - 1], where_key(is_less, key, best[k]));
        places[k] = where_i32(is_less, splat_i32(place), places[k]);
        places[k] = where_i32(moves, places[k - 1], places[k]);
        is_less = moves;
    }
    best[0] = where_key(is_less, key, best[0]);
    places[0] = where_i32(is_less, splat_i32(place), places[0]);
}

GK_INLINE void GK_KEYED(gk_pad)(gk_key *keys, int64_t count) {
    for (int k = 0; k < GK_WORD; k += GK_LANES)
        store_key(keys + count + k, splat_key(GK_HIGHEST_KEY));
}

/* A bit for each of a vector of keys. */
GK_INLINE unsigned GK_KEYED(gk_within)(const gk_key *keys, gk_key bound) {
    return gk_lane_bits(le_key(load_key(keys), splat_key(bound)));
}

GK_INLINE void GK_KEYED(gk_range)(const gk_key *keys, int64_t count, gk_key *low, gk_key *high) {
    vkey least = splat_key(keys[0]), most = least;
    for (int64_t k = 0; k < count; k += GK_LANES) {
        vkey next = load_key(keys + k);
        least = min_key(least, next);
        most = where_key(first_lanes(count - k) & lt_key(most, next), next, most);
    }
    *low = GK_KEYED(across_min)(least)[0], *high = GK_KEYED(across_max)(most)[0];
}

/* Bisects for a bound that `wanted` of the keys are within, and few more. */
GK_INLINE gk_key GK_KEYED(gk_bisect)(const gk_key *keys, int64_t count, int64_t wanted) {
    gk_key low, high;
    GK_KEYED(gk_range)(keys, count, &low, &high);
    while (low < high) {
        gk_key bound = low + ((uint64_t)high - (uint64_t)low) / 2;
        int64_t within = 0;
        for (int64_t k = 0; k < count; k += GK_LANES)
            within += __builtin_popcount(GK_KEYED(gk_within)(keys + k, bound));
        if (within >= wanted && within <= wanted + wanted / 8 + 2) return bound;
        low = within < wanted ? bound + 1 : low;
        high = within < wanted ? high : bound;
    }
    return high;
}

/* The same, sooner. The keys are dealt into groups, and the bound is found among the groups'
 * minima: if `wanted` of those are within it, so are at least as many keys. */
GK_INLINE gk_key GK_KEYED(gk_bound)(const gk_key *keys, int64_t count, int64_t wanted,
                                    gk_key *minima) {
    enum { DEALS = 16 };
    int64_t groups = (3 * wanted + GK_LANES - 1) & -GK_LANES;
    if (2 * groups <= count) {
        for (int64_t k = 0; k < groups; k += GK_LANES) store_key(minima + k, load_key(keys + k));
        for (int64_t first = groups; first < count; first += DEALS * groups) {
            int64_t end = gk_min(first + DEALS * groups, count);
            for (int64_t k = 0; k < groups; k += GK_LANES) {
                vkey least = load_key(minima + k);
                for (int64_t at = first + k; at < end; at += groups)
                    least = min_key(least, load_key(keys + at));
                store_key(minima + k, least);
            }
        }
        keys = minima, count = groups;
    }
    return GK_KEYED(gk_bisect)(keys, count, wanted);
}

/* Lists the keys within a bound. Those equal to it are left out once there are `wanted`. */
GK_INLINE int64_t GK_KEYED(gk_filter)(const gk_key *keys, int64_t count, int64_t wanted,
                                      gk_key bound, int64_t *found) {
    int64_t listed = 0;
    for (int64_t first = 0; first < count; first += GK_WORD) {
        uint64_t bits = 0;
        GK_UNROLLED for (int k = 0; k < GK_WORD; k += GK_LANES)
            bits |= (uint64_t)GK_KEYED(gk_within)(keys + first + k, bound) << k;
        if (!bits) continue;
        bits &= gk_first_bits(count - first);
        listed += gk_list_bits(found + listed, INT64_MAX, bits, first);
        if (listed >= wanted) {
            if (bound == ~GK_HIGHEST_KEY) break;
            bound--, wanted = INT64_MAX;
        }
    }
    return listed;
}

/* A rank sort, for a few keys: each counts those that come before it, without a branch. */
GK_INLINE void GK_KEYED(gk_rank_sort)(const gk_key *keys, int count, uint64_t *order) {
    for (int first = 0; first < count; first += GK_LANES) {
        vkey own = load_key(keys + first);
        vi32 ranks = {0};
        int end = gk_min(first + GK_LANES, count), k = 0;
        for (; k < first; k++) ranks -= le_key(splat_key(keys[k]), own);
        for (vi32 later = iota_i32(); k < end; k++, later -= 1) {
            vkey other = splat_key(keys[k]);
            ranks -= lt_key(other, own) | (le_key(other, own) & (later > 0));
        }
        for (; k < count; k++) ranks -= lt_key(splat_key(keys[k]), own);
        for (k = first; k < end; k++) order[ranks[k - first]] = k;
    }
}

/* Sorts words that hold a position, and above it as many of its key's bits as fit, lowest first.
 * Only the bits in which the keys differ take part. The order is left in arrays[0]. */
GK_INLINE void GK_KEYED(gk_sort_by_digits)(const gk_key *keys, int64_t count, uint64_t *arrays[2],
                                           int64_t *starts) {
    gk_key low, high;
    GK_KEYED(gk_range)(keys, count, &low, &high);
    int bits = gk_bit_width((uint64_t)high - (uint64_t)low), below = gk_bit_width(count);
    for (int64_t k = 0; k < count; k++) arrays[0][k] = k;
    for (int done = 0; done < bits; done += 64 - below) {
        uint64_t *words = arrays[0];
        for (int64_t k = 0; k < count; k++)
            words[k] |= ((uint64_t)keys[words[k]] - (uint64_t)low) >> done << below;
        gk_radix_sort(arrays, starts, count, below, gk_min(bits - done, 64 - below));
        words = arrays[0];
        for (int64_t k = 0; k < count; k++) words[k] &= gk_first_bits(below);
    }
}

/* The `wanted` smallest of the keys in `scratch`, in order. The keys stay as they are. Copies are
 * filtered until few others are left, and only then sorted. */
static __attribute__((unused)) gk_order GK_KEYED(gk_sort)(char *scratch, int64_t count,
                                                         int64_t wanted) {
    enum { MOST_RANKED = 64 * GK_LANES / sizeof(gk_key) };
    int64_t room = gk_sort_room(count);
    gk_key *keys = gk_sort_keys(scratch), *kept = keys + room;
    int64_t *places = (int64_t *)(kept + room), *found = places + room;
    uint64_t *arrays[2] = {(uint64_t *)found, (uint64_t *)found + room};
    GK_KEYED(gk_pad)(keys, count);
    for (int shrinks = 1; shrinks && count > 2 * wanted && count > 2 * GK_LANES;) {
        gk_key bound = GK_KEYED(gk_bound)(keys, count, wanted, (gk_key *)found);
        int64_t left = GK_KEYED(gk_filter)(keys, count, wanted, bound, found);
        for (int64_t k = 0; k < left; k++) {
            kept[k] = keys[found[k]];
            places[k] = keys == kept ? places[found[k]] : found[k];
        }
        shrinks = left < count - count / 4;
        keys = kept, count = left;
        GK_KEYED(gk_pad)(keys, count);
    }
    if (count <= MOST_RANKED) GK_KEYED(gk_rank_sort)(keys, count, arrays[0]);
    else GK_KEYED(gk_sort_by_digits)(keys, count, arrays, (int64_t *)scratch);
    int64_t *order = (int64_t *)arrays[0];
    count = gk_min(count, wanted);
    for (int64_t k = 0; keys == kept && k < count; k++) order[k] = places[order[k]];
    return (gk_order){order, count};
}

#undef GK_KEY
#undef GK_HIGHEST_KEY
#undef gk_key
#undef vkey
