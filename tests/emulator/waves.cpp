#include "tests/emulator/waves.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr uint32_t most_threads = 1024;
constexpr size_t stack_bytes = (size_t{256} << 10) + 576; /* uneven, or all would share cache sets */

enum class status : uint8_t { ready, exchanging, at_barrier, ended };

jmp_buf scheduler, fibres[most_threads];
status statuses[most_threads];
uint32_t n_fibres, width, turn;
const std::function<void()> *body;
const char *mistake;
exchange offered, delivered;
int votes, counted_votes;

/* swapcontext would make a system call every time. */
void switch_from(jmp_buf from, jmp_buf to) {
    if (_setjmp(from) == 0)
        _longjmp(to, 1);
}

void wait_as(status reason) {
    statuses[threadIdx.x] = reason;
    switch_from(fibres[threadIdx.x], scheduler);
}

void fibre_main() {
    for (;;) {
        wait_as(status::ended);
        (*body)();
    }
}

bool add_fibre() {
    static auto *stacks =
        static_cast<char *>(mmap(nullptr, most_threads * stack_bytes, PROT_READ | PROT_WRITE,
                                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    ucontext_t context;
    if (stacks == MAP_FAILED || getcontext(&context) != 0)
        return false;
    context.uc_stack.ss_sp = stacks + n_fibres * stack_bytes;
    context.uc_stack.ss_size = stack_bytes;
    makecontext(&context, fibre_main, 0);
    threadIdx = {n_fibres++, 0, 0};
    if (_setjmp(scheduler) == 0)
        setcontext(&context);
    return true;
}

template <class Visit> void in_alternating_order(uint32_t count, bool backwards, Visit visit) {
    for (uint32_t i = 0; i < count; i++)
        visit(backwards ? count - 1 - i : i);
}

/* Until each lane has ended or is at a barrier. */
void run_wave(uint32_t first, uint32_t n_lanes, bool backwards) {
    for (;; backwards = !backwards) {
        uint64_t exchanging = 0, at_barrier = 0;
        in_alternating_order(n_lanes, backwards, [&](uint32_t lane) {
            threadIdx.x = first + lane;
            if (statuses[first + lane] == status::ready)
                switch_from(scheduler, fibres[first + lane]);
            exchanging |= uint64_t{statuses[first + lane] == status::exchanging} << lane;
            at_barrier |= uint64_t{statuses[first + lane] == status::at_barrier} << lane;
        });
        if (exchanging == 0)
            return;
        for (uint64_t half : {0xFFFFFFFFull, 0xFFFFFFFFull << 32})
            if ((exchanging & half) != 0 && (at_barrier & half) != 0)
                mistake = "some lanes of a warp exchange values while others are at a barrier";
        delivered = offered;
        delivered.active = exchanging;
        std::replace(statuses + first, statuses + first + n_lanes, status::exchanging, status::ready);
    }
}

void run_block(uint32_t threads) {
    std::fill_n(statuses, threads, status::ready);
    for (;;) {
        turn++;
        in_alternating_order((threads + width - 1) / width, turn & 1, [&](uint32_t wave) {
            run_wave(wave * width, std::min(width, threads - wave * width), turn & 2);
        });
        auto n_waiting = (uint32_t)std::count(statuses, statuses + threads, status::at_barrier);
        if (n_waiting == 0)
            return;
        if (n_waiting < threads)
            mistake = "some threads of a block ended while others are at a barrier";
        counted_votes = votes;
        votes = 0;
        std::replace(statuses, statuses + threads, status::at_barrier, status::ready);
    }
}

} // namespace

const char *run_grid(dim3 grid, uint32_t threads, uint32_t wave_width, const std::function<void()> &kernel) {
    if (threads == 0 || threads > most_threads || grid.x == 0 || grid.y - 1 >= 65535 || grid.z - 1 >= 65535)
        return "the grid or the block has an illegal size";
    while (n_fibres < threads)
        if (!add_fibre())
            return "no memory for a block's stacks";
    gridDim = grid, blockDim = {threads, 1, 1};
    width = wave_width, body = &kernel, mistake = nullptr;
    in_alternating_order(grid.x * grid.y * grid.z, turn & 1, [&](uint32_t block) {
        blockIdx = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
        run_block(threads);
    });
    return mistake;
}

uint32_t lane_id() {
    return threadIdx.x & (width - 1);
}

const exchange &offer(uint64_t value) {
    offered.values[lane_id()] = value;
    wait_as(status::exchanging);
    return delivered;
}

uint64_t shuffle(uint64_t value, uint32_t lane) {
    const exchange &all = offer(value);
    if (lane < width && (all.active >> lane & 1))
        return all.values[lane];
    mistake = "a shuffle reads a lane that does not take part";
    return value;
}

int barrier(bool vote) {
    votes += vote;
    wait_as(status::at_barrier);
    return counted_votes;
}

} // namespace emulator
