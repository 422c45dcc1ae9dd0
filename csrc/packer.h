// Groups prompts into padded batches, and fills those around the prompts' ids.
//
// A batch is one array of [3, rows, width]: ids, mask and positions. Its real rows come first,
// longest first, and then any fillers.
#pragma once

#include <cstdint>
#include <vector>

namespace nf4fuse {

constexpr int64_t kMaxPaddedTokens = int64_t{1} << 31;
constexpr int64_t kPromptsPerTask = 256;  // that a thread takes at a time

// Each is at most kMaxPaddedTokens.
struct Grouping {
  int64_t size;      // the rows of every batch, or 0
  int64_t budget;    // without a size, the most rows x width, or 0. A wider prompt is alone.
  int64_t multiple;  // of every width
};

struct Plan {
  std::vector<int64_t> lengths;  // by prompt
  std::vector<int64_t> order;    // the prompts, longest first
  std::vector<int64_t> starts;   // where each batch begins in `order`, and where the last ends
  std::vector<int64_t> rows, widths;
};

// There are at most kMaxPaddedTokens lengths, each from 1 to kMaxPaddedTokens.
Plan make_plan(std::vector<int64_t> lengths, const Grouping& grouping);

// Rows x width over all batches. It saturates.
int64_t padded_tokens(const Plan& plan);

using Places = std::vector<int64_t*>;

// Where each prompt's first id belongs.
Places places_of_ids(const Plan& plan, const Places& batches, bool left);

// Writes all else: padding, masks, positions, and fillers, which copy their batch's last prompt.
void fill_around_ids(const Plan& plan, const Places& batches, bool left, int64_t pad_id,
                     int threads);

}  // namespace nf4fuse
