// The breadth-first search of progressive scale expansion.

#include <cstdint>
#include <queue>
#include <utility>

// Grows the seeds in `labels` (height, width) through `kernels` (count, height, width), from the last to the first.
extern "C" void grow(const uint8_t* kernels, int32_t* labels, int count, int height, int width) {
    const int steps[4][2] = {{-1, 0}, {1, 0}, {0, -1}, {0, 1}};
    std::queue<std::pair<int, int>> pending, edge;
    for (int y = 0; y < height; ++y)
        for (int x = 0; x < width; ++x)
            if (labels[y * width + x]) pending.push({y, x});

    for (int level = count - 1; level >= 0; --level) {
        const uint8_t* kernel = kernels + level * height * width;
        for (; !pending.empty(); pending.pop()) {
            const auto [y, x] = pending.front();
            bool blocked = false;
            for (const auto& step : steps) {
                const int row = y + step[0], column = x + step[1], to = row * width + column;
                if (row < 0 || row >= height || column < 0 || column >= width || labels[to]) continue;
                if (kernel[to]) {
                    labels[to] = labels[y * width + x];
                    pending.push({row, column});
                } else {
                    blocked = true;
                }
            }
            if (blocked) edge.push({y, x});
        }
        std::swap(pending, edge);
    }
}
