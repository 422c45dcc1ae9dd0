#include "packer.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

#include "buffer.h"
#include "parallel.h"

namespace nf4fuse {
namespace {

using Numbers = std::vector<int64_t>;

// A radix sort: stable, and linear in the count.
Numbers longest_first(const Numbers& lengths) {
  Numbers order(lengths.size()), sorted(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  const int64_t longest = *std::max_element(lengths.begin(), lengths.end());
  for (int shift = 0; longest >> shift; shift += 8) {
    const auto digit = [&](int64_t prompt) { return 255 - (lengths[prompt] >> shift & 255); };
    std::array<int64_t, 257> next{};
    for (const int64_t prompt : order) next[digit(prompt) + 1]++;
    std::partial_sum(next.begin(), next.end(), next.begin());
    for (const int64_t prompt : order) sorted[next[digit(prompt)]++] = prompt;
    order.swap(sorted);
  }
  return order;
}

// The fewest batches within a budget, and among those the fewest padded tokens.
//
// The best batches are runs of the sorted prompts. Call "layer k" the starts from which k batches
// are needed to reach the end. A layer is an interval, and a batch from it must end in layer k - 1.
// Widths only fall, so a later start never prefers an earlier end. Halving a layer therefore halves
// the ends to try, and the time is O(prompts x log(rows)) where trying all would be O(prompts x
// rows).
class BudgetCuts {
 public:
  BudgetCuts(const Numbers& widths, int64_t budget)
      : widths_(widths), budget_(budget), tokens_(widths.size() + 1), ends_(widths.size()) {
    for (int64_t first = widths.size(), last = first; first > 0;) {
      int64_t start = first;
      while (start > 0 && reach(start - 1) >= first) start--;
      solve(start, first - 1, first, last);
      last = first - 1;
      first = start;
    }
  }

  int64_t end_of_batch(int64_t start) const { return ends_[start]; }

 private:
  int64_t reach(int64_t start) const {
    return start + std::max<int64_t>(1, budget_ / widths_[start]);
  }

  // For the starts from `low` to `high`, whose best ends lie from `first` to `last`.
  void solve(int64_t low, int64_t high, int64_t first, int64_t last) {
    if (low > high) return;
    const int64_t start = low + (high - low) / 2, limit = std::min(last, reach(start));
    tokens_[start] = std::numeric_limits<int64_t>::max();
    for (int64_t end = first; end <= limit; end++) {
      const int64_t tokens = widths_[start] * (end - start) + tokens_[end];
      if (tokens <= tokens_[start]) tokens_[start] = tokens, ends_[start] = end;
    }
    solve(low, start - 1, first, ends_[start]);
    solve(start + 1, high, ends_[start], last);
  }

  const Numbers& widths_;
  const int64_t budget_;
  Numbers tokens_, ends_;  // by start: the padded tokens from there on, and its batch's end
};

struct Row {
  int64_t prompt;
  int64_t* ids;
  int64_t width, plane;  // plane: rows x width
  int64_t fillers;       // that follow it
};

template <class Visit>
void for_each_row(const Plan& plan, const Places& batches, int threads, const Visit& visit) {
  const Numbers& starts = plan.starts;
  parallel_chunks(starts.back(), kPromptsPerTask, threads, [&](int64_t first, int64_t end) {
    int64_t b = std::upper_bound(starts.begin(), starts.end(), first) - starts.begin() - 1;
    for (int64_t i = first; i < end; i++) {
      const int64_t row = i - starts[b], rows = plan.rows[b], width = plan.widths[b];
      const bool is_last = i + 1 == starts[b + 1];
      const int64_t fillers = is_last ? rows - row - 1 : 0;
      visit(Row{plan.order[i], batches[b] + row * width, width, rows * width, fillers});
      b += is_last;
    }
  });
}

}  // namespace

Plan make_plan(Numbers lengths, const Grouping& grouping) {
  Plan plan{std::move(lengths), {}, {0}, {}, {}};
  const int64_t count = plan.lengths.size();
  if (count == 0) return plan;
  plan.order = longest_first(plan.lengths);
  Numbers widths(count);
  for (int64_t i = 0; i < count; i++) {
    widths[i] = round_up(plan.lengths[plan.order[i]], grouping.multiple);
  }

  const auto cut = [&](const auto& end_of_batch) {
    for (int64_t start = 0; start < count; start = plan.starts.back()) {
      const int64_t end = end_of_batch(start);
      plan.starts.push_back(std::min(end, count));
      plan.rows.push_back(end - start);
      plan.widths.push_back(widths[start]);
    }
  };
  if (grouping.size || !grouping.budget) {
    cut([&](int64_t start) { return grouping.size ? start + grouping.size : count; });
  } else {
    const BudgetCuts cuts(widths, grouping.budget);
    cut([&](int64_t start) { return cuts.end_of_batch(start); });
  }
  return plan;
}

int64_t padded_tokens(const Plan& plan) {
  __int128 tokens = 0;
  for (size_t b = 0; b < plan.rows.size(); b++) tokens += __int128{plan.rows[b]} * plan.widths[b];
  return std::min<__int128>(tokens, std::numeric_limits<int64_t>::max());
}

Places places_of_ids(const Plan& plan, const Places& batches, bool left) {
  Places places(plan.lengths.size());
  for_each_row(plan, batches, 1, [&](const Row& row) {
    places[row.prompt] = row.ids + (left ? row.width - plan.lengths[row.prompt] : 0);
  });
  return places;
}

void fill_around_ids(const Plan& plan, const Places& batches, bool left, int64_t pad_id,
                     int threads) {
  for_each_row(plan, batches, threads, [&](const Row& row) {
    int64_t *mask = row.ids + row.plane, *positions = mask + row.plane;
    const int64_t length = plan.lengths[row.prompt], pads = row.width - length;
    const int64_t first = left ? pads : 0, first_pad = left ? 0 : length;
    std::fill_n(row.ids + first_pad, pads, pad_id);
    std::fill_n(mask + first_pad, pads, 0);
    std::fill_n(positions + first_pad, pads, 0);
    std::fill_n(mask + first, length, 1);
    std::iota(positions + first, positions + first + length, int64_t{0});
    for (int64_t* real : {row.ids, mask, positions}) {
      for (int64_t i = 1; i <= row.fillers; i++) std::copy_n(real, row.width, real + i * row.width);
    }
  });
}

}  // namespace nf4fuse
