// The dropout mask, bit for bit as `attnfuse_core.dropout` defines it.
#pragma once

#include "query_tile.h"

namespace attnfuse {
namespace {

// One Philox call gives the words of this many adjacent keys.
constexpr int kKeysPerDraw = 4;
static_assert(kKeyAlignment % kKeysPerDraw == 0);

ATTNFUSE_INLINE void multiply_wide(Words a, uint32_t b, Words& high, Words& low) {
  const WordPairs even = multiply_low_words((WordPairs)a, b);
  const WordPairs odd = multiply_low_words((WordPairs)a >> 32, b);
  high = (Words)(even >> 32 | (odd & 0xffffffff00000000));
  low = (Words)((even & 0xffffffff) | odd << 32);
}

// Philox4x32-10, in place.
ATTNFUSE_INLINE void philox(Words (&counter)[4], uint64_t seed) {
  uint32_t key0 = seed, key1 = seed >> 32;
  ATTNFUSE_UNROLL for (int round = 0; round < 10; ++round) {
    Words high0, low0, high1, low1;
    multiply_wide(counter[0], 0xD2511F53, high0, low0);
    multiply_wide(counter[2], 0xCD9E8D57, high1, low1);
    counter[0] = high1 ^ counter[1] ^ key0;
    counter[1] = low1;
    counter[2] = high0 ^ counter[3] ^ key1;
    counter[3] = low0;
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
}

// Zeroes the dropped elements of a block that starts and has room up to a multiple of kKeysPerDraw.
inline void drop(const Call& call, const QueryTile& tile, KeyRange keys, Strip* block) {
  const uint32_t threshold = call.dropout * 0x1p32;
  for (int64_t n = 0; n < keys.size(); n += kKeysPerDraw) {
    for (int v = 0; v < tile.vectors; ++v) {
      Words words[4] = {Words{} + uint32_t((keys.begin + n) / kKeysPerDraw),
                        (Words)tile.position[v], (Words)tile.head[v],
                        Words{} + uint32_t(tile.batch)};
      philox(words, call.seed);
      ATTNFUSE_UNROLL for (int w = 0; w < kKeysPerDraw; ++w) {
        block[n + w][v] = words[w] >= threshold ? block[n + w][v] : 0;
      }
    }
  }
}

}  // namespace
}  // namespace attnfuse
